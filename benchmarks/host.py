"""The host's time for a decoding step on a GPU, measured without one.

Requests go through the service, the engine and the GPU's control flow, and their streams are formatted and
collected. Kernels cost nothing, and neither does launching them. With `--against FOLDER`, the release whose
`radixserve` package is in that folder takes turns with this one.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (1, 32, 256)
WORKLOADS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_k": 40, "top_p": 0.9},
    "penalised": {"temperature": 0, "repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "logprobs": {"temperature": 0, "logprobs": 5},
    "grammar": {"temperature": 0, "guided_regex": '[^"]+'},
}
PROMPT_LENGTHS = range(256, 320)  # so that sequences reach the ends of their pages at different steps
DEVICE_SECONDS = 0.005  # of a step, which decides how many share a trip through TorchServe
TIMED_STEPS = 64


def find(today: str, released: str) -> Any:
    """A module, under either of its names."""
    return import_module(f"radixserve.{today if find_spec('radixserve.engine.core') else released}")


def null_engine(folder: str) -> Any:
    """A model that takes no time to read prompts, with a real vocabulary."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from radixserve.kernels.backends import create_backend

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    words = [index for word, index in tokenizer.get_vocab().items() if word[1:].isalpha() and word.isascii()]
    draws = torch.tensor(random.Random(0).choices(sorted(words)[:4000], k=2**16), dtype=torch.int32)
    logits = torch.zeros(max(SIZES), len(tokenizer))

    class Logits(torch.Tensor):
        """Whatever works on whole rows is the device's work."""

        __torch_function__ = torch._C._disabled_torch_function_impl
        __getitem__ = __setitem__ = masked_fill_ = lambda self, *_: self

    def sample(rows: torch.Tensor, *_: object) -> torch.Tensor:
        start = random.randrange(len(draws) - len(rows))
        return draws[start : start + len(rows)]

    def capture(forward: Any) -> Any:
        result = forward()
        return lambda: result

    backend: Any = create_backend(torch.device("cpu"), torch.float32, True)
    backend.logits = lambda hidden, _: logits[: len(hidden)].as_subclass(Logits)
    backend.sample = sample
    backend.edit_logits = backend.penalize = backend.mask_logits = lambda *_: None
    listed, logprobs = draws[: 21 * len(logits)].view(-1, 21), -torch.rand(len(logits), 21)
    sampler: Any = import_module("radixserve.engine.runner.sampler")
    sampler.score = lambda _, token_ids: (listed[: len(token_ids)], logprobs[: len(token_ids)])
    platform = import_module("radixserve.engine.runner.platform").Platform
    settings = {"model": folder, "device": "cpu", "kv_cache_tokens": 2**18}
    return find("engine.core.engine", "engine.engine").Engine(
        find("engine.types.settings", "engine.settings").parse_settings(settings),
        platform(backend, "float16", 4096, overlap=True, capture=capture),
    )


def step_seconds(engine: Any, workload: str, size: int) -> float:
    def count_steps() -> int:
        return int(engine.num_steps)

    module = find("handler.api.server.service", "handler.api.service")
    module.time = SimpleNamespace(monotonic=lambda: count_steps() * DEVICE_SECONDS)
    context = SimpleNamespace(manifest={"model": {}}, model_name="null")
    metrics = import_module("radixserve.handler.torchserve.metrics").Metrics(context, engine)
    service, request_ids = module.Service(engine, "null", metrics.observe), list(map(str, range(size)))

    def run(num_steps: int) -> int:
        first = count_steps()
        while count_steps() < first + num_steps:
            service.advance()
            pieces = [reply.take_piece() for each in request_ids if (reply := service.reply(each))]
            if failures := [piece for piece in pieces if b'"error"' in piece[:40]]:
                raise RuntimeError(failures[0].decode())
        return count_steps() - first

    for request_id in request_ids:
        prompt = random.choices(range(100, 40_000), k=random.choice(PROMPT_LENGTHS))
        body = {
            "prompt": prompt,
            "max_tokens": 700,
            "ignore_eos": True,
            "stream": True,
            **WORKLOADS[workload],
        }
        request = module.HttpRequest("v1/completions", "application/json", json.dumps(body).encode())
        service.open(request_id, request)
    while engine.stats()["running"] < size:
        run(1)
    run(16)
    started = time.process_time()
    num_steps = run(TIMED_STEPS)
    seconds = (time.process_time() - started) / num_steps
    if engine.stats()["running"] != size:
        raise RuntimeError("a request has ended early")
    service.close_all_but([])
    return seconds


def serve() -> None:
    """Measure each case that arrives on a line of the standard input."""
    if against := sys.argv[2:]:  # an editable install would supply the modules that the release lacks
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in finder.__module__]
        sys.path[:0] = against
    with tempfile.TemporaryDirectory() as folder:
        engine = null_engine(folder)
    engine.num_steps, backend = 0, engine.runner.forward.model.backend
    sample = backend.sample

    def counted_sample(*arguments: object) -> Any:
        engine.num_steps += 1
        return sample(*arguments)

    backend.sample = counted_sample
    core = import_module(type(engine._core).__module__) if hasattr(engine, "_core") else SimpleNamespace()
    core.time = SimpleNamespace(perf_counter=lambda: engine.num_steps * DEVICE_SECONDS, sleep=time.sleep)
    for line in sys.stdin:
        print(step_seconds(engine, *json.loads(line)), flush=True)


def main() -> None:
    from measuring import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="FOLDER")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sizes", nargs="+", type=int, choices=SIZES, default=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers: list[Any] = [
        subprocess.Popen([sys.executable, __file__, "--serve", *folder], **pipes)
        for folder in [[], *([[options.against]] if options.against else [])]
    ]

    def ask(worker: Any, case: tuple[str, int]) -> float:
        print(json.dumps(case), file=worker.stdin, flush=True)
        return 1000 * float(worker.stdout.readline())

    cases = [(workload, size) for size in options.sizes for workload in options.workloads]
    rounds = [[[ask(each, case) for each in workers] for case in cases] for _ in range(options.rounds)]
    rows = []
    for (workload, size), timings in zip(cases, zip(*rounds, strict=True), strict=True):
        medians = [f"{statistics.median(column):.3f}" for column in zip(*timings, strict=True)]
        ratio = [f"{statistics.median(a / b for a, b in timings):.2f}"] if options.against else []
        rows.append([size, workload, *medians, *ratio])
    for worker in workers:
        worker.communicate()
    header = ["Sequences", "Workload", "ms a step", *(["The other's", "Ratio"] if options.against else [])]
    print_table("The host's CPU time", header, rows)


if __name__ == "__main__":
    serve() if sys.argv[1:2] == ["--serve"] else main()
