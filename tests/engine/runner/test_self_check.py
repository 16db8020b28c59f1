from dataclasses import replace

import pytest
import torch

from radixserve.engine import StartupError
from radixserve.engine.runner.graphs import GraphCache
from radixserve.engine.runner.memory_profile import run_worst_step
from radixserve.engine.scheduler.batch import BatchState
from tests.engine.device_stand_in import watch_device
from tests.engine.helpers import generate, gpu_style_platform, make_engine
from tests.engine.models.recent import save_recent_model


def checked(**changes):
    return replace(gpu_style_platform(), self_check=True, **changes)


def frozen(forward):
    """A graph that ignores its new inputs."""
    result = forward()
    return lambda: result


def test_sound_kernels_and_graphs_pass(tiny_model):
    assert make_engine(tiny_model, checked()).runner.forward.graphs is not None


@pytest.mark.parametrize(
    ("capture", "reason"), [(frozen, "a replay differs"), (lambda _: 1 / 0, "recording one")]
)
def test_bad_graphs_are_turned_off_and_the_text_is_right(tiny_model, caplog, capture, reason):
    engine = make_engine(tiny_model, checked(capture=capture))
    assert engine.runner.forward.graphs is None
    assert reason in caplog.text
    assert generate(engine, "hello").choices == generate(make_engine(tiny_model), "hello").choices


def test_a_wrong_kernel_stops_the_start(tiny_model):
    platform = checked()
    platform.backend.normalize = lambda x, norm: x
    with pytest.raises(StartupError, match="RMSNorm kernel gives wrong results"):
        make_engine(tiny_model, platform)


def test_the_cache_of_graphs_is_bounded_and_replays_read_new_inputs():
    captures = []
    graphs = GraphCache(lambda shape, inputs: inputs * 2, lambda run: captures.append(run) or run, capacity=2)
    for size in (1, 2, 4):
        for value in range(4):
            assert graphs.run(BatchState(0, size, size, 256), torch.tensor([value])).item() == 2 * value
    assert (len(captures), len(graphs)) == (3, 2)


def test_a_replay_that_is_a_little_wrong_is_noticed(tiny_model, caplog):
    engine = make_engine(tiny_model, checked(capture=lambda forward: lambda: forward() * 1.001))
    assert engine.runner.forward.graphs is None
    assert "a replay differs" in caplog.text


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "deepseek_v3", "gemma4_text"])
def test_every_kind_of_mixer_passes_and_keeps_its_graphs(tmp_path, name):
    engine = make_engine(save_recent_model(tmp_path, name), replace(gpu_style_platform(), self_check=True))
    assert engine.runner.forward.graphs is not None


def test_the_pools_are_sized_beside_the_worst_step(tiny_model, monkeypatch):
    def measure(*arguments):
        with watch_device() as log:
            run_worst_step(*arguments)
        return log.peak_bytes

    monkeypatch.setattr("radixserve.engine.runner.kv_store.kv_budget_bytes", lambda *given: 2**24 - given[-1])
    engine = make_engine(tiny_model, replace(gpu_style_platform(1024), measure_step=measure))
    logits_bytes, kv = 4 * 1024 * engine.vocab_size, engine.stats()["kv"]
    assert 2**24 - 6 * logits_bytes < kv["total_pages"] * kv["page_bytes"] < 2**24 - 2 * logits_bytes
    assert generate(engine, "hello").choices == generate(make_engine(tiny_model), "hello").choices
