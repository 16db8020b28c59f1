from dataclasses import replace

import pytest
import torch

from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.experts import Routing
from radixserve.kernels.testing.check import KernelMismatch, check_backend
from tests.kernels.harness import attention_spec

SPEC = attention_spec(2, 1)
ROUTING = Routing(4, 2, sigmoid=True)


def test_a_sound_backend_passes(backend):
    errors = check_backend(backend, SPEC, "float16", 16)
    assert {"embedding", "linear", "prefill attention", "decode attention", "sampling"} <= set(errors)
    assert 0 < errors["prefill attention"] < 0.03


def test_every_option_passes(deterministic_backend):
    spec = replace(attention_spec(2, 1, window=9), scale=1.0, rope=SPEC.rope[:20])
    options = {"activation": "gelu_tanh", "deterministic": True, "trees": True, "routing": ROUTING}
    errors = check_backend(deterministic_backend, spec, "int8", 32, "int4", **options)
    assert errors["batch-invariant linear"] == errors["batch-invariant tree attention"] == 0
    assert errors["batch-invariant experts"] == 0


def scaled(operation, *arguments):
    return operation(*arguments) * 1.1


def nan_when_decoding(attend, qkv, spec, cache, batch):
    return attend(qkv, spec, cache, batch) * (torch.nan if batch.num_generation else 1)


def chain_for_tree(attend, qkv, spec, cache, batch):
    return attend(qkv, spec, cache, replace(batch, tree=None))


def off_by_one_step_in_small_batches(linear, x, matrix):
    result = linear(x, matrix)
    return result.nextafter(result * 2) if len(x) < 10 else result


def with_other_activation(pack, weight, quantization):
    return pack(replace(weight, gate="gelu_tanh") if getattr(weight, "gate", None) else weight, quantization)


def without_filter(sample, logits, state, *arguments):
    return sample(logits, replace(state, top_k=state.top_k * 0), *arguments)


def without_noise(sample, logits, state, *arguments):
    return sample(logits, replace(state, temperature=state.temperature * 0), *arguments)


@pytest.mark.parametrize(
    ("method", "fault", "name"),
    [
        ("embed", scaled, "embedding"),
        ("logits", scaled, "logits"),
        ("normalize", scaled, "RMSNorm"),
        ("linear", off_by_one_step_in_small_batches, "batch-invariant linear"),
        ("attend", scaled, "prefill attention"),
        ("attend", nan_when_decoding, "decode attention"),
        ("attend", chain_for_tree, "tree attention"),
        (
            "copy_pages",
            lambda copy, pool, sources, targets: copy(pool, sources.flip(0), targets.flip(0)),
            "page copy",
        ),
        ("pack_matrix", with_other_activation, "fused layer"),
        ("pack_experts", lambda pack, experts, _: pack(replace(experts, correction_bias=None)), "experts"),
        ("sample", without_filter, "sampling"),
        ("sample", without_noise, "sampling noise"),
    ],
)
def test_a_broken_kernel_is_named(monkeypatch, method, fault, name):
    backend = CpuBackend()
    sound = getattr(backend, method)
    monkeypatch.setattr(backend, method, lambda *arguments: fault(sound, *arguments))
    with pytest.raises(KernelMismatch, match=f"The {name}"):
        check_backend(backend, SPEC, "float32", 16, routing=ROUTING, deterministic=True, trees=True)
