"""What LoRA adapters cost: the `batch` workload on the base model, and spread over several adapters.

The adapters are random, are written by PEFT, and change all seven matrices of every layer. Both take turns a
step at a time in the bare engine.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from measuring import SMALL_MODEL, Job, print_table, start_engine, time_in_turns, time_jobs
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from radixserve.engine import SamplingParams
from radixserve.engine.types.data import TokenData
from radixserve.handler.cli.bench.workloads import STANDARD_WORKLOADS

BATCH = STANDARD_WORKLOADS["batch"]


def save_adapters(model: str, folder: Path, count: int, rank: int) -> list[str | None]:
    config = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for index in range(count):
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.01)
        adapted.save_pretrained(folder / str(index))
    return list(map(str, range(count)))


def batch_jobs(adapters: list[str | None], vocab_size: int) -> list[Job]:
    def job(adapter: str | None) -> Job:
        prompt = TokenData(random.choices(range(vocab_size), k=BATCH.unique_tokens))
        return [prompt], SamplingParams(
            temperature=0, max_tokens=BATCH.output_tokens, ignore_eos=True, adapter=adapter
        )

    return [job(adapters[index % len(adapters)]) for index in range(BATCH.num_requests)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = save_adapters(options.model, Path(folder), options.adapters, options.rank)
        base = start_engine(options.model, kv_cache_tokens=8192)
        adapted = start_engine(
            options.model, kv_cache_tokens=8192, lora={"path": folder, "max_loaded": len(names)}
        )
        sides = [(base, [None]), (adapted, names)]
        for engine, own in sides:  # which loads the adapters
            time_jobs(engine, batch_jobs(own, base.vocab_size)[: len(names)], BATCH.clients)
        rounds = [
            time_in_turns(
                [(engine, batch_jobs(own, base.vocab_size)) for engine, own in sides], BATCH.clients
            )
            for _ in range(options.rounds)
        ]
    speeds = [
        f"{statistics.median(each.tokens / each.seconds for each in side):.0f}"
        for side in zip(*rounds, strict=True)
    ]
    ratio = statistics.median(plain.seconds / own.seconds for plain, own in rounds)
    header = ["Base model, tokens/s", f"{len(names)} adapters of rank {options.rank}", "Ratio"]
    print_table(options.model, header, [[*speeds, f"{ratio:.2f}"]])


if __name__ == "__main__":
    main()
