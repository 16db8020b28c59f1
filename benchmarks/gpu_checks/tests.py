"""The project's own tests, which use the GPU where there is one."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from .report import Figure
from .rig import Rig

_CHECKOUT = Path(__file__).resolve().parents[2]


class _Tally:
    def __init__(self) -> None:
        self.num_passed = 0
        self.failed: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.num_passed += report.passed and report.when == "call"
        if report.failed:
            self.failed.append(report.nodeid)


def run(rig: Rig, path: str, keywords: str = "") -> Iterator[Figure]:
    """A rehearsal only imports the tests, since the test suite runs them itself."""
    # Compiling for other GPUs takes minutes and needs none, and the CPU's kernels need none either.
    ignored = [f"--ignore={_CHECKOUT}/tests/kernels/{name}" for name in ("cpu", "triton/test_compile.py")]
    options = ["--quiet", "-k", keywords, f"--basetemp={rig.scratch / 'tests'}", "-p", "no:cacheprovider"]
    tally = _Tally()
    status = pytest.main([str(_CHECKOUT / path), *options, *ignored, *["--collect-only"] * rig.tiny], [tally])
    if status and not tally.failed:
        raise RuntimeError(f"pytest ended with {status!r}")
    note = ", ".join([f"{tally.num_passed} passed", *tally.failed[:5]])
    yield Figure(f"Failed tests in {path}", len(tally.failed), at_most=0, note=note)
