import shutil

import pytest

from tests.compatibility.released import ARCHIVE, unpack_llama
from tests.handler.servers import plain_torchserve


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return unpack_llama(tmp_path_factory.mktemp("released-llama"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The released archive in a plain TorchServe."""
    folder = tmp_path_factory.mktemp("released-server")
    (folder / "model_store").mkdir()
    shutil.copy(ARCHIVE, folder / "model_store")
    with plain_torchserve(folder, ARCHIVE.name) as reach:
        yield reach(ARCHIVE.stem)
