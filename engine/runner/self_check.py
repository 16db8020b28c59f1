"""A few seconds of checks at start, so that a device that computes wrongly never serves."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace

from radixserve.engine.models.families.base import Family
from radixserve.engine.models.loading import quantization_of
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, Backend, KVDtype
from radixserve.kernels.testing import reference
from radixserve.kernels.testing.check import TOKEN_COUNTS, KernelMismatch, check_backend

logger = logging.getLogger(__name__)

_PROMPT_LENGTHS = (3, 1, 9)
_NUM_STEPS = 4  # a prefill, then a decode step that is seen, one that is recorded and one that is replayed


def check_kernels(forward: ForwardPass, settings: Settings) -> None:
    """Refuse to serve if a kernel differs from the reference at this model's attention shapes."""
    model, kv_dtype = forward.model, forward.kv_store.pools[0].spec.dtype
    check_attention_shapes(model.backend, model.attention_specs, kv_dtype, model.config.family, settings)
    compile_tiles(forward, model.config.context_length(settings.max_model_len))


def check_attention_shapes(
    backend: Backend,
    specs: Iterable[AttentionSpec],
    kv_dtype: KVDtype,
    family: Family | None,
    settings: Settings,
) -> None:
    for spec in {(replace(spec, rope=None), id(spec.rope)): spec for spec in specs}.values():
        try:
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
        except KernelMismatch as error:
            raise StartupError(f"{error}. Set device=cpu to serve without this device.") from error


def compile_tiles(forward: ForwardPass, context_length: int) -> None:
    """Run a step of each size that has kernels of its own, or serving would stall to compile them."""
    longest = min(context_length, forward.kv_store.capacity_tokens)
    for length in {min(count, longest) for count in TOKEN_COUNTS}:
        scheduler: Scheduler[Sequence] = Scheduler(forward.kv_store.new_cache(), length, 1)
        scheduler.add(Sequence([0] * length, longest))
        forward.model.logits(forward.run(scheduler.schedule(), range(length), eager=True))


def check_graphs(forward: ForwardPass, max_model_len: int) -> None:
    """Turn graphs off, with a warning, unless a replay on new inputs matches an eager step."""
    if forward.graphs is None:
        return
    try:
        error = replay_error(forward, max_model_len)
        allowed = replay_tolerance(forward)
        problem = "" if error <= allowed else f"a replay differs from an eager step by {error:.3g}"
    except Exception as failure:
        problem = f"replaying one failed with {failure!r}"
    if problem := forward.graphs.failure or problem:
        logger.warning("CUDA graphs are turned off, so decoding will be slower: %s", problem)
        forward.drop_graphs()


def replay_tolerance(forward: ForwardPass) -> float:
    """Padding may lead cuBLAS to another order of sums, and every layer adds to the difference."""
    return 4 * reference.tolerance(forward.model.backend.dtype, forward.kv_store.pools[0].spec.dtype)


def replay_error(
    forward: ForwardPass, max_model_len: int, lengths: tuple[int, ...] = _PROMPT_LENGTHS
) -> float:
    """The largest relative difference between padded or replayed steps and eager ones. Overwrites KV."""
    store, vocab_size = forward.kv_store, forward.model.config.vocab_size
    scheduler: Scheduler[Sequence] = Scheduler(store.new_cache(), sum(lengths), store.num_slots)
    for length in lengths:
        if length + _NUM_STEPS <= max_model_len:
            scheduler.add(Sequence([(7 * length + i) % vocab_size for i in range(length)], max_model_len))
    errors = [0.0]
    for index in range(_NUM_STEPS):
        step = scheduler.schedule()
        if rows := range(step.state.num_tokens):
            # The replay goes first, or it could lean on KV that only the eager step had stored.
            replayed = forward.run(step, rows)
            errors.append(
                reference.relative_error(replayed, forward.run(step, rows, eager=True).cpu().double())
            )
        scheduler.advance(step)
        for sequence in scheduler.running:
            if sequence.num_pending_tokens:
                sequence.token_ids.append((index + 11) % vocab_size)
                scheduler.record_tokens(sequence)
    return max(errors, key=lambda error: math.inf if math.isnan(error) else error)
