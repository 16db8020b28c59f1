"""Every kernel compiles for Ampere and Hopper, as the back end launches it for real models."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]
# Code for sm_80 also stands for the consumer GPUs, which have the least.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
# Bytes of stack per thread. Ampere keeps queries in registers, so its larger attention tiles spill.
ALLOWED_SPILLS = {80: 256, 90: 64}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    processes = {}
    for capability in SHARED_BYTES:
        with (folder / str(capability)).open("w") as output:
            command = [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", str(capability)]
            processes[capability] = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output)
    assert [process.wait() for process in processes.values()] == [0, 0]
    return {
        capability: [json.loads(line) for line in (folder / str(capability)).read_text().splitlines()]
        for capability in processes
    }


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def capability(request):
    return request.param


def test_every_kernel_is_compiled(reports, capability):
    source = "".join(path.read_text() for path in (ROOT / "kernels/triton").glob("*.py"))
    launched = set(re.findall(r"^ +(_[a-z_]+)\[", source, re.MULTILINE))
    assert {report["kernel"] for report in reports[capability]} == launched


def test_kernels_fit(reports, capability):
    assert [report for report in reports[capability] if report["shared"] > SHARED_BYTES[capability]] == []
    assert [report for report in reports[capability] if report["spilled"] > ALLOWED_SPILLS[capability]] == []


def test_the_main_path_spills_nothing_and_pipelines_its_loads(reports, capability):
    for report in reports[capability]:
        if report["scenario"] == "llama":
            assert report["spilled"] == 0, report
            if report["kernel"] in ("_attend", "_decode", "_product"):
                assert "16-byte asynchronous copy" in report["instructions"], report


def test_other_batches_compile_nothing_new(reports, capability):
    assert [report for report in reports[capability] if report["scenario"].endswith("other batches")] == []


def test_float32_is_not_cut_to_tf32(reports, capability):
    assert [report for report in reports[capability] if "tf32" in report["instructions"]] == []


def test_prefill_and_deterministic_tiles_all_use_hoppers_instructions(reports):
    for report in reports[90]:
        prefill = (report["scenario"], report["kernel"]) == ("llama", "_attend")
        multiplies = report["kernel"] in ("_attend", "_product", "_expert_product")
        if prefill or ("deterministic" in report["scenario"] and multiplies):
            assert "wgmma" in report["instructions"], report
            assert "mma.sync" not in report["instructions"], report
