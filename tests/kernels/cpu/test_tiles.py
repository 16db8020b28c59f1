"""The tiles of other processors."""

import re
import runpy
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
import torch
from llvmlite import ir

from radixserve.kernels.cpu import compiler, integers, tiles, vector
from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.kernels.cpu.vector import FLOATS_IR

HOST_HAS_AVX512 = compiler.HAS_AVX512


def compile_tiles(avx512):
    """`multiply_strip` for bfloat16, with the tile shapes of a host with or without AVX-512."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "HAS_AVX512", avx512)
        if not HOST_HAS_AVX512:  # no register of this host holds a whole vector
            patch.setattr(vector, "emit_settle", lambda _, sums: sums)
        kernel = runpy.run_path(tiles.__file__, run_name=tiles.__name__)["multiply_strip"]
    return kernel.compile("bfloat16_pairs", cache=False)


def assemble(source, triple, processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    except RuntimeError:
        pytest.skip(f"this build of LLVM has no {triple}")
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


@pytest.fixture(scope="module")
def compiled():
    return {avx512: compile_tiles(avx512) for avx512 in (False, True)}


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 17])
def test_tile_shapes_agree(compiled, rows):
    backend, x = CpuBackend(), torch.randn(rows, 75)
    matrix = backend.pack_matrix(torch.randn(50, 75).bfloat16())
    for function in compiled.values():
        other = replace(matrix, weights=matrix.weights._replace(strip_kernel=function.address))
        assert torch.equal(backend.linear(x, other), backend.linear(x, matrix))


@pytest.mark.parametrize(
    ("triple", "processor", "avx512", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", False, r"vfmadd\w+ps.*ymm"),
        ("x86_64-unknown-linux-gnu", "icelake-server", True, r"vfmadd\w+ps.*zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", False, r"fmla\s+v\d+\.4s"),
    ],
)
def test_products_use_the_full_vector_width(compiled, triple, processor, avx512, instruction):
    assembly = assemble(compiled[avx512].inspect_llvm(), triple, processor)
    assert len(re.findall(instruction, assembly)) >= tiles.ROUND * sum(range(tiles.TILE_ROWS + 1))


@pytest.mark.skipif(not HOST_HAS_AVX512, reason="needs AVX-512")
@pytest.mark.parametrize("processor", ["icelake-server", "znver4"])
def test_avx512_tiles_spill_no_vector(compiled, processor):
    assembly = assemble(compiled[True].inspect_llvm(), "x86_64-unknown-linux-gnu", processor)
    assert re.findall(r"%zmm\d+, -?\d*\(%rsp\)", assembly) == []


def test_portable_integer_products_equal_the_hosts(monkeypatch):
    backend, x = CpuBackend(), torch.randn(7, 75)
    matrix = backend.pack_matrix(torch.randn(50, 75), "int8")
    monkeypatch.setattr(integers, "CPU_FEATURES", set())
    portable = runpy.run_path(tiles.__file__, run_name=tiles.__name__)["multiply_strip"]
    function = portable.compile("int8_pairs", cache=False)
    other = replace(matrix, weights=matrix.weights._replace(strip_kernel=function.address))
    assert torch.equal(backend.linear(x, other), backend.linear(x, matrix))


@pytest.mark.parametrize(
    ("triple", "processor", "features", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "icelake-server", {"avx512bw"}, r"vp(maddwd|dpwssd).*zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", set(), r"(mla|smlal|smull)"),
    ],
)
def test_integer_products_compile(monkeypatch, triple, processor, features, instruction):
    monkeypatch.setattr(integers, "CPU_FEATURES", features)
    module = ir.Module()
    signature = ir.FunctionType(FLOATS_IR, [FLOATS_IR, ir.IntType(8).as_pointer(), FLOATS_IR])
    function = ir.Function(module, signature, "step")
    builder, (factors, weights, sums) = ir.IRBuilder(function.append_basic_block()), function.args
    pairs = integers.emit_load_pairs(builder, "int4_pairs", weights)
    builder.ret(integers.emit_multiply_add_pairs(builder, factors, pairs, sums))
    assert re.search(instruction, assemble(str(module), triple, processor))


@pytest.mark.parametrize(
    ("triple", "processor", "features", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "icelake-server", {"avx2", "avx512bw"}, "vpshufb"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", set(), "tbl"),
    ],
)
def test_tables_of_levels_compile(monkeypatch, triple, processor, features, instruction):
    monkeypatch.setattr(integers, "CPU_FEATURES", features)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(integers.PAIRS_IR, [integers.PAIRS_IR]), "levels")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(integers.emit_look_up(builder, range(-8, 8), *function.args))
    assert instruction in assemble(str(module), triple, processor)
