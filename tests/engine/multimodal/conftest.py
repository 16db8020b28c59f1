import pytest

from tests.tiny_models import save_tiny_vision_model


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    return save_tiny_vision_model(tmp_path_factory.mktemp("idefics3"), "idefics3")


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return save_tiny_vision_model(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return save_tiny_vision_model(tmp_path_factory.mktemp("smolvlm"), "smolvlm")
