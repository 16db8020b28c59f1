"""Every kernel compiles as the back end launches it for real models, and its inner loops are as designed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
# Bytes of stack per thread, off the main path. A tree's ancestors are gathered outside the loops.
ALLOWED_SPILLS = 512


@pytest.fixture(
    scope="module",
    params=[each if each == 90 else pytest.param(each, marks=pytest.mark.slow) for each in SHARED_KIB],
    ids="sm_{}".format,
)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def reports(capability):
    command = [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", str(capability)]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in output.splitlines()]


def of(reports, scenario):
    found = [report for report in reports if report["scenario"] == scenario]
    assert found
    return found


def test_every_kernel_is_compiled(reports, capability):
    source = "".join(path.read_text() for path in (ROOT / "kernels/triton").glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert {report["kernel"] for report in reports} == launched - ({"_to_fp8"} if capability < 89 else set())


def test_kernels_fit(reports, capability):
    assert [report for report in reports if report["shared"] > SHARED_KIB[capability] * 1024] == []
    assert [report for report in reports if report["spilled"] > ALLOWED_SPILLS] == []


def test_the_main_path_spills_nothing(reports, capability):
    allowed = {100: 24, 120: 8}.get(capability, 0)  # bytes, in `_attend_segments` and outside its loop
    assert [report for report in of(reports, "llama") if report["spilled"] > allowed] == []


@pytest.mark.parametrize("scenario", ["llama", "int8 KV", "int4 products", "codes", "sinks"])
def test_inner_loops_use_tensor_cores_while_later_loads_are_in_flight(reports, capability, scenario):
    for report in of(reports, scenario):
        # Off sm_90 the compiler may unroll the few steps of Llama's logits.
        may_unroll = (scenario, report["kernel"]) == ("llama", "_product") and capability != 90
        if report["kernel"] in ("_attend", "_attend_segments", "_product") and (
            report["loops"] or not may_unroll
        ):
            # A second loop takes the last few blocks, which need a mask.
            main_loop = report["loops"][0]
            is_shallow = report["kernel"] == "_attend_segments" and capability == 90
            assert main_loop["copies_ahead"], report
            assert main_loop["in_flight"] > 0 or is_shallow, report
            assert main_loop["spills"] == 0, report


@pytest.mark.parametrize("scenario", ["int8 products", "int4 products", "codes"])
def test_codes_are_widened_where_the_tensor_cores_want_them(reports, scenario):
    loops = [loop for report in of(reports, scenario) for loop in report["loops"]]
    assert loops
    assert [loop for loop in loops if loop["shared_stores"]] == []


def test_kernels_that_start_early_wait_for_their_inputs(reports, capability):
    assert any(report["starts_early"] for report in reports) == (capability >= 90)
    assert [
        report for report in reports if report["starts_early"] and not report["waits_before_writing"]
    ] == []


def test_other_batches_compile_nothing_new(reports):
    assert [report for report in reports if report["scenario"].endswith("other batches")] == []


def test_float32_is_not_cut_to_tf32(reports):
    assert [report for report in reports if report["tf32"]] == []


def test_deterministic_tiles_all_use_one_family_of_instructions(reports):
    families = {
        mma
        for report in reports
        if "deterministic" in report["scenario"] and report["kernel"] != "_route"
        for loop in report["loops"]
        for mma in loop["mmas"]
    }
    assert len(families) == 1


def test_fp8_weights_are_multiplied_as_fp8(reports, capability):
    if capability < 89:
        pytest.skip("FP8 needs sm_89")
    loops = [loop for report in of(reports, "fp8 products") for loop in report["loops"]]
    assert loops
    assert all("Q" in mma for loop in loops for mma in loop["mmas"])


@pytest.mark.parametrize("scenario", ["int8 KV", "fp8 KV"])
def test_narrow_kv_does_not_double_the_instructions_of_decode(reports, capability, scenario):
    if capability != 90:
        pytest.skip("the counts are sm_90's")
    narrow, wide = (
        next(each["loops"][0] for each in of(reports, name) if each["kernel"] == "_attend_segments")
        for name in (scenario, "llama")
    )
    assert narrow["instructions"] / len(narrow["mmas"]) < 1.85 * wide["instructions"] / len(wide["mmas"])
