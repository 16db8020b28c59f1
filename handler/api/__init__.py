"""The OpenAI-style REST protocol, apart from the server that carries it."""
