"""The stand-in notices what it is there to notice."""

import pytest
import torch

from tests.engine.device_stand_in import watch_device
from tests.engine.helpers import gpu_style_platform


def test_a_recording_runs_nothing_and_a_replay_spoils_the_last_result():
    platform, inputs, total, factors = gpu_style_platform(), torch.ones(2, 16), torch.zeros(2, 16), [2.0]
    matrix = platform.backend.pack_matrix(torch.eye(16))
    first = platform.capture(lambda: total.add_(platform.backend.linear(inputs * factors[0], matrix)) + 1)
    second = platform.capture(lambda: torch.zeros(2, 16).add_(inputs))
    assert not total.any()
    inputs += 2
    factors[0] = 100
    assert (result := first()).unique().tolist() == [7]
    assert [second().unique().tolist() for _ in range(2)] == [[3], [3]]
    assert result.isnan().all()
    with pytest.raises(RuntimeError, match="reads a tensor"):
        platform.capture(lambda: inputs.sum().item())


@pytest.mark.parametrize(
    "wait",
    [lambda x: x.tolist(), lambda x: bool(x[0]), lambda x: x[x > 0], lambda x: x[[0]], torch.nonzero],
)
def test_a_wait_is_counted(wait):
    with watch_device() as log:
        x = torch.ones(4) * 2
        assert not log.syncs
        wait(x)
    assert len(log.syncs) == 1


def test_peak_bytes_follow_what_is_alive():
    with watch_device() as log:
        for _ in range(3):
            torch.ones(1000).view(10, 100).mul(2).add_(1)
    assert (log.peak_bytes, log.live_bytes) == (8000, 0)
