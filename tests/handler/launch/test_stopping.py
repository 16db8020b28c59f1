"""However `radixserve serve` ends, it leaves no process and no file."""

import os
import shlex
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.handler.servers import has_ended, serving, wait_for


@pytest.fixture
def serving_a_fake(tiny_model, tmp_path):
    @contextmanager
    def start(*options, on_sigterm="SIG_DFL"):
        java, temporary = tmp_path / "bin/java", tmp_path / "tmp"
        java.parent.mkdir()
        temporary.mkdir()
        command = [sys.executable, str(Path(__file__).with_name("fake_torchserve.py")), on_sigterm]
        java.write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")
        java.chmod(0o755)
        env = {**os.environ, "JAVA_HOME": str(tmp_path), "TMPDIR": str(temporary)}
        with serving(tiny_model, tmp_path, *options, env=env) as server:
            processes = server.family()
            assert len(processes) == 4
            yield server
            server.process.wait(60)
        wait_for(lambda: all(map(has_ended, processes)) and not any(temporary.iterdir()), seconds=30)

    return start


def test_a_drain_ends_at_its_deadline(serving_a_fake):
    with serving_a_fake("--drain-seconds", "0.5") as server:
        server.process.terminate()
    assert (server.process.returncode, "Stopping now" in server.log.read_text()) == (0, True)


def test_a_second_signal_ends_a_drain(serving_a_fake):
    with serving_a_fake("--drain-seconds", "600") as server:
        server.process.terminate()
        wait_for(lambda: "asked to drain" in server.log.read_text())
        assert server.process.poll() is None
        server.process.terminate()
    assert server.process.returncode == 0


def test_ctrl_c_does_not_drain(serving_a_fake):
    with serving_a_fake("--drain-seconds", "600") as server:
        server.process.send_signal(signal.SIGINT)
    assert "asked to drain" not in server.log.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
def test_orphans_go_with_their_worker_and_the_rest_with_a_killed_launcher(serving_a_fake):
    with serving_a_fake(on_sigterm="SIG_IGN") as server:
        *_, worker, orphan = server.family()
        worker.kill()
        wait_for(lambda: not orphan.is_running() and len(server.family()) == 4)
        second_life = server.family()
        server.process.kill()
    assert all(map(has_ended, second_life))


@pytest.mark.parametrize("victim", [0, 1], ids=["keeper", "JVM"])
def test_losing_torchserve_is_an_error(serving_a_fake, victim):
    with serving_a_fake() as server:
        server.family()[victim].kill()
    assert (server.process.returncode, "TorchServe has exited" in server.log.read_text()) == (1, True)
