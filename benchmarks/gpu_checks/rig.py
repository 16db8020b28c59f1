"""The device, the sizes and the clocks that sections measure with: real ones, or a rehearsal's."""

import gc
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import torch

from radixserve.kernels.interface import KVDtype


@dataclass(frozen=True)
class Sizes:
    ceiling_bytes: int = 4 * 2**30
    pool_elements: int = 2**31
    heads: tuple[int, int, int] = (32, 8, 128)  # Llama-3.1-8B's: of queries, of KV, and their size
    num_histories: int = 64
    history_tokens: int = 4096
    # Prompt lengths, for steps whose padding is none, some, and most of a bucket.
    odd_batches: tuple[tuple[int, ...], ...] = ((1,), (15, 16, 17, 255, 300), tuple(range(1, 38)), (1021,))
    steady_steps: int = 40
    stream_tokens: tuple[int, int] = (128, 256)  # in and out
    num_requests: int = 256
    request_tokens: tuple[int, int] = (100, 1024)  # the fewest and the most, both in and out
    rounds: int = 3
    launches: int = 100  # of a kernel in one round


_TINY = Sizes(2**16, 2**16, (2, 1, 16), 2, 32, ((2, 3),), 1, (3, 3), 2, (2, 3), rounds=1, launches=1)
_MAX_LEFTOVER_BYTES = 2**30


class Rig:
    def __init__(self, tiny: bool, scratch: Path) -> None:
        self.tiny = tiny
        self.scratch = scratch
        self.sizes = _TINY if tiny else Sizes()
        self.device = torch.device("cpu") if tiny else torch.device("cuda", 0)
        self.dtype_name: KVDtype = "float16" if tiny else "bfloat16"  # which the interpreter gets wrong
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self.known: dict[str, float] = {}  # earlier sections' figures

    def describe(self) -> dict[str, str]:
        return {
            "device": "interpreter" if self.tiny else torch.cuda.get_device_name(self.device),
            "dtype": self.dtype_name,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "Python": platform.python_version(),
            **{name: version(name) for name in ("torch", "triton", "transformers")},
        }

    def earlier(self, name: str) -> float:
        if name not in self.known:
            raise LookupError(f"it needs the figure {name!r}, whose section failed")
        return self.known[name]

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def clock(self) -> float:
        """Seconds, read once the device has finished its work."""
        if not self.tiny:
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_kernels(self, *contenders: Callable[[], object]) -> list[float]:
        """The median seconds of one call of each, in alternation. A call must outlast its own launch."""

        def time_round(launch: Callable[[], object]) -> float:
            started = self.clock()
            for _ in range(self.sizes.launches):
                launch()
            return (self.clock() - started) / self.sizes.launches

        _warm_up, *rounds = [list(map(time_round, contenders)) for _ in range(1 + self.sizes.rounds)]
        return [statistics.median(column) for column in zip(*rounds, strict=True)]

    def clean_up(self) -> bool:
        """Give the device's memory back, and say whether that worked."""
        gc.collect()
        self.clock()  # a fault that is still on its way belongs to the section that caused it
        torch.cuda.empty_cache()
        return self.tiny or torch.cuda.memory_reserved() < _MAX_LEFTOVER_BYTES
