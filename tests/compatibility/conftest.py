import pytest

from tests.compatibility.released import unpack_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return unpack_llama(tmp_path_factory.mktemp("released-llama"))
