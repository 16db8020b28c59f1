from dataclasses import replace

import pytest
import torch

from radixserve.engine import StartupError
from radixserve.engine.runner.graphs import GraphCache
from radixserve.engine.scheduler.batch import BatchState
from tests.engine.helpers import generate, gpu_style_platform, make_engine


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
    platform.backend.rms_norm = lambda x, norm: x
    with pytest.raises(StartupError, match="RMSNorm kernel gives wrong results"):
        make_engine(tiny_model, platform)


def test_the_cache_of_graphs_is_bounded_and_replays_read_new_inputs():
    captures = []
    graphs = GraphCache(lambda inputs, shape: inputs * 2, lambda run: captures.append(run) or run, capacity=2)
    for size in (1, 2, 4):
        for value in range(4):
            assert graphs.run(torch.tensor([value]), BatchState(0, size, size, 256)).item() == 2 * value
    assert (len(captures), len(graphs)) == (3, 2)
