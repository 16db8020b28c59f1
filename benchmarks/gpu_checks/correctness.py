"""The kernels against float64, graph replays against eager steps, and a step that never waits."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from radixserve.engine.runner.self_check import replay_errors
from radixserve.kernels.experts import Routing
from radixserve.kernels.interface import AttentionSpec, KVPool, LayerCache, PoolSpec
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.check import KernelMismatch, check_backend
from radixserve.kernels.testing.synthetic import Chunk, batch_of, indices
from radixserve.kernels.triton.backend import TritonBackend

from .models import build_engine
from .plan import SMALL
from .report import Figure
from .rig import Rig
from .workload import GREEDY, SAMPLED, random_job, step, submit


def kernels(rig: Rig) -> Iterator[Figure]:
    """Starting an engine checks its own shapes too, so the plainest case is left to the later sections."""
    odd = _attention((3, 1, 24) if rig.tiny else (21, 3, 80), rotary_dim=16)
    grouped = Routing(4 if rig.tiny else 24, 2, sigmoid=True, scale=2.5, num_groups=2, top_groups=1)
    cases: dict[str, tuple[AttentionSpec, dict[str, Any]]] = {
        "odd heads, a window, a soft cap, int8 KV, int4 weights and grouped experts": (
            replace(odd, window=50, soft_cap=30.0),
            {"kv_dtype": "int8", "page_size": 32, "quantization": "int4", "activation": "gelu_tanh"}
            | {"routing": grouped},
        )
    }
    if not rig.tiny:  # the interpreter's product is slow, and varies by row
        plain, pool = (
            _attention(rig.sizes.heads),
            {"kv_dtype": rig.dtype_name, "page_size": 16, "routing": Routing(128, 8)},
        )
        cases["int8 weights"] = plain, {**pool, "quantization": "int8"}
        cases["deterministic"] = plain, {**pool, "deterministic": True}
    for name, (spec, options) in cases.items():
        backend = TritonBackend(rig.device, rig.dtype, options.get("deterministic", False))
        try:
            errors = check_backend(backend, spec, trees=True, **options)
        except KernelMismatch as mismatch:
            num_wrong, note = 1, str(mismatch)
        else:
            worst = max(errors, key=errors.__getitem__)
            num_wrong, note = 0, f"of {len(errors)}; the largest error is {errors[worst]:.2g}, in {worst}"
        yield Figure(f"Wrong kernels: {name}", num_wrong, at_most=0, note=note, needs_gpu=False)


def large_pool(rig: Rig) -> Iterator[Figure]:
    """Write, read, copy and move KV at offsets that 32 bits can't hold."""
    backend, spec = TritonBackend(rig.device, rig.dtype, False), _attention(rig.sizes.heads)
    pool_spec = PoolSpec(2, spec.num_kv_heads, spec.head_dim, 16, rig.dtype_name)
    page_bytes, length = backend.page_bytes(pool_spec), 21
    first = rig.sizes.pool_elements * rig.dtype.itemsize // page_bytes + 1
    pages = torch.full((first + 4, page_bytes), 0xFF, dtype=torch.uint8, device=rig.device)
    pool = KVPool(pool_spec, pages, indices([[first + 1, first], [first + 2, first + 3]], rig.device))
    qkv = rig.random(length, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    expected = reference.attend(qkv.cpu(), spec, pool_spec.dtype)

    def error(chunk: Chunk, num_generation: int) -> float:
        batch, rows = batch_of([chunk], rig.device, num_generation), slice(chunk.start, chunk.end)
        actual = backend.attend(qkv[rows].clone(), spec, LayerCache(pool, 1), batch)
        return reference.relative_error(actual, expected[rows])

    prefill_error = error(Chunk(0, 0, length - 1), num_generation=0)
    backend.copy_pages(pool, *pool.block_tables)
    # Without a mask, the order of the history doesn't matter.
    backend.move_tokens(pool, *(indices(each, rig.device) for each in ([1, 1], [0, 17], [17, 0])))
    worst = max(prefill_error, error(Chunk(1, length - 1, length), num_generation=1))
    allowed, note = (
        reference.tolerance(rig.dtype, pool_spec.dtype),
        f"past {rig.sizes.pool_elements:,} elements",
    )
    yield Figure("Large pool, error", worst, at_most=allowed, note=note, needs_gpu=False)
    strays = int((pages[:first].amin(1) != 0xFF).sum())
    yield Figure("Large pool, other pages written", strays, at_most=0, needs_gpu=False)


def graphs(rig: Rig) -> Iterator[Figure]:
    engine = build_engine(rig, SMALL)
    forward, errors = engine.runner.forward, []
    if forward.graphs is None:
        raise RuntimeError("the engine's self-check turned graphs off")
    # A prompt's graph is recorded the second time that its size comes.
    for lengths in rig.sizes.odd_batches * (1 if rig.tiny else 2):
        for pool in forward.kv_store.pools:
            pool.pages.fill_(0xFF)  # NaN, so that a replay can't use an earlier run's KV
        errors += replay_errors(forward, engine.max_model_len, lengths)
    if forward.graphs.failures:
        raise RuntimeError(forward.graphs.failures)
    worst, note = (
        max(error / allowed for error, allowed in errors),
        f"{len(forward.graphs)} graphs of a whole model",
    )
    yield Figure(
        "Graph replay against eager, error over that allowed", worst, at_most=1, note=note, needs_gpu=False
    )


def synchronisation(rig: Rig) -> Iterator[Figure]:
    """Waiting for the tokens of the step before is by an event, which torch doesn't count."""
    engine, num_steps = build_engine(rig, SMALL), rig.sizes.steady_steps
    for length, params in enumerate([GREEDY, SAMPLED, replace(SAMPLED, logprobs=2)], start=3):
        submit(engine, [random_job(engine.vocab_size, length, num_steps + 2)], params)
    step(engine)
    places = _synchronising_calls(rig, lambda: [step(engine) for _ in range(num_steps)])
    if not rig.tiny and not _synchronising_calls(rig, rig.random(1).item):
        raise RuntimeError("torch doesn't report synchronising calls")
    note = ", ".join(sorted(set(places))) or f"in {num_steps} steps"
    yield Figure("Synchronising calls in steady decoding", len(places), at_most=0, note=note)


def _synchronising_calls(rig: Rig, work: Callable[[], object]) -> list[str]:
    set_mode = (lambda _: None) if rig.tiny else torch.cuda.set_sync_debug_mode
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            work()
        finally:
            set_mode("default")
    return [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


def _attention(heads: tuple[int, int, int], rotary_dim: int | None = None) -> AttentionSpec:
    rotary_dim = rotary_dim or heads[2]
    angles = torch.arange(256)[:, None] * 1e4 ** (-torch.arange(0, rotary_dim, 2) / rotary_dim)
    return AttentionSpec(*heads, scale=heads[2] ** -0.5, rope=torch.cat([angles.cos(), angles.sin()], 1))
