"""A small chat template in each format of tool calls, written from how its family's own renders."""

JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
PAIRS = "{% for key, value in f.arguments | items %}"
PRINTED = "{{ value if value is string else value | tojson }}"
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
SHORT_IDS = "{% if call.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
GEMMA_VALUE = (
    '{% macro show(value) %}{% if value is string %}<|"|>{{ value }}<|"|>{% elif value is mapping %}'
    "{{ '{' }}{% for key, item in value | dictsort %}{{ key }}:{{ show(item) }}{{ ',' * (not loop.last) }}"
    "{% endfor %}}{% elif value is sequence %}[{% for item in value %}{{ show(item) }}"
    "{{ ',' * (not loop.last) }}{% endfor %}]{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def template(call, opening="", separator="", closing="", space="", reasoning="", answer="", macros=""):
    source = (
        macros + "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
        "{% for m in messages %}{{ m.role }}:"
        + reasoning
        + ("{% if m.role == 'assistant' and m.content %}" + answer + "{% endif %}")
        + "{{ m.content }}{% if m.tool_calls %}"
        + ("{% if m.content %}" + space + "{% endif %}" + opening)
        + ("{% for call in m.tool_calls %}{% set f = call.function %}" + call)
        + ("{% if not loop.last %}" + separator + "{% endif %}{% endfor %}" + closing)
        + "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # Jinja drops a line break that follows a block


def glm(space):
    pair = f"<arg_key>{{{{ key }}}}</arg_key>{space}<arg_value>{PRINTED}</arg_value>{space}"
    call = f"<tool_call>{{{{ f.name }}}}{space}{PAIRS}{pair}{{% endfor %}}</tool_call>"
    reasoning = "{% if m.reasoning_content %}" + space + "<think>{{ m.reasoning_content }}</think>" + space
    return template(call, separator=space, space=space, reasoning=reasoning + "{% endif %}")


def one_call(what):
    return "{% if loop.first %}" + what + "{% endif %}"


TEMPLATES = {
    "hermes": template(f"<tool_call>\n{JSON}\n</tool_call>", separator="\n", space="\n", reasoning=THINK),
    "qwen_xml": template(
        "<tool_call>\n<function={{ f.name }}>\n" + PAIRS + "<parameter={{ key }}>\n"
        "{{ value | tojson if value is mapping else value }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>",
        separator="\n",
        space="\n\n",
        reasoning=THINK,
    ).replace("value is mapping", "value is iterable and value is not string"),
    "seed": template(
        "<seed:tool_call>\n<function={{ f.name }}>\n"
        + PAIRS
        + "<parameter={{ key }}>"
        + PRINTED
        + "</parameter>\n{% endfor %}</function>\n</seed:tool_call>",
        separator="\n",
        reasoning="{% if m.reasoning_content %}<seed:think>{{ m.reasoning_content }}</seed:think>{% endif %}",
    ),
    "glm_4_5": glm("\n"),
    "glm_4_7": glm(""),
    "mistral_v3": template(SHORT_IDS + JSON, "[TOOL_CALLS] [", ", ", "]"),
    "mistral_nemo": template(SHORT_IDS + JSON, "[TOOL_CALLS][", ", ", "]"),
    "mistral_v11": template(
        SHORT_IDS + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"
    ),
    "mistral_v13": template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", macros="{# [THINK] [/THINK] #}"
    ),
    "granite_3": (
        "{% if tools %}Use <|tool_call|>: {{ tools | map(attribute='function.name') | list }}{% endif %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    ),
    "nemotron": template(JSON, "<TOOLCALL>[", ", ", "]</TOOLCALL>", space="\n\n"),
    "deepseek_v3": template(
        deepseek("<|tool_call_begin|>function<|tool_sep|>")
        + "{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```"
        + deepseek("<|tool_call_end|>"),
        deepseek("<|tool_calls_begin|>"),
        "\n",
        deepseek("<|tool_calls_end|>"),
    ),
    "deepseek_v3_1": template(
        deepseek("<|tool_call_begin|>{{ f.name }}<|tool_sep|>")
        + "{{ f.arguments | tojson }}"
        + deepseek("<|tool_call_end|>"),
        deepseek("<|tool_calls_begin|>"),
        closing=deepseek("<|tool_calls_end|>"),
    ),
    "kimi": template(
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
        "{{ f.arguments | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "gemma_4": template(
        "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
        reasoning="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        macros=GEMMA_VALUE,
    ),
    "lfm2": template(
        "{{ f.name }}("
        + PAIRS
        + "{{ key }}={{ value | tojson if value is string or value is mapping else value }}"
        "{{ ', ' * (not loop.last) }}{% endfor %})",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
    ),
    "harmony": template(
        one_call(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"),
        space="<|end|><|start|>assistant",
        reasoning="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% endif %}",
        answer="<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>",
    ),
    "llama_3": template(one_call(JSON.replace('"arguments"', '"parameters"'))),
}
