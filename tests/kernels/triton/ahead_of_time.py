"""Compile what the back end would launch for real models, without a GPU, and print one JSON line each.

    python -m tests.kernels.triton.ahead_of_time 90

Launches go through Triton's own argument handling and stop before the device, so types, specialization
and settings are those of a real run. TRITON_INTERPRET must be off.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from radixserve.engine.models.gguf.blocks import BLOCK_TYPES
from radixserve.kernels import blocks
from radixserve.kernels.blocks import Attention, GatedMLP, Layer, Residual
from radixserve.kernels.experts import Experts, Routing
from radixserve.kernels.formats.codes import CodeFormat, Codes, Factor
from radixserve.kernels.formats.rows import Quantized
from radixserve.kernels.interface import (
    EditedRows,
    HeadNorms,
    KVPool,
    LayerCache,
    LogitEdits,
    Norm,
    Projection,
    RecurrentSpec,
)
from radixserve.kernels.testing import recurrent
from radixserve.kernels.testing.synthetic import Chunk, batch_of, sampling_state
from radixserve.kernels.triton.backend import TritonBackend
from radixserve.kernels.triton.tiles import Gpu
from tests.kernels.harness import attention_spec, tree_fields

_MMA = r"\b(?:[HQI]G?MMA|UTC\w*MMA)"
META = torch.device("meta")
LLAMA_8B = {"spec": attention_spec(32, 8, 128), "hidden": 4096, "mlp": 14336, "vocabulary": 128256}
# Gemma's shapes, with every optional part of a layer.
GEMMA_2B = {"spec": attention_spec(8, 4, 256, window=4096, soft_cap=50.0), "hidden": 2304, "mlp": 9216}
QWEN3_30B = {"routing": Routing(128, 8), "hidden": 2048, "width": 768}
GROUPED = {
    "routing": Routing(24, 4, sigmoid=True, scale=2.5, num_groups=4, top_groups=2),
    "hidden": 5120,
    "width": 1536,
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def indices(count, misaligned):
    """The engine's index tensors are slices of one buffer, at any alignment."""
    return empty(count + 1, dtype=torch.int32)[misaligned : count + misaligned]


def cache_for(backend, spec, kv_dtype):
    pool_spec = spec.pool_spec(32, 16, kv_dtype)
    pages = empty(20_000, backend.page_bytes(pool_spec), dtype=torch.uint8)
    return LayerCache(KVPool(pool_spec, pages, empty(256, 511, dtype=torch.int32)), 3)


def mixed_batch(num_generation, num_context_tokens, tree=False):
    chunks = [Chunk(0, 4000, 4001)] * num_generation + [Chunk(1, 0, num_context_tokens)] * (
        num_context_tokens > 0
    )
    batch = batch_of(chunks, META, num_generation)
    batch = (
        replace(batch, **tree_fields(chunks, {1: (0, [-1] * num_context_tokens)}, META)) if tree else batch
    )
    names = ["positions", "query_starts", "kv_lens", "slots"]
    return replace(batch, **{name: indices(len(getattr(batch, name)), num_generation % 2) for name in names})


def run_attention(backend, spec, kv_dtype, tree=False, steps=((1, 0), (1, 300)), sinks=None, layout=False):
    attend = backend.fuse(
        lambda ops, x, _: ops.attend(x, spec, cache_for(backend, spec, kv_dtype), None, sinks)
    )
    for step in steps:
        batch, rows = mixed_batch(*step, tree), empty(sum(step), 4, dtype=torch.int32)
        batch = replace(batch, rope_positions=rows[:, :3], last_visible=rows[:, 3]) if layout else batch
        attend(empty(sum(step), sum(spec.qkv_widths), dtype=backend.dtype), batch)


def run_recurrent(backend, spec, tree=False):
    mixer = blocks.pack(recurrent.random_mixer(spec, 16, torch.Generator()), backend)
    pool = recurrent.poisoned_states(backend, spec.pool_spec(4), 4, 4, 16)
    backend.fuse(lambda ops, x, _: mixer(ops, x, LayerCache(pool, 1)))(empty(9, 16), mixed_batch(1, 8, tree))
    if tree:
        backend.accept_drafts(pool, indices(2, 0), empty(2, 3, dtype=torch.int32))


def run_latent(backend):
    heads = backend.pack_heads(empty(16, 512, 128))
    backend.fuse(lambda ops, x, _: ops.linear_heads(x, heads))(empty(9, 16 * 192), mixed_batch(1, 8))
    run_attention(backend, attention_spec(16, 1, 576, 64, latent_dim=512), "bfloat16")


def run_edits(backend):
    tables = LogitEdits(
        empty(8, 6, dtype=torch.float64), empty(8, 128256, dtype=torch.int32), empty(8, 128256).float()
    )
    backend.edit_logits(empty(4, 128256).float(), tables, EditedRows(indices(4, 0), indices(4, 1)))


