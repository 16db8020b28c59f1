"""Decoding a mixture of experts on CPU: one stream against the memory's speed, and many against transformers.

The contenders take turns, and each figure is the median of the rounds. Prompts are not timed.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import torch
from measuring import print_table, start_engine
from quantization import log_probabilities
from transformers import AutoModelForCausalLM

from radixserve.engine import SamplingParams
from radixserve.engine.core.engine import Engine
from radixserve.engine.models.checkpoint import locate
from radixserve.engine.types.data import TokenData
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.cpu.cores import usable_cores
from radixserve.kernels.cpu.packing import bytes_per_weight

PROMPT_TOKENS = 16
READ_BYTES = 2**30
Step = Callable[[], object]


def our_step(engine: Engine, prompts: list[list[int]]) -> Step:
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=1000)
    for index, prompt in enumerate(prompts):
        engine.add(engine.prepare(str(index), [TokenData(prompt)], params))
    engine.step()
    return engine.step


def on_every_core(step: Step) -> Step:
    """Our back end keeps torch to one thread."""

    def run() -> None:
        torch.set_num_threads(usable_cores())
        step()
        torch.set_num_threads(1)

    return run


def their_step(model: Any, experts: str, prompts: list[list[int]]) -> Step:
    """The bare forward pass with its cache, which spares it all that `generate` adds."""
    token_ids, cache = torch.tensor(prompts), None

    @on_every_core
    @torch.inference_mode()
    def step() -> None:
        nonlocal token_ids, cache
        model.set_experts_implementation(experts)
        output = model(token_ids, past_key_values=cache, logits_to_keep=1)
        token_ids, cache = output.logits.argmax(2), output.past_key_values

    step()
    return step


def active_bytes(model: Any, width: float) -> float:
    """What one token reads: the output head, the layers, and its share of their experts."""
    share = model.config.num_experts_per_tok / model.config.num_local_experts
    layers = sum(
        each.numel() * (share if ".experts." in n else 1) for n, each in model.model.layers.named_parameters()
    )
    return float(layers + model.lm_head.weight.numel()) * width


@torch.inference_mode()
def largest_error(engine: Engine, model: Any, prompts: list[list[int]]) -> float:
    """Of the prompts' logprobs, against transformers'."""
    token_ids = torch.tensor(prompts)
    expected = model(token_ids).logits[:, :-1].log_softmax(2).gather(2, token_ids[:, 1:, None])[..., 0]
    actual = torch.stack([log_probabilities(engine, prompt) for prompt in prompts])[:, :-1]
    return float((actual.gather(2, token_ids[:, 1:, None])[..., 0] - expected).abs().max())


def seconds_each(steps: dict[str, tuple[Step, int]], rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, (step, count) in steps.items():
            started = time.perf_counter()
            for _ in range(count):
                step()
            seconds[name].append((time.perf_counter() - started) / count)
    return {name: median(each) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    one, many = (
        start_engine(options.model, device="cpu", kv_cache_tokens=16384, max_model_len=1024) for _ in range(2)
    )
    texts = list(dict.fromkeys(text[len(text) // 2 :][:500] for text in topics.values() if len(text) > 2000))
    prompts = [one.tokenizer.encode(text)[:PROMPT_TOKENS] for text in texts[: options.streams]]
    backend, config = one.runner.forward.model.backend, one.runner.forward.model.config
    # The faster of two readers: torch's sum, and our own product of one row with one large matrix.
    memory, reader = torch.ones(READ_BYTES // 4096, 1024), CpuBackend(precision="float32")
    product = partial(reader.linear, memory[:1], reader.pack_matrix(memory))
    steps = {"sum": (on_every_core(memory.sum), 3), "product": (product, 3)}
    steps |= {"one": (our_step(one, prompts[:1]), 12), "many": (our_step(many, prompts), 4)}
    peers = {}
    for dtype in ("bfloat16", "float32"):
        model = AutoModelForCausalLM.from_pretrained(locate(options.model), dtype=getattr(torch, dtype))
        for experts in ("grouped_mm", "eager"):
            peers[f"{dtype}, {experts} experts"] = their_step(model, experts, prompts), 1
    steps |= peers
    seconds = seconds_each(steps, options.rounds)

    read_rate = READ_BYTES / min(seconds["sum"], seconds["product"])
    num_bytes, theirs = (
        active_bytes(model, bytes_per_weight(config.dtype, backend.precision)),
        min(seconds[each] for each in peers),
    )
    crowd = f"{len(prompts)} streams"
    rows = [
        (
            f"Reading {num_bytes / 1e6:.0f} MB of active weights at {read_rate / 1e9:.1f} GB/s",
            f"{read_rate / num_bytes:.1f}",
            "",
        ),
        ("One stream", f"{1 / seconds['one']:.1f}", f"{num_bytes / read_rate / seconds['one']:.0%} of that"),
        *((f"{crowd}, transformers in {each}", f"{len(prompts) / seconds[each]:.1f}", "") for each in peers),
        (crowd, f"{len(prompts) / seconds['many']:.1f}", f"{theirs / seconds['many']:.2f} times the fastest"),
    ]
    print_table(options.model, ["", "Tokens/s", ""], rows)
    exact = start_engine(options.model, device="cpu", kv_dtype="float32", max_model_len=1024)
    error = largest_error(exact, model, prompts[:4])
    print(f"\nWith float32 KV, logprobs are within {error:.1e} of transformers'.")


if __name__ == "__main__":
    main()
