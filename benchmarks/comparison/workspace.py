"""The peers' environments and model files, each made when it is first needed."""

import json
import math
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download

from radixserve.handler.cli.bench.errors import BenchError

PEERS_FOLDER = Path(__file__).resolve().parents[1] / "peers"
_PEER_CACHE_TOKENS = 20_480  # room for every running request of any workload, with nothing shared
_PRINT_VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"


@dataclass
class Workspace:
    model: str
    peers_venv: Path
    transformers_venv: Path
    gguf_folder: Path
    log_folder: Path

    @cached_property
    def checkpoint(self) -> Path:
        """Every server loads this folder, so that none is timed on its calls to the hub."""
        if Path(self.model).is_dir():
            return Path(self.model).resolve()
        try:
            patterns = ["model*.safetensors", "*config.json", "*.index.json", "tokenizer.json", "*.jinja"]
            return Path(snapshot_download(self.model, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            raise BenchError(f"{self.model} is not a folder, and can't be downloaded: {error}") from None

    @cached_property
    def peers_python(self) -> Path:
        return _ensure_venv(self.peers_venv, ["llama-cpp-python", "openvino-genai", "gguf"], _install_peers)

    @cached_property
    def transformers_python(self) -> Path:
        return _ensure_venv(self.transformers_venv, ["uvicorn", "accelerate"], _install_transformers)

    def gguf(self, weight_format: str) -> Path:
        path = self.gguf_folder / f"{Path(self.model).name}-{weight_format}.gguf"
        if not path.exists():
            self.gguf_folder.mkdir(parents=True, exist_ok=True)
            _run(self.peers_python, PEERS_FOLDER / "to_gguf.py", self.checkpoint, weight_format, path)
        return path

    def peer_cache_gigabytes(self) -> int:
        """A KV cache so large that the peer never has to preempt."""
        config = json.loads((self.checkpoint / "config.json").read_bytes())
        head_size = config["hidden_size"] // config["num_attention_heads"]
        values_per_token: int = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size
        return math.ceil(2 * values_per_token * _PEER_CACHE_TOKENS / 2**30)


def find_versions(python: Path, packages: list[str]) -> dict[str, str]:
    """The packages' versions in another environment; empty if it lacks any of them."""
    if not python.exists():
        return {}
    found = subprocess.run([python, "-c", _PRINT_VERSIONS, *packages], capture_output=True, text=True)
    return {} if found.returncode else dict(zip(packages, found.stdout.split(), strict=True))


def _ensure_venv(folder: Path, packages: list[str], install: Callable[[Path], None]) -> Path:
    python = folder.absolute() / "bin" / "python"
    if not find_versions(python, packages):
        if not python.exists():
            _run(sys.executable, "-m", "venv", folder)
        install(python)
    return python


def _install_peers(python: Path) -> None:
    print("Installing the peers. llama.cpp is compiled for this CPU, which takes minutes.", file=sys.stderr)
    _run(python, "-m", "pip", "install", "--quiet", "--requirement", PEERS_FOLDER / "requirements.txt")


def _install_transformers(python: Path) -> None:
    """Borrow this environment's packages, so that both servers run on the same torch and transformers."""
    [site_packages] = python.parents[1].glob("lib/python*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    _run(python, "-m", "pip", "install", "--quiet", f"transformers[serving]=={version('transformers')}")


def _run(*command: str | Path) -> None:
    if status := subprocess.run(command).returncode:
        raise BenchError(f"{' '.join(map(str, command))} ended with status {status}")
