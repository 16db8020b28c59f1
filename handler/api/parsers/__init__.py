"""The ways in which models write reasoning and tool calls, and streaming parsers for them."""
