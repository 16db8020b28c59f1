"""The rows of the CPU table, and what each must reach with SmolLM2-135M on two cores."""

from dataclasses import dataclass

from .hardware import cpu_flags

FRONT_DOOR_TARGET = 0.9  # speed through TorchServe, over the bare engine's
STARTUP_TARGET = 0.5  # start to first token, over that of `transformers serve`
MEMORY_ALLOWANCE = 700_000_000  # bytes, beyond the weights and the KV pages in use

LIMIT_TARGET = 0.9  # a row at this share of its limit has met its target, whatever the ratio

LLAMA, OPENVINO = "llama.cpp", "OpenVINO GenAI"
PEERS = {"llama": LLAMA, "openvino": OPENVINO}


@dataclass(frozen=True)
class Row:
    bits: int
    workload: str
    target: float  # our throughput over the best peer's

    @property
    def name(self) -> str:
        return f"{self.bits}bit-{self.workload}"

    @property
    def gguf_format(self) -> str:
        return {16: "f16", 8: "q8_0"}[self.bits]

    @property
    def transformers_dtype(self) -> str:
        """Its faster one. With no instructions for bfloat16, torch's wins only at one row at a time."""
        return "bfloat16" if "avx512_bf16" in cpu_flags() or self.workload == "single" else "float32"

    @property
    def settings(self) -> list[str]:
        return {16: [], 8: ["quantization=int8"]}[self.bits]


ROWS = {
    row.name: row
    for row in (
        Row(16, "single", 1.55),
        Row(16, "batch", 1.45),
        Row(16, "prefix", 2.0),
        Row(16, "prefill", 1.15),
        Row(8, "single", 2.0),
        Row(8, "batch", 1.7),
    )
}
