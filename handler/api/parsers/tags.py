"""The markers that models write around reasoning and tool calls."""

THINK, END_THINK = "<think>", "</think>"
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"


def split_before_partial_tag(text: str, tag: str) -> tuple[str, str]:
    """Cut off the end of `text` if more text could turn it into `tag`. A tag has one "<", at its start."""
    start = text.rfind("<", -len(tag))
    return (text[:start], text[start:]) if start >= 0 and tag.startswith(text[start:]) else (text, "")
