"""The cache hit rate of prefix routing against round robin, with many distinct long prefixes."""

import argparse
import itertools
import random
from collections.abc import Sequence

from measuring import SMALL_MODEL, Job, print_table, time_jobs

from radixserve.engine import SamplingParams
from radixserve.engine.distributed.replicas import runtime
from radixserve.engine.distributed.replicas.router import Demand, Router
from radixserve.engine.types.data import TokenData
from radixserve.engine.types.settings import parse_settings

PAGE_SIZE = 16
UNIQUE_TOKENS = 16
OUTPUT_TOKENS = 4
POOL_SLACK = 1.25  # the replicas' pools together hold every prefix once, and a quarter more


class RoundRobin(Router):
    def __init__(self) -> None:
        super().__init__(PAGE_SIZE)
        self._turns = itertools.count()

    def choose(self, demand: Demand, names: Sequence[str]) -> str:
        return names[next(self._turns) % len(names)]


def shuffled_jobs(num_prefixes: int, prefix_tokens: int, uses: int, seed: int) -> list[Job]:
    generator = random.Random(seed)

    def tokens(count: int) -> list[int]:
        return generator.choices(range(100, 400), k=count)

    prefixes = [tokens(prefix_tokens) for _ in range(num_prefixes)] * uses
    generator.shuffle(prefixes)
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True)
    return [([TokenData(prefix + tokens(UNIQUE_TOKENS))], params) for prefix in prefixes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--prefixes", type=int, default=24)
    parser.add_argument("--prefix-tokens", type=int, default=512)
    parser.add_argument("--uses", type=int, default=6, help="of each prefix")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    runtime.connect(None)
    from radixserve.engine.distributed.replicas.cluster import Cluster

    jobs = shuffled_jobs(options.prefixes, options.prefix_tokens, options.uses, options.seed)
    prompt_tokens = options.prefix_tokens + UNIQUE_TOKENS
    pool_tokens = int(POOL_SLACK * options.prefixes * prompt_tokens / options.replicas)
    settings = {"replicas": options.replicas, "kv_cache_tokens": pool_tokens, "page_size": PAGE_SIZE}
    best = (1 - 1 / options.uses) * options.prefix_tokens / prompt_tokens
    rows = [("best possible", f"{best:.1%}")]
    for name, router in (("by prefix", Router(PAGE_SIZE)), ("round robin", RoundRobin())):
        cluster = Cluster(parse_settings({"model": options.model, **settings}), router)
        timed = time_jobs(cluster, jobs, options.clients)
        cluster.close()
        hit_rate = sum(usage.cached_tokens for usage in timed.usages) / (len(jobs) * prompt_tokens)
        rows.append((name, f"{hit_rate:.1%}"))
    title = f"{options.replicas} replicas of {pool_tokens} tokens, {len(jobs)} requests"
    print_table(title, ["Routing", "Prompt tokens cached"], rows)


if __name__ == "__main__":
    main()
