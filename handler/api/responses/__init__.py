"""OpenAI's Responses API, translated to and from the core, and the store of its earlier responses."""
