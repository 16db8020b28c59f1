"""The disk cache, tried on a copy of the kernels in new processes, and what compiling leaves behind."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding
from numba.core import ir

from radixserve.kernels import interface
from radixserve.kernels.cpu.compiler import compiled, kernel
from radixserve.kernels.cpu.norms import normalize
from radixserve.kernels.cpu.tiles import Rows

PROGRAM = """
import ctypes
import numpy
from radixserve.kernels.cpu.memory import to_bytes
from radixserve.kernels.cpu.norms import Normalization, normalize
from radixserve.kernels.cpu.tiles import Rows

x, weight = numpy.full(16, 3, "float32"), numpy.full(16, 5, "float32")
rows = Rows(x.ctypes.data, 16)
call = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(normalize.address())
call(to_bytes(Normalization(rows, 1, 16, weight.ctypes.data, 0.0, rows, 0)), 0, 0)
print(round(x[0]))
"""


@pytest.fixture
def package(tmp_path):
    source, target = Path(interface.__file__).parent, tmp_path / "radixserve" / "kernels"
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "radixserve" / "__init__.py").touch()
    return target / "cpu"


def run(package, **settings):
    environment = {**os.environ, "NUMBA_CACHE_DIR": "", "NUMBA_DEBUG_CACHE": "1", **settings}
    command = [sys.executable, "-c", PROGRAM]
    output = subprocess.check_output(command, cwd=package.parents[2], env=environment, text=True)
    return int(output.split()[-1]), "data loaded" in output


def test_code_is_reused_until_any_source_changes(package):
    assert run(package) == (5, False)
    assert run(package) == (5, True)
    vector = package / "vector.py"
    vector.write_text(vector.read_text().replace("_reduction(ir.IRBuilder.fadd)", "_reduction(emit_larger)"))
    assert run(package) == (20, False)


def test_kernels_run_with_nowhere_to_cache_them(package):
    blocked = package / "__pycache__"
    blocked.touch()
    assert run(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == (5, False)


def test_compiling_frees_its_cycles_while_the_collector_is_off():
    gc.collect()
    gc.disable()
    try:
        normalize.compile("uint8", cache=False)
        assert gc.collect() < 1000  # compiling makes over 4,000 such objects
    finally:
        gc.enable()


@compiled
def helper(rows, only_in_helper):
    rows.data[0] = only_in_helper


@kernel(Rows)
def caller(jobs, task, _):
    helper(jobs[0], task)


def test_compiling_keeps_no_intermediate_code():
    variant = caller.compile("uint8", cache=False)
    gc.collect()
    assert variant.address
    assert not [each for each in gc.get_objects() if type(each) is ir.Var and each.name == "only_in_helper"]


def test_compiling_frees_every_pass_manager(monkeypatch):
    made, freed = [], []

    def record(name, calls):
        original = getattr(binding.ffi.lib, name)
        monkeypatch.setitem(binding.ffi.lib._fntab, name, lambda *args: calls.append(name) or original(*args))

    record("LLVMPY_buildPerModuleDefaultPipeline", made)
    record("LLVMPY_buildFunctionSimplificationPipeline", made)
    record("LLVMPY_DisposeNewModulePassManger", freed)
    record("LLVMPY_DisposeNewFunctionPassManger", freed)
    normalize.compile("uint8", cache=False)
    assert len(freed) == len(made) > 0
