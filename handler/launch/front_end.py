"""One TorchServe process tree, kept in a private folder so that several can run side by side."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from radixserve.engine.types.errors import StartupError
from radixserve.handler.launch.archive import PACKAGE_FILES
from radixserve.handler.launch.compiled_fixes import prepare_fixes
from radixserve.handler.launch.java import choose_java
from radixserve.handler.launch.processes import is_alive, signal_each, with_descendants
from radixserve.handler.torchserve.model_config import STARTUP_FAILURE

HOST = "127.0.0.1"
NUM_PORTS = 5
STOP_SECONDS = 10

# TorchServe prints these past its logger, on a healthy start.
_CHATTER = (
    "Warning: TorchServe is using non-default JVM parameters",
    "WARNING: sun.reflect.Reflection.getCallerClass",
    "nvidia-smi not available",
    "Model server started.",
)


def check_ports(first_port: int) -> None:
    last_port = first_port + NUM_PORTS - 1
    for port in range(first_port, last_port + 1):
        try:
            socket.create_server((HOST, port)).close()
        except OSError as error:
            raise StartupError(
                f"can't listen on port {port}: {os.strerror(error.errno or 0)}. "
                f"TorchServe needs ports {first_port} to {last_port}; choose others with --port"
            ) from None


class FrontEnd:
    """Starts on construction, and copies TorchServe's log to stderr from `release_log` on."""

    def __init__(self, archives: Sequence[Path], port: int, *, auth: bool) -> None:
        self.startup_failure: str | None = None
        self._folder = archives[0].parent
        self.key_file = self._folder / "key_file.json"
        self._has_several_models = len(archives) > 1
        self._is_stopping = False
        self._held_log: list[str] | None = []  # so that a start that fails for a known reason shows only that
        self._log_lock = threading.Lock()
        self._descendants: set[psutil.Process] = set()
        self._workers: set[psutil.Process] = set()
        environment = {**os.environ, "TMPDIR": str(self._folder), "TEMP": str(self._folder)}
        environment.pop("TS_CONFIG_FILE", None)  # it would win over --ts-config
        java_flags = choose_java(environment)
        # TorchServe looks for torchrun there, and our environment may not have been activated.
        environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        (self._folder / "config.properties").write_text(_properties(port, java_flags))
        log_config = prepare_fixes(self._folder, environment)
        command = [sys.executable, "-m", "radixserve.handler.launch.keeper", str(self._folder)]
        command += ["--start", "--no-config-snapshots"]
        command += ["--ts-config=config.properties", f"--log-config={log_config}"]
        command += ["--model-store=.", *([] if auth else ["--disable-token-auth"])]
        command += ["--models", *(archive.name for archive in archives)]
        self._keeper = psutil.Popen(
            command,
            cwd=self._folder,
            env=environment,
            start_new_session=True,  # a signal for our process group must not cut a drain short
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        threading.Thread(target=self._copy_log, daemon=True).start()

    def inference_key(self) -> str | None:
        """None until TorchServe has written it."""
        with suppress(OSError, ValueError, KeyError):
            return str(json.loads(self.key_file.read_text())["inference"]["key"])
        return None

    def release_log(self) -> None:
        with self._log_lock:
            held, self._held_log = self._held_log or [], None
            write_log("".join(held))

    def is_running(self) -> bool:
        return self._keeper.poll() is None

    def note_descendants(self) -> None:
        """Remember them, because the children of a process that has died can't be found through it."""
        with suppress(psutil.Error):
            self._descendants.update(self._keeper.children(recursive=True))

    def has_lost_a_worker(self) -> bool:
        """TorchServe retries a worker that dies while loading, and doesn't say so on any port."""
        self.note_descendants()
        self._workers.update(filter(_is_worker, self._descendants))
        return not all(map(is_alive, self._workers))

    def answering_workers(self) -> list[psutil.Process]:
        """Of the ranks of a tensor-parallel worker, only the first has requests."""
        workers = []
        for process in filter(_is_worker, with_descendants([self._keeper])):
            with suppress(psutil.Error):
                if process.environ().get("LOCAL_RANK", "0") == "0":
                    workers.append(process)
        return workers

    def stop(self) -> None:
        self._is_stopping = True
        self.note_descendants()
        self._keeper.stdin.close()
        with suppress(psutil.TimeoutExpired):
            self._keeper.wait(STOP_SECONDS)
        # There are none, unless the keeper itself was killed.
        signal_each(with_descendants([self._keeper, *self._descendants]), signal.SIGKILL)

    def _copy_log(self) -> None:
        for line in self._keeper.stdout:
            if self._is_stopping or line.startswith(_CHATTER):
                continue
            with self._log_lock:
                if self._held_log is None:
                    write_log(line)
                elif STARTUP_FAILURE in line:
                    header, _, reason = line.partition(STARTUP_FAILURE)  # the header ends in [NAME_VERSION]
                    culprit = header[header.find("[") :] if self._has_several_models else ""
                    self.startup_failure = f"{culprit}{reason}".strip()
                else:
                    self._held_log.append(line)


def write_log(text: str) -> None:
    with suppress(OSError):  # the log must be read even if nobody listens, or the JVM blocks
        sys.stderr.write(text)


def _is_worker(process: psutil.Process) -> bool:
    """torchrun names the worker's script too, but after its own."""
    with suppress(psutil.Error):
        script = next((word for word in process.cmdline()[1:] if not word.startswith("-")), "")
        return script.endswith("model_service_worker.py")
    return False


def _properties(port: int, java_flags: list[str]) -> str:
    lines = (PACKAGE_FILES / "config.properties").read_text().splitlines()
    properties = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    properties |= {
        "inference_address": f"http://{HOST}:{port}",
        "management_address": f"http://{HOST}:{port + 1}",
        "metrics_address": f"http://{HOST}:{port + 2}",
        "grpc_inference_port": str(port + 3),
        "grpc_management_port": str(port + 4),
        "vmargs": " ".join([properties["vmargs"], *java_flags]),
    }
    return "".join(f"{key}={value}\n" for key, value in properties.items())
