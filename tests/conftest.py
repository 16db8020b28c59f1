import os
from importlib.util import find_spec

import huggingface_hub.constants
import numpy as np
import pytest
import torch

from benchmarks.gpu_checks.interpreter import speed_up_interpreter

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton") is not None


@pytest.fixture(scope="session", autouse=True)
def _fast_interpreter():
    if INTERPRETED:
        speed_up_interpreter()


@pytest.fixture(scope="session", autouse=True)
def _own_memory_claims(tmp_path_factory):
    """So that pools aren't sized by whatever else runs on this machine, pytest's other processes included."""
    os.environ["RADIXSERVE_CLAIMS_DIR"] = str(tmp_path_factory.mktemp("claims"))


@pytest.fixture(scope="session", autouse=True)
def _own_gguf_folders(tmp_path_factory):
    os.environ["HF_ASSETS_CACHE"] = huggingface_hub.constants.HF_ASSETS_CACHE = str(
        tmp_path_factory.mktemp("assets")
    )


@pytest.fixture(autouse=True)
def _seed():
    """Random tensors don't depend on the tests that ran before."""
    torch.manual_seed(0)


@pytest.fixture
def ordered_dots(monkeypatch):
    """Add a row's terms one by one, as a GPU does. The interpreter calls BLAS, whose order varies by row."""

    def dot(_builder, left, right, sums, *_precision):
        terms = left.data.astype("float32").T[:, :, None] * right.data.astype("float32")[:, None, :]
        return type(sums)(np.concatenate([sums.data[None], terms]).sum(0), sums.dtype)

    if INTERPRETED:
        monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", dot)


@pytest.fixture(scope="session")
def real_model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return str(save_tiny_model(tmp_path_factory.mktemp("tiny-llama")))


@pytest.fixture
def mock_hub(tmp_path_factory, monkeypatch):
    """Takes the real hub's place for this process, with an empty cache."""
    from huggingface_hub import hf_hub_url

    from tests.mock_hub import MockHub

    with MockHub(tmp_path_factory.mktemp("hub")) as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_stranger")
        assert hf_hub_url("owner/model", "config.json").startswith(hub.url)
        yield hub


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items if INTERPRETED else ():
        marker = item.get_closest_marker("slow_in_interpreter")
        if marker and "triton" in item.name and not any(x in item.name for x in marker.kwargs.get("but", ())):
            item.add_marker(pytest.mark.slow)
