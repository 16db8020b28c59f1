"""The parts and their sections, in running order. Only the worker imports their code, and with it torch."""

from typing import NamedTuple

SMALL, LARGE, EXPERTS = "Qwen3-0.6B", "Llama-3.1-8B", "Qwen3-30B-A3B"
PART_SECONDS = 465


class Section(NamedTuple):
    function: str  # module.name, of a generator of figures that takes a `Rig` and the arguments
    arguments: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # sections whose figures it is measured against
    disturbs_timing: bool = False  # it may leave a profiler or a busy thread in its process


PARTS = {
    "correctness": {
        "kernels": Section("correctness.kernels"),
        "large-pool": Section("correctness.large_pool"),
        "graphs": Section("correctness.graphs"),
        "synchronisation": Section("correctness.synchronisation"),
    },
    "engine-tests": {
        "engine-tests": Section("tests.run", ("tests/engine/test_gpu.py",), disturbs_timing=True)
    },
    "kernel-tests": {"kernel-tests": Section("tests.run", ("tests/kernels", "triton"), disturbs_timing=True)},
    "latency": {
        "ceilings": Section("attention.ceilings"),
        "decode-attention": Section("attention.decode", needs=("ceilings",)),
        "prefill-attention": Section("attention.prefill"),
        "one-stream": Section("streams.one_stream", (LARGE,), ("ceilings",)),
        "experts": Section("streams.one_stream", (EXPERTS,), ("ceilings",)),
        "int4": Section("streams.quantized", ("int4",), ("ceilings", "one-stream")),
        "fp8": Section("streams.quantized", ("fp8",), ("ceilings", "one-stream")),
        "speculation": Section("streams.speculation"),
    },
    "throughput": {
        "offline-0.6b": Section("serving.offline", (SMALL,)),
        "offline-8b": Section("serving.offline", (LARGE,)),
        "sampling-0.6b": Section("serving.sampling", (SMALL,), ("offline-0.6b",)),
        "sampling-8b": Section("serving.sampling", (LARGE,), ("offline-8b",)),
        "deterministic": Section("serving.deterministic", (LARGE,), ("offline-8b",)),
        "fp8-kv": Section("serving.fp8_kv", (LARGE,), ("offline-8b",)),
    },
    "baselines": {
        "busy-0.6b": Section("serving.busy", (SMALL,), ("offline-0.6b",), disturbs_timing=True),
        "busy-8b": Section("serving.busy", (LARGE,), ("offline-8b",), disturbs_timing=True),
        "transformers-0.6b": Section("baseline.compare", (SMALL,), ("offline-0.6b",), disturbs_timing=True),
        "transformers-8b": Section("baseline.compare", (LARGE,), ("offline-8b",), disturbs_timing=True),
    },
}
SECTIONS = {name: section for part in PARTS.values() for name, section in part.items()}
