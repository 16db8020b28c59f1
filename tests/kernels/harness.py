"""Helpers shared by the conformance tests."""

from dataclasses import replace

import torch

from radixserve.kernels.blocks import pack
from radixserve.kernels.interface import AttentionSpec, LayerCache, TreeMask
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import batch_of, indices, poisoned_pool, rows_of

TRITON_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def attention_spec(num_heads=4, num_kv_heads=2, head_dim=32, rotary_dim=None, **options):
    rotary_dim = head_dim if rotary_dim is None else rotary_dim
    rope = None
    if rotary_dim:
        angles = torch.arange(2048)[:, None] * 1e4 ** (-torch.arange(0, rotary_dim, 2) / rotary_dim)
        rope = torch.cat([angles.cos(), angles.sin()], 1)
    return AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5, rope, **options)


def activations(backend, *shape):
    """Random CPU values that the back end's type holds exactly."""
    return torch.randn(*shape).to(backend.dtype)


def assert_close(backend, actual, expected, kv_dtype="float32", quantization=None):
    assert actual.shape == expected.shape
    assert reference.relative_error(actual, expected) < reference.tolerance(
        backend.precision, kv_dtype, quantization
    )


class Sequences:
    """Random sequences, one per slot, that attend chunk by chunk in the second layer of a NaN pool."""

    def __init__(self, backend, spec, lengths, kv_dtype=None, page_size=16, norms=None, sinks=None):
        kv_dtype = kv_dtype or ("int16" if backend.precision == "int16" else "float32")
        self.backend, self.spec, self.kv_dtype, self.weights = backend, spec, kv_dtype, (norms, sinks)
        self.pool = poisoned_pool(backend, spec.pool_spec(2, page_size, kv_dtype), len(lengths), max(lengths))
        self.qkv = [activations(backend, length, sum(spec.qkv_widths)) for length in lengths]

    def attend(self, chunks, num_generation=0, padding=0, **batch_fields):
        batch = replace(batch_of(chunks, self.backend.device, num_generation, padding), **batch_fields)
        qkv, weights = rows_of(self.qkv, chunks), [pack(each, self.backend) for each in self.weights]
        padded = torch.nn.functional.pad(qkv, (0, 0, 0, padding), value=torch.nan).to(self.backend.device)
        attend = self.backend.fuse(
            lambda ops, x, _: ops.attend(x, self.spec, LayerCache(self.pool, 1), *weights)
        )
        return attend(padded, batch)[: len(qkv)].cpu()

    def check(self, chunks, **options):
        expected = [reference.attend(qkv, self.spec, self.kv_dtype, *self.weights) for qkv in self.qkv]
        assert_close(self.backend, self.attend(chunks, **options), rows_of(expected, chunks), self.kv_dtype)


def tree_paths(parents):
    """Each node's path from the top. A parent of -1 is the text before the tree."""
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    return paths


def tree_fields(chunks, trees, device):
    """The `Batch` fields for chunks, where `trees` maps a slot to its tree's start and its nodes' parents."""
    starts, positions, paths = [], [], []
    for chunk in chunks:
        start, parents = trees.get(chunk.slot, (chunk.end, []))
        starts.append(start)
        for index in range(chunk.start, chunk.end):
            path = tree_paths(parents)[index - start] if index >= start else []
            positions.append(start + len(path) - 1 if path else index)
            paths.append(path)
    depth = max(map(len, paths))
    padded = [path + [10**6] * (depth - len(path)) for path in paths]
    tree = TreeMask(indices(starts, device), indices(padded, device))
    return {"positions": indices(positions, device), "tree": tree}
