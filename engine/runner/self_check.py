"""A few seconds of checks at start, so that a device that computes wrongly never serves."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from radixserve.engine.cache.kv_cache import PageCopy
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.families.base import Family
from radixserve.engine.models.loading import quantization_of
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, Backend, KVDtype, MixerSpec
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.check import (
    TOKEN_COUNTS,
    KernelMismatch,
    check_adapters,
    check_backend,
    check_codes,
    check_recurrent,
)

logger = logging.getLogger(__name__)

_PROMPT_LENGTHS = (3, 1, 9)
_NUM_STEPS = 4  # a prefill, then a decode step that is seen, one that is recorded and one that is replayed


def check_kernels(forward: ForwardPass, settings: Settings) -> None:
    """Refuse to serve if a kernel differs from the reference at this model's shapes."""
    model, kv_dtype = forward.model, forward.kv_store.kv_pools[0].spec.dtype
    check_mixers(model.backend, model.mixer_specs, kv_dtype, model.config.family, settings)
    if isinstance(model, Decoder):
        with _refusing_to_serve():
            for form in model.code_formats:
                check_codes(model.backend, form)
            if model.adapted:
                check_adapters(model.backend)
    compile_tiles(forward, model.config.longest_chunk(settings.max_model_len))


def check_mixers(
    backend: Backend,
    specs: Iterable[MixerSpec],
    kv_dtype: KVDtype,
    family: Family | None,
    settings: Settings,
) -> None:
    distinct = {
        (replace(spec, rope=None, rope_axes=None), id(spec.rope))
        if isinstance(spec, AttentionSpec)
        else spec: spec
        for spec in specs
    }
    for spec in distinct.values():
        with _refusing_to_serve():
            if not isinstance(spec, AttentionSpec):
                check_recurrent(backend, spec)
                continue
            check_backend(
                backend,
                spec,
                kv_dtype,
                settings.page_size,
                quantization_of(settings),
                activation=family.activation if family else "silu",
                routing=family.routing if family else None,
                deterministic=settings.deterministic or backend.device.type == "cpu",
                trees=settings.speculative.method not in ("none", "ngram", "draft"),
            )


@contextmanager
def _refusing_to_serve() -> Iterator[None]:
    try:
        yield
    except KernelMismatch as error:
        raise StartupError(f"{error}. Set device=cpu to serve without this device.") from error


def compile_tiles(forward: ForwardPass, context_length: int) -> None:
    """Run a step of each size that has kernels of its own, or serving would stall to compile them."""
    longest = min(context_length, forward.kv_store.capacity_tokens)
    for length in {min(count, longest) for count in (1, *TOKEN_COUNTS)}:
        scheduler: Scheduler[Sequence] = Scheduler(forward.kv_store.new_cache(), length, 1)
        scheduler.add(Sequence([0] * length, longest))
        hidden = forward.run(scheduler.schedule(), range(length), eager=True)
        if forward.model.config.generates:
            forward.model.logits(hidden)


def check_graphs(forward: ForwardPass, max_model_len: int) -> None:
    """Turn graphs off, with a warning, unless a replay on new inputs matches an eager step."""
    if forward.graphs is None:
        return
    try:
        errors = replay_errors(forward, max_model_len)
        wrong = [error for error, allowed in errors if not error <= allowed]
        problem = f"a replay differs from an eager step by {wrong[0]:.3g}" if wrong else ""
    except Exception as failure:
        problem = f"replaying one failed with {failure!r}"
    if problem := next(iter(forward.graphs.failures.values()), problem):
        logger.warning("CUDA graphs are turned off, so decoding will be slower: %s", problem)
        forward.drop_graphs()


def replay_errors(
    forward: ForwardPass, max_model_len: int, lengths: tuple[int, ...] = _PROMPT_LENGTHS
) -> list[tuple[float, float]]:
    """How far replayed steps are from eager ones, each with how far it may be. Overwrites KV.

    An eager step with the same padding runs the same kernels, so a replay must all but equal it. Without the
    padding cuBLAS may sum in another order, and every layer adds to the difference.
    """
    dtype, kv_dtype = forward.model.backend.dtype, forward.kv_store.kv_pools[0].spec.dtype
    tolerances = {True: torch.finfo(dtype).eps, False: 4 * reference.tolerance(dtype, kv_dtype)}
    store, vocab_size = forward.kv_store, forward.model.config.vocab_size
    cache = store.new_cache()
    cache.reuse_prefixes = False  # and so it takes no checkpoints
    scheduler: Scheduler[Sequence] = Scheduler(cache, sum(lengths), store.num_slots)
    for length in lengths:
        if length + _NUM_STEPS <= max_model_len:
            scheduler.add(Sequence([(7 * length + i) % vocab_size for i in range(length)], max_model_len))
    errors = []
    for index in range(_NUM_STEPS):
        step = scheduler.schedule()
        if rows := range(step.state.num_tokens):
            store.prepare(step)
            # A recurrent state advances in place, so each run starts from a copy. The last slabs are free.
            slabs = [each.cache_entry.state or 0 for each in scheduler.running if each.cache_entry]
            saves = _copies_to_spares(store, slabs)
            store.copy_pages(saves)
            # The replay goes first, or it could lean on KV that only the eager step had stored.
            replayed = forward.run(step, rows)
            for is_padded, allowed in tolerances.items():
                store.copy_pages([PageCopy(pool, target, source) for pool, source, target in saves])
                eager = forward.run(step, rows, eager=True, padded=is_padded)
                errors.append((reference.relative_error(replayed, eager.cpu().double()), allowed))
        scheduler.advance(step)
        for sequence in scheduler.running:
            if sequence.num_pending_tokens:
                sequence.token_ids.append((index + 11) % vocab_size)
                scheduler.record_tokens(sequence)
    return errors


def _copies_to_spares(store: KVStore, slabs: list[int]) -> list[PageCopy]:
    if store.states is None:
        return []
    last = len(store.states.pages) - 1
    return [PageCopy(len(store.kv_pools), slab, last - index) for index, slab in enumerate(slabs)]
