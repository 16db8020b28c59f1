"""`radixserve batch`: runs an OpenAI batch file on a server, and writes its results file."""
