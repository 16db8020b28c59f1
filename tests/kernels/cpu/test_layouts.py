"""Weights lie as one stream on some processors, and as several on others."""

import os
import subprocess
import sys

SCRIPT = """
import hashlib, sys, torch
from radixserve.kernels.cpu import compiler

compiler.READS_ONE_STREAM ^= sys.argv[1] == "other"

from radixserve.kernels.cpu.backend import CpuBackend
from radixserve.engine.models.quantized.rounding import rounded_format
from radixserve.kernels.interface import Projection
from radixserve.kernels.testing.synthetic import random_codes

generator = torch.Generator().manual_seed(0)
x, floats = torch.randn(21, 608, generator=generator), torch.randn(70, 608, generator=generator).bfloat16()
codes = Projection.of(random_codes(rounded_format(5), 70, 608, generator))
cases = [("float32", floats, None), ("int16", floats, None), ("int8", floats, "int8"), ("int16", codes, None)]
for precision, weight, quantization in cases:
    backend = CpuBackend(precision=precision)
    matrix = backend.pack_matrix(weight, quantization)
    rows = backend.embed(torch.arange(70).int(), matrix)
    for result in (rows, backend.linear(x, matrix), backend.linear(x[:1], matrix)):
        print(hashlib.sha256(result.numpy()).hexdigest())
print(matrix.tensors[0].stride())
"""


def test_the_layout_changes_no_result(tmp_path):
    def run(layout, **variables):
        command = [sys.executable, "-c", SCRIPT, layout]
        return subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()

    *results, strides = run("own")
    *other_results, other_strides = run("other", NUMBA_CACHE_DIR=str(tmp_path))
    assert strides != other_strides
    assert results == other_results
