"""What the worst step takes of a GPU's memory, found by running it before the KV pools are sized."""

import torch

from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.sampling.logprobs import score
from radixserve.engine.scheduler.draft_tree import MAX_DRAFT_TOKENS
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence
from radixserve.engine.types.errors import StartupError


def run_worst_step(forward: ForwardPass, num_tokens: int, context_length: int) -> None:
    """A full budget of tokens, and as many rows of logits as slots and drafts allow, all with logprobs."""
    store = forward.kv_store
    scheduler: Scheduler[Sequence] = Scheduler(store.new_cache(), num_tokens, store.num_slots)
    for start in range(0, num_tokens, context_length):
        length = min(context_length, num_tokens - start)
        scheduler.add(Sequence([0] * length, length + 1, salt=start))
    step = scheduler.schedule()
    hidden = forward.run(step, range(step.state.num_tokens), eager=True)
    if not forward.model.config.generates:
        return
    logits = forward.model.logits(hidden[: store.num_slots + MAX_DRAFT_TOKENS])
    score(logits.clone(), logits.new_zeros(len(logits), dtype=torch.int32))


def measure_step_bytes(forward: ForwardPass, num_tokens: int, context_length: int) -> int:
    device = forward.model.backend.device
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        run_worst_step(forward, num_tokens, context_length)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"setting max_batch_tokens: a step of {num_tokens} tokens doesn't fit beside the weights"
        ) from error
    return torch.cuda.max_memory_allocated(device) - before
