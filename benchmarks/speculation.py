"""Tokens per step and speed-up of speculative methods over plain decoding, on real text.

    python benchmarks/speculation.py chat ngram lookahead eagle=heads/eagle
    python benchmarks/speculation.py edit ngram prediction

Decoding is greedy, the pacing is adaptive, and the time includes the prompts.
"""

import argparse
import gc
import inspect
import random
import statistics
import textwrap
from dataclasses import replace

from measuring import SMALL_MODEL, Job, Timed, print_table, start_engine, time_in_turns

from radixserve.engine import SamplingParams
from radixserve.engine.core.engine import Engine

QUESTIONS = [
    "Why does bread rise, and what goes wrong when it doesn't?",
    "Write a Python function that merges two sorted lists.",
    "Draft a short email asking my landlord to repair the heating.",
    "What should I see on a three-day trip to Lisbon?",
    "How does a vaccine train the immune system?",
    "Tell a short story about a lighthouse keeper's cat.",
    "What is the difference between a stock and a bond?",
    "Give me a plan for learning the guitar in six months.",
]
PARAGRAPH = (
    "The harbour was built in 1840, when the town still lived on herring. For a century the boats went out "
    "every night from May to September, and the women salted the catch on the quay at dawn. The fish left "
    "after the war, and the town nearly followed them. What saved it was the ferry, which brought visitors "
    "who wanted exactly what the fishermen had been trying to escape: cold wind, plain food and silence. "
    "Today the salting sheds are studios, and the last herring boat is a museum."
)


def chat_jobs(engine: Engine, count: int) -> list[Job]:
    params = SamplingParams(temperature=0, max_tokens=64)
    asked = [QUESTIONS[index % len(QUESTIONS)] for index in range(count)]
    # A repeated question would be answered from the n-grams of its first reply.
    texts = [text + " Be clear." * (index // len(QUESTIONS)) for index, text in enumerate(asked)]
    return [(engine.tokenizer.render_chat([{"role": "user", "content": text}]), params) for text in texts]


def edit_jobs(engine: Engine, with_prediction: bool) -> list[Job]:
    code = inspect.getsource(textwrap.shorten)
    edits = [
        (PARAGRAPH, 'Repeat this text exactly, but write "port" instead of "harbour":'),
        (code, "Repeat this code exactly, but rename the variable `w` to `wrapper`:"),
    ]
    jobs: list[Job] = []
    for text, instruction in edits:
        params = SamplingParams(temperature=0, max_tokens=len(engine.tokenizer.encode(text)) + 8)
        prompt = engine.tokenizer.render_chat([{"role": "user", "content": f"{instruction}\n\n{text}"}])
        jobs.append((prompt, replace(params, prediction=text) if with_prediction else params))
    return jobs


def summarize(method: str, runs: list[Timed], plain: list[Timed]) -> list[object]:
    tokens = sum(run.tokens for run in runs)
    accepted = sum(usage.accepted_draft_tokens for run in runs for usage in run.usages)
    if [run.tokens for run in runs] != [run.tokens for run in plain]:
        raise RuntimeError(f"{method} gave other replies than plain decoding")
    ratios = [base.seconds / run.seconds for run, base in zip(runs, plain, strict=True)]
    speed = statistics.median(run.tokens / run.seconds for run in runs)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [
        method,
        f"{tokens / (tokens - accepted):.2f}",
        f"{speed:.1f}",
        f"{statistics.median(ratios):.2f}",
        spread,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=["chat", "edit"])
    parser.add_argument("methods", nargs="+", metavar="METHOD[=MODEL]")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--requests", type=int, default=len(QUESTIONS), help="for the chat workload")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    def start(entry: str) -> tuple[Engine, list[Job]]:
        method, _, drafter = entry.partition("=")
        speculative = {"method": "none" if method == "prediction" else method, "model": drafter or None}
        engine = start_engine(options.model, speculative=speculative, kv_cache_tokens=8192)
        is_chat = options.workload == "chat"
        return engine, chat_jobs(engine, options.requests) if is_chat else edit_jobs(
            engine, method == "prediction"
        )

    # Each round starts new engines in a new order: where weights lie in memory can change speed by a tenth.
    entries, rounds = ["none", *options.methods], []
    for _ in range(options.rounds):
        started = {entry: start(entry) for entry in random.sample(entries, len(entries))}
        rounds.append(time_in_turns([started.pop(entry) for entry in entries], options.clients))
        gc.collect()
    runs = {entry.partition("=")[0]: list(own) for entry, *own in zip(entries, *rounds, strict=True)}
    print_table(
        f"{options.model}, {options.workload}, {options.clients} clients, {options.rounds} rounds",
        ["Method", "Tokens per step", "Tokens/s", "Speed-up", "Range"],
        [summarize(method, timed, runs["none"]) for method, timed in runs.items()],
    )


if __name__ == "__main__":
    main()
