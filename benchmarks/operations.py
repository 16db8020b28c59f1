"""Where the time of a prompt or of decoding goes on CPU, by operation.

A thread looks a thousand times a second at which kernel the pool is running. Unless it has a core of its
own, it gets one most easily while another thread waits, and so it overstates waiting.
"""

import argparse
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable

from ceilings import operation_rate
from comparison.limits import Costs
from measuring import SMALL_MODEL, print_table, start_engine, time_jobs

from radixserve.engine import SamplingParams
from radixserve.engine.types.data import TokenData
from radixserve.kernels.cpu import threads
from radixserve.kernels.cpu.compiler import Kernel

_OPERATIONS = {
    "multiply": "Products",
    "multiply_pairs": "Products",
    "attend": "Attention",
    "merge_split": "Attention",
    "round_pieces": "Rounding activations",
    "round_groups": "Rounding activations",
    "normalize": "Norms",
    "store_kv": "RoPE, and storing KV",
}


def kernel_names() -> dict[int, str]:
    modules = [module for name, module in sys.modules.items() if name.startswith("radixserve.kernels.cpu")]
    return {
        variant.address: _OPERATIONS.get(name, name)
        for module in modules
        for name, each in vars(module).items()
        if isinstance(each, Kernel)
        for variant in each._variants.values()
    }


def sample_while(run: Callable[[], object]) -> dict[str, float]:
    """Seconds by operation. A round whose last task has been taken counts as waiting."""
    pool, names, seen, done = threads.shared_pool(), kernel_names(), Counter[str](), threading.Event()
    shared = pool._shared.numpy()

    def sample() -> None:
        while not done.wait(0.001):
            words = shared.copy()
            this_round, shares = words[threads._ROUND], words[threads._SHARES :: threads._SPACING]
            claimed = (shares & threads._TASK_BITS)[(shares ^ this_round) & threads._ROUND_BITS == 0].sum()
            if not pool._leading.locked():
                seen["Python"] += 1
            elif claimed == this_round & threads._TASK_BITS:
                seen["The last tasks of a round, and waiting"] += 1
            else:
                seen[names[words[threads._KERNEL]]] += 1

    sys.setswitchinterval(1e-4)  # so that the sampler gets to see Python at work
    sampler, started = threading.Thread(target=sample), time.perf_counter()
    sampler.start()
    run()
    seconds = time.perf_counter() - started
    done.set()
    sampler.join()
    return {name: count / seen.total() * seconds for name, count in seen.most_common()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt_tokens", type=int, nargs="*", default=[2048, 8000])
    parser.add_argument("--output-tokens", type=int, default=1)
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", default="none")
    options = parser.parse_args()
    engine = start_engine(options.model, device="cpu", dtype=options.dtype, quantization=options.quantization)
    model = engine.runner.forward.model
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=options.output_tokens)
    costs, rate = Costs.of(model.config), operation_rate(model.backend.precision)
    for length in options.prompt_tokens:
        jobs = [([TokenData(random.choices(range(1000), k=length))], params) for _ in range(options.clients)]
        time_jobs(engine, jobs, options.clients)  # commits the memory
        seconds = sample_while(lambda jobs=jobs: time_jobs(engine, jobs, options.clients))
        num_tokens = length + options.output_tokens - 1
        products = 2 * num_tokens * costs.layer_weights
        operations = {"Products": products, "Attention": costs.prompt_operations(0, num_tokens) - products}
        limits = {name: options.clients * count / rate for name, count in operations.items()}
        rows = [
            [name, f"{spent:.3f}", f"{limits[name] / spent:.0%}" if name in limits else ""]
            for name, spent in [*seconds.items(), ("All", sum(seconds.values()))]
        ]
        title = (
            f"{length} prompt tokens in {model.backend.precision}, at most {rate / 1e9:.0f} G operations/s"
        )
        print_table(title, ["Operation", "Seconds", "Of that rate"], rows)


if __name__ == "__main__":
    main()
