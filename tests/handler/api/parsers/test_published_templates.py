"""Published chat templates, which are not ours to keep. CHAT_TEMPLATES names a folder of `.jinja` files."""

import json
import os
from pathlib import Path

import pytest

from radixserve.engine.core.engine import Engine
from radixserve.engine.types.settings import Settings
from radixserve.handler.api.core.template import ChatTemplate
from radixserve.handler.api.parsers.tool_calls import ToolCallParser
from tests.handler.api.host import Host
from tests.handler.api.parsers import round_trip
from tests.handler.api.parsers.round_trip import (
    ARGUMENTS,
    EDIT,
    QUESTION,
    TOOLS,
    message_with,
    rendered,
    with_results,
)

FOLDER = os.environ.get("CHAT_TEMPLATES")
pytestmark = pytest.mark.parametrize(
    "path", sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else [], ids=lambda path: path.stem
)


@pytest.fixture(scope="module")
def roomy_engine(tmp_path_factory):
    model = round_trip.save_marked_model(tmp_path_factory.mktemp("roomy"), [], max_position_embeddings=16384)
    return Engine(Settings(model=model, device="cpu", kv_cache_tokens=16384))


@pytest.fixture
def served(roomy_engine, path, monkeypatch):
    round_trip.translate_in_process(monkeypatch)
    monkeypatch.setattr(roomy_engine.tokenizer.pretrained, "chat_template", path.read_text())
    template = ChatTemplate(roomy_engine.tokenizer, has_tools=True)
    if template.shows_calls and not template.own_call_format:
        pytest.skip("its format of calls is unknown")
    return Host(roomy_engine), template


def test_a_rendered_call_parses_back_at_every_split(served):
    host, template = served
    form = template.call_format
    # LFM2's templates don't escape a string's quotes, so nothing could read those back.
    is_python = form.syntax and form.syntax.values == "python"
    call = [("edit", ARGUMENTS | {"code": "  if a < b:"} if is_python else ARGUMENTS)]
    whole = rendered(host, messages=with_results(message_with(call)), tools=TOOLS)
    text = whole[whole.index("Fix it.") : whole.rindex("Done.")]
    text = text[text.rindex((form.opening + form.heads[0]).partition("{name}")[0].split()[0]) :]
    for cut in range(len(text) + 1):
        _, calls = round_trip.parse_pieces(ToolCallParser({"edit": EDIT}, form), [text[:cut], text[cut:]])
        assert [(name, json.loads(arguments)) for name, arguments in calls] == call, text


def test_a_forced_call_is_valid_and_renders_as_history(served):
    host, template = served
    fields = {"tools": TOOLS, "tool_choice": TOOLS[0], "temperature": 50, "thinking_token_budget": 0}
    (choice,) = round_trip.script(host, template.tokenizer, "", **fields)["choices"]
    round_trip.assert_valid_calls(choice)
    assert "Done." in rendered(host, messages=with_results(choice["message"]), tools=TOOLS)


def test_an_agents_untidy_history_renders(served):
    parallel, cut = message_with([("edit", ARGUMENTS), ("edit_all", {})]), message_with([("edit", {})])
    cut["tool_calls"][0]["function"]["arguments"] = '{"code": "cu'
    messages = [
        {"role": "system", "content": "Be brief."},
        *with_results(parallel),
        *with_results(cut),
        *QUESTION,
    ]
    text = rendered(served[0], messages=messages, tools=TOOLS)
    assert (text.count("Be brief."), text.count("Fix it."), text.count("Done.")) == (1, 3, 3)
