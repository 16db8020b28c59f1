"""A replay gives torch's results on new inputs, and for small operations without calling torch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from radixserve.kernels.cpu.backend import CpuBackend

COMPILED = {
    "cat": lambda x, i: torch.cat([x[:, 5:9], x, x[:, ::3]], 1),
    "stack": lambda x, i: torch.stack([i, i + 1], 1),
    "transposed copy": lambda x, i: x.T.contiguous(),
    "repeat": lambda x, i: i.repeat(3),
    "repeat_interleave": lambda x, i: x.repeat_interleave(2, 0),
    "copy_": lambda x, i: torch.empty(4, 37).copy_(x[1]),
    "arange, changed in place": lambda x, i: torch.arange(3, 8, dtype=torch.int32).add_(i),
    "products": lambda x, i: x * x[:, :1] * 0.1,
    "sums": lambda x, i: x + x[0] + 0.3 - 2,
    "integers": lambda x, i: (i // 2 + i.long() * 2**40, i % 3, (i - 1).long().int()),
    "index": lambda x, i: x[i.long().view(5, 1)],
    "index_select": lambda x, i: x[:, 2:11].index_select(0, i % 4),
    "gather": lambda x, i: x.gather(1, (i.long() % 37).expand(4, -1)),
    "topk": lambda x, i: (x.topk(5), x[:, :3].contiguous().topk(3), x[0].topk(1)),
}
LEFT_TO_TORCH = {
    "mixed types": lambda x, i: (x[0, :5] * i, torch.cat([x[0], i]), i * 0.5, x.int()),
    "options": lambda x, i: (torch.add(x, x, alpha=3), x.topk(2, 0), x.topk(2, largest=False)),
    "other dimensions": lambda x, i: (x[:, i], x.index_select(1, i % 4), x.T[i], x[i, i]),
    "out": lambda x, i: torch.cat([x, x], out=torch.empty(8, 37)),
    "large": lambda x, i: x.repeat(200, 1) + 1,
}


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", COMPILED | LEFT_TO_TORCH)
def test_a_replay_equals_torch(name):
    function = (COMPILED | LEFT_TO_TORCH)[name]
    floats, indices = torch.randn(4, 37), torch.zeros(5, dtype=torch.int32)
    replay = CpuBackend().capture(lambda: function(floats, indices))
    for _ in range(3):
        floats.normal_()
        indices.random_(-4, 4)
        with Calls() as calls:
            result = replay()
        for ours, expected in zip(tree_leaves(result), tree_leaves(function(floats, indices)), strict=True):
            torch.testing.assert_close(ours, expected, rtol=0, atol=0)
        assert bool(calls.count) == (name in LEFT_TO_TORCH)
