from dataclasses import replace

import pytest

from radixserve.engine.core.engine import Engine
from radixserve.engine.types.settings import Settings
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
