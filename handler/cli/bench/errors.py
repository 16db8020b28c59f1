class BenchError(Exception):
    """The benchmark can't run as asked. The message is written for the user."""
