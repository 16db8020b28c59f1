"""The sections, in the order in which they run. Only the worker imports their code, and with it torch."""

from typing import NamedTuple

SMALL, LARGE = "Qwen3-0.6B", "Llama-3.1-8B"


class Section(NamedTuple):
    function: str  # module.name, of a generator of figures that takes a `Rig` and the arguments
    arguments: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # sections whose figures it is measured against
    disturbs_timing: bool = False  # it may leave a profiler or a busy thread in its process


SECTIONS = {
    "ceilings": Section("attention.ceilings"),
    "decode-attention": Section("attention.decode", needs=("ceilings",)),
    "prefill-attention": Section("attention.prefill"),
    "kernels": Section("correctness.kernels"),
    "large-pool": Section("correctness.large_pool"),
    "graphs": Section("correctness.graphs"),
    "synchronisation": Section("correctness.synchronisation"),
    "one-stream": Section("serving.one_stream", needs=("ceilings",)),
    "offline-0.6b": Section("serving.offline", (SMALL,)),
    "offline-8b": Section("serving.offline", (LARGE,)),
    "deterministic": Section("serving.deterministic", (LARGE,), ("offline-8b",)),
    "busy-0.6b": Section("serving.busy", (SMALL,), ("offline-0.6b",), disturbs_timing=True),
    "busy-8b": Section("serving.busy", (LARGE,), ("offline-8b",), disturbs_timing=True),
    "transformers-0.6b": Section("baseline.compare", (SMALL,), ("offline-0.6b",), disturbs_timing=True),
    "transformers-8b": Section("baseline.compare", (LARGE,), ("offline-8b",), disturbs_timing=True),
}
