"""What needs no second process."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from radixserve.engine import LLM, StartupError
from radixserve.engine.models.layers import Layers
from radixserve.engine.models.loading import open_weights, read_config
from radixserve.engine.models.shard import Shard
from radixserve.engine.runner.platform import _choose_device
from radixserve.engine.types.settings import Settings
from radixserve.kernels.backends import create_backend
from tests.engine.distributed.tensor_parallel.ranks import torchrun_variables
from tests.tiny_models import save_tiny_model


def mapped_ranges(path):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    return [range(*(int(each, 16) for each in line.split()[0].split("-"))) for line in lines]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_rank_reads_only_its_slices_of_the_checkpoint(tmp_path, family):
    """Each matrix is still a view of the mapped file when it is cut, so only the cut is ever copied."""
    save_tiny_model(tmp_path, family)
    config, device = read_config(tmp_path, Settings(str(tmp_path))), torch.device("cpu")
    backend = create_backend(device, torch.float32, deterministic=True)
    shapes = []

    def note(projection, *_):
        ranges = mapped_ranges(tmp_path / "model.safetensors")
        for part in projection.parts:
            assert any(part.data_ptr() in each for each in ranges)
            shapes.append(tuple(part.shape))

    with mock.patch.object(backend, "pack_matrix", note):
        layers = Layers(config, open_weights(tmp_path, config), backend, 64, None, Shard(1, 2))
    assert shapes == [(32, 64), (16, 64), (16, 64), (64, 32), (56, 64), (56, 64), (64, 56)] * 2
    assert layers.weight_bytes == 2 * (sum(rows * columns for rows, columns in shapes) + 4 * 64)


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(real_model, tiny_model):
    with pytest.raises(StartupError, match=r"2 doesn't divide .* 9 attention heads.* are 1, 3, 9$"):
        LLM(real_model, tensor_parallel=2)
    with pytest.raises(StartupError, match=r"are 1, 2, 4$"):
        LLM(tiny_model, tensor_parallel=3)


def test_a_model_on_transformers_code_is_refused(tmp_path):
    with pytest.raises(StartupError, match="tensor_parallel: needs the built-in decoder"):
        LLM(str(save_tiny_model(tmp_path, "olmo2")), tensor_parallel=2)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "needs a process from torchrun, and RANK is not set"),
        (torchrun_variables(0, 4, 1), "is 2, but WORLD_SIZE is 4"),
        (torchrun_variables(1, 2, 1), "this is rank 1"),
        (torchrun_variables(0, 2, "many"), "'many'"),
    ],
)
def test_a_process_that_is_not_rank_0_of_such_a_group_is_refused(tiny_model, variables, words):
    with mock.patch.dict(os.environ, variables), pytest.raises(StartupError, match=words):
        LLM(tiny_model, tensor_parallel=2)


def test_ranks_take_consecutive_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    assert _choose_device("auto", 3, 4) == _choose_device("cuda:2", 1, 2) == torch.device("cuda", 3)
    with pytest.raises(StartupError, match="needs 2 GPUs from cuda:3, but torch sees 4"):
        _choose_device("cuda:3", 0, 2)
