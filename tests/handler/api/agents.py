"""A small agent's tool, and what a model would say to call it."""

import json

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}"
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.reasoning_content %}"
    "<think>\n{{ message.reasoning_content | trim }}\n</think>\n\n{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls %}"
    "{% if message.content or not loop.first %}{{ '\\n' }}{% endif %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}
RESPONSES_TOOL = {"type": "function", **WEATHER}
MESSAGES_TOOL = {"name": "weather", "description": "Look it up.", "input_schema": SCHEMA}
HELLO = [{"role": "user", "content": "hello"}]


def call_text(name, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


THOUGHT = "<think>\nHmm.\n</think>\n\n"
FULL_REPLY = (
    f"{THOUGHT}Let me see.\n{call_text('weather', city='Orléans')}\n{call_text('weather', city='Nice')}"
)
