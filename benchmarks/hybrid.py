"""A hybrid on CPU, with random weights in Qwen3.5-0.8B's shapes, against the processor and transformers.

The contenders take turns, and each figure is the median of the rounds.
"""

import argparse
import random
import tempfile
from statistics import median
from typing import Any

import torch
from ceilings import operation_rate, read_rate
from experts import on_every_core, our_step, seconds_each
from measuring import SMALL_MODEL, print_table, start_engine, time_jobs
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

from radixserve.engine import SamplingParams
from radixserve.engine.models.checkpoint import locate
from radixserve.engine.types.data import TokenData

CONFIG = Qwen3_5TextConfig(
    vocab_size=248_320,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)
PROMPT_TOKENS = 512


def random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 40_000), k=length)


def their_steps(model: Any) -> tuple[Any, Any]:
    """Bare forward passes: of a prompt, and of one token."""
    run = torch.inference_mode()(lambda ids, **more: model(torch.tensor([ids]), logits_to_keep=1, **more))
    cache = run(random_prompt(16)).past_key_values
    return (
        on_every_core(lambda: run(random_prompt(PROMPT_TOKENS))),
        on_every_core(lambda: run([100], past_key_values=cache)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        narrow: Any = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        narrow.save_pretrained(folder)
        AutoTokenizer.from_pretrained(locate(SMALL_MODEL)).save_pretrained(folder)
        reader, writer = (start_engine(folder, device="cpu", kv_cache_tokens=16384) for _ in range(2))
        wide = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def read_prompt() -> None:
        time_jobs(reader, [([TokenData(random_prompt(PROMPT_TOKENS))], SamplingParams(max_tokens=1))])

    read_prompt()
    steps = {"prefill": (read_prompt, 1), "decode": (our_step(writer, [random_prompt(16)]), 12)}
    # Without instructions for bfloat16, torch's wins only at one row at a time.
    steps["their prefill"], steps["their float32"] = ((each, 1) for each in their_steps(wide))
    steps["their bfloat16"] = their_steps(narrow)[1], 2
    rates: list[tuple[float, float]] = []
    backend: Any = reader.runner.forward.model.backend
    steps["ceilings"] = lambda: rates.append((read_rate(), operation_rate(backend.precision != "float32"))), 1
    seconds = seconds_each(steps, rounds)

    bytes_a_second, operations_a_second = map(median, zip(*rates, strict=True))
    operations = 2 * sum(each.numel() for each in narrow.model.layers.parameters())
    prefill_limit = operations_a_second / operations
    decode_limit = bytes_a_second / (2 * narrow.num_parameters())
    their_decode = 1 / min(seconds["their float32"], seconds["their bfloat16"])
    figures = {
        "One stream": (1 / seconds["decode"], decode_limit, their_decode),
        f"A prompt of {PROMPT_TOKENS} tokens": (
            PROMPT_TOKENS / seconds["prefill"],
            prefill_limit,
            PROMPT_TOKENS / seconds["their prefill"],
        ),
    }
    rows = [
        (name, f"{ours:.1f}", f"{limit:.1f}", f"{ours / limit:.0%}", f"{theirs:.1f}")
        for name, (ours, limit, theirs) in figures.items()
    ]
    print_table("Qwen3.5-0.8B's shapes", ["", "Tokens/s", "The limit", "Share", "transformers"], rows)


if __name__ == "__main__":
    main()
