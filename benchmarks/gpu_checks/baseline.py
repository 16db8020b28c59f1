"""The offline workload on transformers' continuous batching.

`generate_batch` takes one length for all replies, so this drives its manager as it does, with a length each.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.utils import WorkloadHints

from .models import model_config
from .report import Figure
from .rig import Rig
from .serving import offline_time
from .workload import Job, count_new_tokens, offline_jobs, warm_up_jobs

_TARGET = 2
# Without flash-attn it can take minutes, so it is stopped once the verdict is clear.
_PATIENCE_FACTOR, _LEAST_PATIENCE_SECONDS = 2.5, 20
_WARM_UP_SECONDS = 60
_NO_TOKEN = -1


def compare(rig: Rig, name: str) -> Iterator[Figure]:
    our_seconds, config = rig.earlier(offline_time(name)), model_config(rig, name)
    with rig.device:
        model = AutoModelForCausalLM.from_config(config, dtype=rig.dtype).eval()
    jobs, longest = offline_jobs(rig, config.vocab_size), rig.sizes.request_tokens[1]
    small_cache = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    manager_context = model.continuous_batching_context_manager(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=_NO_TOKEN, max_new_tokens=longest),
        continuous_batching_config=small_cache if rig.tiny else None,
        workload_hints=WorkloadHints(longest, longest, len(jobs)),
        timeout=5,
    )
    with torch.no_grad(), manager_context as manager:
        if _run(manager, warm_up_jobs(rig, config.vocab_size), _WARM_UP_SECONDS)[1]:
            raise TimeoutError("transformers didn't finish one request")
        patience = max(_PATIENCE_FACTOR * our_seconds, _LEAST_PATIENCE_SECONDS)
        seconds, num_unfinished = _run(manager, jobs, patience)
        note = f"{count_new_tokens(jobs) / seconds:,.0f} tokens/s"
        if num_unfinished:
            note = f"a lower bound: stopped after {seconds:.0f} s with {num_unfinished} requests to go"
        note += f", with {model.config._attn_implementation} attention"
        figure_name = f"Offline {name}, speed over transformers"
        yield Figure(figure_name, seconds / our_seconds, "x", at_least=_TARGET, note=note)


def _run(manager: Any, jobs: Sequence[Job], patience: float) -> tuple[float, int]:
    """The seconds taken, and how many requests were then unfinished."""
    started = time.perf_counter()
    lengths = {
        manager.add_request(job.prompt, max_new_tokens=job.num_new_tokens): job.num_new_tokens for job in jobs
    }
    while lengths and time.perf_counter() - started < patience:
        if result := manager.get_result(timeout=0.1):
            if result.error or len(result.generated_tokens) < lengths.pop(result.request_id):
                raise RuntimeError(f"transformers failed a request: {result.error or 'it ended early'}")
        elif not manager.is_running():
            raise RuntimeError("transformers' generation thread ended")
    seconds = time.perf_counter() - started
    for request_id in lengths:
        manager.cancel_request(request_id)
    return seconds, len(lengths)
