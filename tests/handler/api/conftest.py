from dataclasses import replace

import pytest

from radixserve.engine.core.engine import Engine
from radixserve.engine.types.settings import Settings
from tests.handler.api.agents import TEMPLATE
from tests.handler.api.host import Host


@pytest.fixture(scope="session")
def engine(tiny_model):
    return Engine(Settings(model=tiny_model, device="cpu", kv_cache_tokens=8192))


@pytest.fixture
def configure(engine, monkeypatch):
    """Changes settings that only the front door reads, for the hosts that are made afterwards."""
    return lambda **values: monkeypatch.setattr(engine, "settings", replace(engine.settings, **values))


@pytest.fixture
def host(engine):
    host = Host(engine)
    yield host
    host.service.close_all_but(())


@pytest.fixture
def agent_host(engine, monkeypatch):
    """With a template that shows reasoning and calls, as they were generated."""
    monkeypatch.setattr(engine.tokenizer.pretrained, "chat_template", TEMPLATE)
    return Host(engine)


@pytest.fixture
def script(engine):
    """Gives the fields that make the model say a text, and stop."""

    def fields(text):
        token_ids = [*engine.tokenizer.encode(text, False), engine.tokenizer.pretrained.eos_token_id]
        return {"draft": {"token_ids": token_ids, "acceptance_threshold": 1e-9}, "temperature": 0}

    return fields


@pytest.fixture
def prompts(engine, monkeypatch):
    """The text of each prompt that reaches the engine."""
    texts, add = [], engine.add

    def record(request):
        texts.append(engine.tokenizer.decode(request.prompt_ids))
        add(request)

    monkeypatch.setattr(engine, "add", record)
    return texts
