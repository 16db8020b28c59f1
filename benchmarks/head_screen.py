"""What screening the output head gains on the `single` workload. Two bare engines take turns step by step."""

import argparse
import random
import statistics

from measuring import SMALL_MODEL, Job, print_table, start_engine, time_in_turns, time_jobs

from radixserve.engine import SamplingParams
from radixserve.engine.types.data import TokenData
from radixserve.handler.cli.bench.workloads import STANDARD_WORKLOADS

SINGLE = STANDARD_WORKLOADS["single"]


def new_job(vocab_size: int) -> Job:
    prompt = TokenData(random.choices(range(vocab_size), k=SINGLE.unique_tokens))
    return [prompt], SamplingParams(temperature=0, max_tokens=SINGLE.output_tokens, ignore_eos=True)


def measure(model: str, rounds: int) -> list[str]:
    engines = [start_engine(model, device="cpu", max_head_screen_bytes=limit) for limit in (2**40, 0)]
    for engine in engines:
        time_jobs(engine, [new_job(engine.vocab_size)])
    ratios = []
    for _ in range(rounds):
        jobs = [new_job(engines[0].vocab_size)]
        screened, whole = time_in_turns([(engine, jobs) for engine in engines], SINGLE.clients)
        ratios.append(whole.seconds / screened.seconds)
    return [model, f"{statistics.median(ratios):.2f}x", f"{min(ratios):.2f}x to {max(ratios):.2f}x"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL_MODEL])
    parser.add_argument("--rounds", type=int, default=7, help="of one request each")
    options = parser.parse_args()
    rows = (measure(model, options.rounds) for model in options.models)
    print_table("With the screen, over without it", ["Model", "Speed ratio", "Range"], rows)
