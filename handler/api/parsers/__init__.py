"""How models write reasoning and tool calls, and the streaming parser of calls.

The parser of reasoning is in engine/text, because stop strings need it too.
"""
