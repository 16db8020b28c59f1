"""Conversations that agents send, on templates that would refuse or drop a part of them."""

import pytest

from tests.handler.api.host import Host
from tests.handler.api.parsers.round_trip import QUESTION, TOOLS, message_with, rendered, with_results
from tests.handler.api.parsers.templates import TEMPLATES

EACH = "{% for m in messages %}"
SHOW = "{{ m.role }}:{{ m.content }};{% endfor %}"
ALTERNATING = (
    EACH
    + "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}{% endif %}"
    + SHOW
)
FIRST_SYSTEM_ONLY = "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}" + SHOW
CALLED = with_results(message_with([("edit", {"a": 1}), ("edit_all", {})]))


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def render(engine, monkeypatch):
    def render(template, messages, **fields):
        monkeypatch.setattr(engine.tokenizer.pretrained, "chat_template", template)
        return rendered(Host(engine), messages=messages, **fields)

    return render


def test_system_messages_that_a_template_would_drop_are_kept(render):
    messages = [said("system", "a"), said("developer", "b"), said("user", "c"), said("system", "d")]
    assert render(EACH + SHOW, messages) == "system:a;system:b;user:c;system:d;"
    assert render(FIRST_SYSTEM_ONLY, messages) == "system:a\n\nb;user:c;user:d;"
    assert render(ALTERNATING, messages) == "user:a\n\nb\n\nc\n\nd;"


def test_a_user_may_follow_a_result_where_roles_must_alternate(render):
    assert render(ALTERNATING, [*CALLED, said("user", "More.")]).endswith("</tool_response>\n\nMore.;")
    strict = TEMPLATES["mistral_nemo"].replace(
        "{{ m.role }}:",
        "{% if m.role == 'user' and not loop.first and loop.previtem.role != 'assistant' %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role }}:",
    )
    assert render(strict, [*CALLED, said("user", "More.")]).endswith(
        "assistant: </s>user:More.</s>assistant:"
    )


def test_parallel_calls_take_turns_where_a_template_shows_only_one(render):
    question, calls, first, second = CALLED
    assert render(TEMPLATES["llama_3"], [question, calls, second | {"content": "Two."}, first]) == (
        'user:Fix it.</s>assistant:{"name": "edit", "parameters": {"a": 1}}</s>tool:Done.</s>'
        'assistant:{"name": "edit_all", "parameters": {}}</s>tool:Two.</s>assistant:'
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_was_cut_short_renders(render, name):
    message = said("assistant", None) | {
        "tool_calls": [{"function": {"name": "edit", "arguments": '{"a": "cut'}}]
    }
    assert "cut" in render(TEMPLATES[name], [*QUESTION, message, said("tool", "Bad.")], tools=TOOLS)


def test_tools_are_filled_out_for_a_template_that_needs_every_field(render):
    template = (
        "{% for tool in tools %}{% set f = tool.function %}{{ f.name + '=' + f.description }}"
        "{% for key, value in f.parameters.properties.items() %} {{ key + ':' + value.type }}{% endfor %};"
        "{% endfor %}"
    )
    prompt = render(template, QUESTION, tools=TOOLS)
    assert " label:string " in prompt
    assert prompt.endswith(";edit_all=;")


def test_a_checkpoints_template_for_tools_is_used_for_them(render):
    templates = {"default": EACH + SHOW, "tool_use": TEMPLATES["qwen_xml"]}
    assert "<function=edit_all>" in render(templates, CALLED, tools=TOOLS)
    assert '{"name": "edit_all"' in render(templates, CALLED)


@pytest.mark.parametrize("template", [EACH + SHOW, *TEMPLATES.values()], ids=["plain", *TEMPLATES])
def test_results_are_shown_in_the_order_of_their_calls(render, template):
    *asked, first, second = CALLED
    second = second | {"content": "Failed."}
    expected = render(template, [*asked, first, second], tools=TOOLS)
    assert render(template, [*asked, second, first], tools=TOOLS) == expected