def run_products(backend, quantization, token_counts, outputs=6144):
    matrix = backend.pack_matrix(
        Projection((empty(outputs, 4096),), empty(outputs) if quantization else None), quantization
    )
    backend.embed(indices(4, 0), matrix)
    for count in token_counts:
        backend.linear(empty(count, 4096, dtype=backend.dtype), matrix)


def run_codes(backend, name, token_counts):
    form = (
        BLOCK_TYPES[name].format if name in BLOCK_TYPES else CodeFormat(8, "e4m3", (Factor("float32", 128),))
    )

    def read(rows):
        factors = [
            empty(len(rows), 4096 // span, dtype=getattr(torch, dtype)) for dtype, span in form.factors
        ]
        return Codes(empty(len(rows), 4096, dtype=torch.uint8), factors)

    matrix = backend.pack_matrix(Quantized.of((6144, 4096), form, read))
    backend.embed(indices(4, 0), matrix)
    for count in token_counts:
        backend.linear(empty(count, 4096), matrix)


def run_adapters(backend):
    slots = backend.adapter_slots(backend.pack_matrix(empty(6144, 4096)), torch.arange(6144) // 2048, 8, 64)
    slots.add_to(empty(9, 6144), empty(9, 4096), indices(9, 1))


def meta_mlp(hidden, width, activation="silu"):
    return GatedMLP(
        Projection((empty(width, hidden),) * 2, gate=activation), Projection.of(empty(hidden, width))
    )


def run_experts(backend, routing, hidden, width, quantization, token_counts, router_dtype=torch.bfloat16):
    router, mlps = (
        empty(routing.num_experts, hidden, dtype=router_dtype),
        (meta_mlp(hidden, width),) * routing.num_experts,
    )
    bias = empty(routing.num_experts) if routing.sigmoid else None
    packed = backend.pack_experts(Experts(routing, router, mlps, bias), quantization)
    mix = backend.fuse(lambda ops, x, _: ops.experts(x, packed, x if routing.sigmoid else None))
    for count in token_counts:
        mix(empty(count, hidden), mixed_batch(count, 0))


def run_model(
    backend,
    spec,
    hidden,
    mlp,
    vocabulary=None,
    steps=((1, 0), (1, 8), (1, 300)),
    activation="silu",
    every_part=False,
):
    def optional(part):
        return part if every_part else None

    query_size, qkv_size = (
        spec.num_heads * spec.head_dim,
        (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim,
    )
    attention = Attention(
        spec,
        Projection((empty(qkv_size, hidden),), optional(empty(qkv_size))),
        Projection((empty(hidden, query_size),), optional(empty(hidden))),
        optional(HeadNorms(empty(spec.head_dim), empty(spec.head_dim), 1e-5)),
    )
    norm, bodies = Norm(empty(hidden), 1e-5), (attention, meta_mlp(hidden, mlp, activation))
    layer = blocks.pack(Layer(*(Residual(norm, body, optional(norm)) for body in bodies)), backend)
    cache = cache_for(backend, spec, "bfloat16")
    stack = blocks.stack(backend, [layer] * 2, [cache, replace(cache, layer=4)])
    for num_generation, num_context_tokens in steps:
        num_tokens, rows = num_generation + num_context_tokens, indices(num_generation, num_generation % 2)
        states = stack(empty(num_tokens, hidden), mixed_batch(num_generation, num_context_tokens), rows)
        backend.copy_pages(cache.pool, rows, rows)
        if vocabulary:
            table = backend.pack_matrix(empty(vocabulary, hidden))
            backend.embed(rows, table)
            backend.sample(backend.logits(states, table), sampling_state([{}], META), rows, rows)


def scenarios(capability):
    fast, exact = (TritonBackend(META, torch.bfloat16, deterministic) for deterministic in (False, True))
    fast.gpu = exact.gpu = Gpu(capability, 132)
    single = TritonBackend(META, torch.float32, deterministic=True)
    llama = LLAMA_8B["spec"]
    axes = torch.zeros(32, dtype=torch.int32)
    images = attention_spec(16, 4, 256, 64, rope_axes=axes, bidirectional=True, gated=True)
    with_fp8 = {
        "fp8 KV": lambda: run_attention(fast, llama, "fp8"),
        "fp8 products": lambda: run_products(fast, "fp8", [9, 2000]),
        "widened fp8 products": lambda: run_products(fast, "fp8", [1]),
    }
    return (with_fp8 if capability >= 89 else {}) | {
        "llama": lambda: (run_model(fast, **LLAMA_8B), run_edits(fast)),
        "llama, other batches": lambda: run_model(
            fast, **LLAMA_8B, steps=[(2, 1), (3, 13), (2, 30), (3, 4093), (1, 0)]
        ),
        "deterministic tree": lambda: run_attention(exact, llama, "bfloat16", True, [(1, 8), (1, 300)]),
        "int8 KV": lambda: run_attention(fast, llama, "int8", steps=[(1, 0)]),
        "sinks": lambda: run_attention(
            fast, attention_spec(64, 8, 64, window=128), "bfloat16", sinks=empty(64).float()
        ),
        "gates and images": lambda: run_attention(fast, images, "bfloat16", layout=True),
        "heads of 512": lambda: run_attention(fast, attention_spec(8, 2, 512), "bfloat16"),
        "latent": lambda: run_latent(fast),
        "delta net": lambda: run_recurrent(fast, RecurrentSpec(4, 8192, 32, 16, 128, 128, True), tree=True),
        "mamba2": lambda: run_recurrent(fast, RecurrentSpec(4, 3328, 48, 1, 128, 64)),
        "convolution": lambda: run_recurrent(fast, RecurrentSpec(3, 2048)),
        "int8 KV, odd heads": lambda: run_attention(fast, attention_spec(28, 4, 80, rotary_dim=0), "int8"),
        "gemma": lambda: run_model(fast, **GEMMA_2B, activation="gelu_tanh", every_part=True),
        "deterministic products": lambda: run_products(exact, None, [1, 40, 256, 2000], outputs=4096),
        "int8 products": lambda: run_products(fast, "int8", [2000]),
        "int4 products": lambda: run_products(fast, "int4", [1, 9, 2000]),
        "codes": lambda: (
            run_codes(fast, "Q4_K", [1, 2000]),
            *(run_codes(fast, name, [1]) for name in ("Q6_K", "IQ4_XS", "FP8")),
        ),
        "largest codes": lambda: run_codes(fast, "Q5_K", [1, 2000]),
        "adapters": lambda: run_adapters(fast),
        "deterministic experts": lambda: run_experts(
            exact, **QWEN3_30B, quantization=None, token_counts=[1, 2000]
        ),
        "experts, other batches": lambda: run_experts(
            exact, **QWEN3_30B, quantization=None, token_counts=[2, 16, 999]
        ),
        "int4 experts": lambda: run_experts(
            fast, **GROUPED, quantization="int4", token_counts=[1, 40], router_dtype=torch.float32
        ),
        "float32": lambda: (
            run_attention(single, attention_spec(9, 3, 64), "float32"),
            run_products(single, None, [1]),
        ),
    }


def inner_loops(sass):
    """Of the loops that multiply and hold no other such loop: their instructions, MMAs and waits."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/ +([^;]+);", sass)]
    jumps = ((at, re.search(r"BRA\b.*0x([0-9a-f]+)", text)) for at, text in lines)
    spans = [(int(jump[1], 16), at) for at, jump in jumps if jump and int(jump[1], 16) < at]
    # Waits for a barrier are placed after the kernel's end, and jump back from there.
    end = max(at for at, text in lines if "EXIT" in text)
    bodies = {
        span: [text for at, text in lines if span[0] <= at <= span[1]] for span in spans if span[1] <= end
    }
    bodies = {span: body for span, body in bodies.items() if re.search(_MMA, " ".join(body))}
    return [
        {
            "instructions": len(body),
            "mmas": re.findall(_MMA, text := "\n".join(body)),
            "copies_ahead": "LDGSTS" in text,
            # How many groups of copies may still be under way when the loop goes on.
            "in_flight": min(
                (int(each, 16) for each in re.findall(r"DEPBAR.LE SB0, (0x\w+)", text)), default=0
            ),
            "shared_stores": len(re.findall(r"\bSTS", text)),
            "spills": len(re.findall(r"\b(?:STL|LDL)", text)),
        }
        for (start, stop), body in sorted(bodies.items())
        if not any(start <= low and high <= stop and (low, high) != (start, stop) for low, high in bodies)
    ]


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin.name], text=True)
        multiplies = "mma" in kernel.asm["ptx"]
        command = [tools.cuobjdump.path, "-sass", cubin.name]
        tool_path = {"PATH": str(Path(tools.nvdisasm.path).parent)}
        sass = subprocess.check_output(command, text=True, env=tool_path) if multiplies else ""
    before_writing = re.split(r"tt\.store|tt\.atomic", kernel.asm["ttgir"])[0]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tf32": ".tf32" in kernel.asm["ptx"],
        "starts_early": kernel.metadata.launch_pdl,
        "waits_before_writing": bool(re.search(r"griddepcontrol\.wait|grid_dependency_wait", before_writing)),
        "loops": inner_loops(sass) if sass else [],
    }


def main(capability, names):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run, seen = triton.JITFunction.run, set()

    def compile_only(function, *arguments, grid, warmup, **keywords):
        kernel = run(function, *arguments, grid=grid, warmup=True, **keywords)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"scenario": name} | resources(kernel)), flush=True)

    with patch.object(triton.JITFunction, "run", compile_only):
        for name, scenario in scenarios(capability).items():
            if not names or name in names:
                scenario()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
