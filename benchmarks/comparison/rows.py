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
    shared_file: str | None = None  # the type of a GGUF file that we run too, against llama.cpp alone

    @property
    def name(self) -> str:
        return f"{self.shared_file or f'{self.bits}bit'}-{self.workload}"

    @property
    def weights(self) -> str:
        return self.shared_file.upper() if self.shared_file else f"{self.bits}-bit"

    @property
    def gguf_format(self) -> str:
        return self.shared_file or {16: "f16", 8: "q8_0"}[self.bits]

    @property
    def transformers_dtype(self) -> str:
        """Its faster one. With no instructions for bfloat16, torch's wins only at one row at a time."""
        return "bfloat16" if "avx512_bf16" in cpu_flags() or self.workload == "single" else "float32"

    @property
    def settings(self) -> list[str]:
        return ["quantization=int8"] if self.bits == 8 and not self.shared_file else []


ROWS = {
    row.name: row
    for row in (
        Row(16, "single", 1.55),
        Row(16, "batch", 1.45),
        Row(16, "prefix", 2.0),
        Row(16, "prefill", 1.15),
        Row(8, "single", 2.0),
        Row(8, "batch", 1.7),
        Row(8, "single", 1.5, "q8_0"),
        Row(8, "batch", 1.5, "q8_0"),
        Row(8, "prefill", 1.2, "q8_0"),
        Row(4, "single", 1.3, "q4_k_m"),
        Row(4, "batch", 1.5, "q4_k_m"),
        Row(4, "prefill", 1.2, "q4_k_m"),
    )
}
