"""OpenAI's Chat Completions and Completions, translated to and from the core."""
