from dataclasses import replace

import pytest
import torch

from radixserve.engine.models.gguf.blocks import BLOCK_TYPES
from radixserve.kernels.blocks import GatedMLP
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.experts import Experts, Routing
from radixserve.kernels.formats.codes import CodeFormat, Factor
from radixserve.kernels.formats.rows import concatenate
from radixserve.kernels.interface import Projection
from radixserve.kernels.testing import experts, reference
from radixserve.kernels.testing.check import check_adapters, check_codes
from radixserve.kernels.testing.synthetic import Chunk, batch_of, indices, random_codes
from tests.kernels.harness import activations, assert_close

FORMATS = {
    # Between them, these have every width, kind of level, span and type of factor.
    **{
        name: BLOCK_TYPES[name].format
        for name in ("Q8_0", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4")
    },
    "zero points": CodeFormat(4, "unsigned", (Factor("float16", 128), Factor("uint8", 128)), offset=(0, 1)),
    "fp8": CodeFormat(8, "e4m3", (Factor("float32", 128),)),
}
Q4_K, Q6_K = FORMATS["Q4_K"], FORMATS["Q6_K"]


def assert_product_matches(backend, projection, rows=5):
    x = activations(backend, rows, Projection.of(projection).parts[0].shape[1])
    result = backend.linear(x.to(backend.device), backend.pack_matrix(projection))
    assert_close(backend, result, reference.linear(x, projection), quantization="int8")


@pytest.mark.parametrize("name", FORMATS)
def test_products_and_rows_have_the_stored_values(backend, name):
    weight, token_ids = random_codes(FORMATS[name], 70, 352), [69, 0, 17, 17, 32]
    assert_product_matches(backend, weight)
    rows = backend.embed(indices(token_ids, backend.device), backend.pack_matrix(weight))
    torch.testing.assert_close(rows.cpu(), weight.float()[token_ids].to(backend.dtype), atol=0, rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_on_cpu_a_row_has_the_same_bits_in_any_batch(name):
    backend, x = CpuBackend(), torch.randn(301, 608)
    matrix = backend.pack_matrix(random_codes(FORMATS[name], 100, 608))
    together = backend.linear(x, matrix)
    for count in (*range(1, 20), 140):
        assert torch.equal(backend.linear(x[-count:], matrix), together[-count:])


def test_codes_are_never_rounded_again(backend):
    weight, x = random_codes(Q6_K, 40, 256), activations(backend, 3, 256).to(backend.device)
    assert torch.equal(*(backend.linear(x, backend.pack_matrix(weight, each)) for each in (None, "int4")))


def test_parts_may_differ_in_format(backend):
    parts = (
        random_codes(Q4_K, 40, 256),
        random_codes(Q4_K, 8, 256),
        random_codes(Q6_K, 24, 256),
        torch.randn(5, 256),
    )
    assert_product_matches(backend, Projection(parts, torch.randn(77)))


@pytest.mark.parametrize("second", [Q4_K, Q6_K])
def test_gated_parts(backend, second):
    parts = random_codes(Q4_K, 40, 256), random_codes(second, 40, 256)
    assert_product_matches(backend, Projection(parts, gate="silu"))


def test_inputs_may_be_stored_out_of_order(backend):
    weight = replace(random_codes(FORMATS["zero points"], 40, 256), order=torch.randperm(256))
    assert_product_matches(backend, weight)
    assert torch.equal(torch.cat([half.float() for half in weight.tensor_split(2, 1)], 1), weight.float())


@pytest.mark.parametrize(("count", "stays_codes"), [(2, True), (3, True), (5, False)])
def test_a_run_of_inputs_keeps_its_values(backend, count, stays_codes):
    whole = random_codes(Q4_K, 20, 768)
    last = whole.tensor_split(count, 1)[-1]
    assert (last.format is not None) == stays_codes
    assert torch.equal(last.float(), whole.float().tensor_split(count, 1)[-1])
    assert_product_matches(backend, last)


def test_rows_are_joined_and_reordered_as_tensors_are():
    parts, order = [random_codes(Q4_K, count, 256) for count in (3, 9, 4)], torch.randperm(16)
    joined = concatenate(parts)[order]
    assert joined.format == Q4_K
    assert torch.equal(joined.float(), torch.cat([part.float() for part in parts])[order])


@pytest.mark.parametrize("name", ["MXFP4", "fp8"])
def test_experts(backend, name):
    def mlp():
        gate, up, down = (random_codes(FORMATS[name], *shape) for shape in [(96, 64), (96, 64), (64, 96)])
        return GatedMLP(Projection((gate, up), gate="silu"), Projection.of(down))

    stored, x = (
        Experts(Routing(4, 2), torch.randn(4, 64), tuple(mlp() for _ in range(4))),
        activations(backend, 9, 64),
    )
    packed = backend.pack_experts(stored)
    mix = backend.fuse(lambda ops, rows, _: ops.experts(rows, packed, None))
    result = mix(x.to(backend.device), batch_of([Chunk(0, 0, 9)], backend.device))
    assert_close(backend, result, experts.mix(reference, x, stored, None), quantization="int8")


def test_the_start_up_checks_pass(typed_backend):
    assert check_codes(typed_backend, Q4_K).keys() | check_adapters(typed_backend).keys() == {
        "4-bit product",
        "LoRA",
    }
