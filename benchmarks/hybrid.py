"""A hybrid on CPU, with random weights in Qwen3.5-0.8B's shapes, against the processor and peers.

The contenders take turns, and each figure is the median of the rounds.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch
from ceilings import operation_rate, read_rate
from compare import BUILD
from comparison.contenders import serve_peer
from comparison.workspace import Workspace
from experts import Step, on_every_core, our_step, seconds_each
from measuring import SMALL_MODEL, print_table, start_engine, time_jobs
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

from radixserve.engine import SamplingParams
from radixserve.engine.models.checkpoint import locate
from radixserve.engine.types.data import TokenData
from radixserve.handler.cli.bench.client import send_one
from radixserve.handler.cli.bench.workloads import Request
from radixserve.kernels.cpu.packing import bytes_per_weight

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
PROMPT_TOKENS, LLAMA_REPLY_TOKENS = 512, 24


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


@contextmanager
def llama_steps(checkout: Path, folder: Path) -> Iterator[tuple[Step, Step]]:
    """Requests to llama.cpp, on an f16 file from its own converter: for a prompt, and for a reply."""
    converter, file = checkout / "convert_hf_to_gguf.py", folder / f"{folder.name}-f16.gguf"
    subprocess.run(
        [sys.executable, converter, folder, "--outtype=f16", "--no-mtp", "--outfile", file], check=True
    )
    workspace = Workspace(str(folder), BUILD / "peers", BUILD / "transformers", folder, BUILD / "logs")
    with serve_peer(workspace, "llama", "f16", ["--flash-attention"]) as peer:

        def ask(prompt_tokens: int, reply_tokens: int) -> None:
            with peer.processes.running():
                reply = send_one(
                    peer.server, Request(reply_tokens, random_prompt(prompt_tokens), ignore_eos=True)
                )
            if reply.error:
                raise RuntimeError(reply.error)

        yield lambda: ask(PROMPT_TOKENS, 1), lambda: ask(1, LLAMA_REPLY_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="CHECKOUT", help="also llama.cpp, for its converter"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        narrow = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        narrow.save_pretrained(folder)
        AutoTokenizer.from_pretrained(locate(SMALL_MODEL)).save_pretrained(folder)
        llama = options.llama_cpp and stack.enter_context(llama_steps(options.llama_cpp, Path(folder)))
        measure(folder, narrow, llama, options.rounds)


def measure(folder: str, narrow: Any, llama: tuple[Step, Step] | None, rounds: int) -> None:
    reader, writer = (start_engine(folder, device="cpu", kv_cache_tokens=16384) for _ in range(2))
    wide = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def read_prompt() -> None:
        time_jobs(reader, [([TokenData(random_prompt(PROMPT_TOKENS))], SamplingParams(max_tokens=1))])

    read_prompt()
    steps = {"prefill": (read_prompt, 1), "decode": (our_step(writer, [random_prompt(16)]), 12)}
    # Without instructions for bfloat16, torch's wins only at one row at a time.
    steps["their prefill"], steps["their float32"] = ((each, 1) for each in their_steps(wide))
    steps["their bfloat16"] = their_steps(narrow)[1], 2
    if llama:
        steps["llama prefill"], steps["llama decode"] = ((each, 1) for each in llama)
    rates: list[tuple[float, float]] = []
    backend: Any = reader.runner.forward.model.backend
    steps["ceilings"] = lambda: rates.append((read_rate(), operation_rate(backend.precision))), 1
    seconds = seconds_each(steps, rounds)

    bytes_a_second, operations_a_second = map(median, zip(*rates, strict=True))
    operations = 2 * sum(each.numel() for each in narrow.model.layers.parameters())
    prefill_limit = operations_a_second / operations
    decode_limit = bytes_a_second / (
        bytes_per_weight(narrow.dtype, backend.precision) * narrow.num_parameters()
    )
    their_decode = 1 / min(seconds["their float32"], seconds["their bfloat16"])
    figures = {
        "One stream": (1 / seconds["decode"], decode_limit, their_decode),
        f"A prompt of {PROMPT_TOKENS} tokens": (
            PROMPT_TOKENS / seconds["prefill"],
            prefill_limit,
            PROMPT_TOKENS / seconds["their prefill"],
        ),
    }
    header = ["", "Tokens/s", "The limit", "Share", "transformers"]
    rows = [
        [name, f"{ours:.1f}", f"{limit:.1f}", f"{ours / limit:.0%}", f"{theirs:.1f}"]
        for name, (ours, limit, theirs) in figures.items()
    ]
    if llama:
        header.append("llama.cpp")
        rows[0].append(f"{LLAMA_REPLY_TOKENS / seconds['llama decode']:.1f}")
        rows[1].append(f"{PROMPT_TOKENS / seconds['llama prefill']:.1f}")
    print_table("Qwen3.5-0.8B's shapes", header, rows)


if __name__ == "__main__":
    main()
