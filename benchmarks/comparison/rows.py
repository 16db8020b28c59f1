"""The rows of the CPU table, and what each must reach with SmolLM2-135M on two AVX2 cores."""

from dataclasses import dataclass

from .hardware import cpu_flags

FRONT_DOOR_TARGET = 0.9  # speed through TorchServe, over the bare engine's
STARTUP_TARGET = 0.5  # start to first token, over that of `transformers serve`
MEMORY_ALLOWANCE = 700_000_000  # bytes, beyond the weights and the KV pages in use

LLAMA, OPENVINO = "llama.cpp", "OpenVINO GenAI"


@dataclass(frozen=True)
class Row:
    bits: int
    workload: str
    peer: str
    target: float  # our throughput over the peer's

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
        Row(16, "single", LLAMA, 1.4),
        Row(16, "batch", OPENVINO, 1.3),
        Row(16, "prefix", OPENVINO, 1.4),
        Row(16, "prefill", OPENVINO, 1.0),
        Row(8, "single", LLAMA, 1.5),
        Row(8, "batch", OPENVINO, 1.4),
    )
}
