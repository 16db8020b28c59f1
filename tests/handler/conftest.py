import pytest

from tests.handler.servers import serving


@pytest.fixture(scope="session")
def server(real_model, tmp_path_factory):
    """The real model behind `radixserve serve`, with token auth on."""
    with serving(real_model, tmp_path_factory.mktemp("server"), "--set", "kv_cache_tokens=16384") as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
