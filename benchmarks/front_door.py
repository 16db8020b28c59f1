"""How many tokens a second one TorchServe can pass on from its replicas."""

import argparse
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from comparison.contenders import start_ours
from measuring import print_table
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from radixserve.handler.cli.bench.runner import time_workload
from radixserve.handler.cli.bench.workloads import Pace, RandomWorkload, Vocabulary

VOCAB_SIZE = 64
PROMPT_TOKENS, OUTPUT_TOKENS = 32, 256


def save_free_model(folder: Path, word: str = "w", **sizes: int) -> None:
    """So small that its tokens cost next to nothing."""
    least = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=VOCAB_SIZE, **least | sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(
        models.WordLevel({f" {word}{index}": index for index in range(VOCAB_SIZE)}, f" {word}0")
    )
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def front_door_seconds(processes: list[psutil.Process]) -> float:
    """The CPU time of the JVM and the worker. They take turns, so more cores would not overlap it."""
    seconds = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.name() == "java" or any("model_service_worker" in word for word in process.cmdline()):
                seconds += sum(process.cpu_times()[:2])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_free_model(folder)
        with start_ours(folder, folder, ["replicas=2"], Vocabulary(VOCAB_SIZE)) as ours:
            ours.processes.thaw()
            for streams in options.streams:
                workload = RandomWorkload("streams", streams, max(streams, 256), PROMPT_TOKENS, OUTPUT_TOKENS)
                num_tokens, rates = workload.num_requests * OUTPUT_TOKENS, []
                for round_number in range(options.rounds):
                    started, used = time.perf_counter(), front_door_seconds(ours.processes.members())
                    run = time_workload(ours.server, workload, Pace(), round_number)
                    if run.output_tokens != num_tokens:
                        raise ours.processes.failure(f"the run failed: {run}")
                    used = front_door_seconds(ours.processes.members()) - used
                    rates.append((num_tokens / (time.perf_counter() - started), num_tokens / used))
                rows.append(
                    (streams, *(f"{statistics.median(each):,.0f}" for each in zip(*rates, strict=True)))
                )
    print_table("Two replicas", ["Streams", "Tokens/s delivered", "Tokens per front-door CPU second"], rows)


if __name__ == "__main__":
    main()
