"""Checking the command's options, all before the first request is sent."""

import math
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from radixserve.handler.cli.bench.client import Server
from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.workloads import WORKLOADS, Vocabulary, Workload

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def parse_servers(
    targets: Sequence[str],
    models: Sequence[str],
    api_keys: Sequence[str],
    extra_bodies: Sequence[str],
    vocabulary: Vocabulary,
    timeout_seconds: float,
) -> list[Server]:
    # The environment's key belongs to one server, and the others must not see it.
    api_keys = api_keys or [os.environ.get("OPENAI_API_KEY", ""), *[""] * (len(targets) - 1)]
    if not all(key.isascii() and key.isprintable() for key in api_keys):
        raise BenchError("the API key has a character that a header can't carry, such as a line break")
    servers: list[Server] = []
    for target, model, api_key, extra_body in zip(
        targets,
        _one_each("--model", models, len(targets)),
        _one_each("--api-key", api_keys, len(targets)),
        _one_each("--extra-body", extra_bodies, len(targets)),
        strict=True,
    ):
        label, url = _parse_target(target)
        if any(server.label == label for server in servers):
            raise BenchError(f"two servers are labelled {label!r}: tell them apart with LABEL=URL")
        servers.append(
            Server(label, url, model, api_key, _parse_body(extra_body), vocabulary, timeout_seconds)
        )
    return servers


def find_workloads(names: Sequence[str], rate: float | None) -> list[Workload]:
    for name in names:
        if name not in WORKLOADS:
            raise BenchError(f"unknown workload {name!r}: choose from {', '.join(WORKLOADS)}")
    if rate is not None and "agent" in names:
        raise BenchError("--rate can't pace the agent workload, each of whose turns waits for the last")
    return [WORKLOADS[name] for name in dict.fromkeys(names)]


def check_timing(concurrency: int | None, rate: float | None, timeout_seconds: float) -> None:
    if concurrency is not None and rate is not None:
        raise BenchError("give --concurrency or --rate, not both")
    for option, value in ("--rate", rate), ("--timeout", timeout_seconds):
        if value is not None and not 0 < value < math.inf:
            raise BenchError(f"{option} must be a positive number, not {value:g}")


def check_outputs(json_path: Path | None, plot_path: Path | None, prompts_path: Path | None) -> None:
    for path in filter(None, (json_path, plot_path)):
        if not path.parent.is_dir():
            raise BenchError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BenchError(f"cannot write {path}: it is a folder, or read-only")
        if prompts_path and path.resolve() == prompts_path.resolve():
            raise BenchError(f"writing {path} would overwrite the prompts")
    if plot_path and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise BenchError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if plot_path and not find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: pip install matplotlib")


def _one_each(option: str, values: Sequence[str], count: int) -> list[str | None]:
    if len(values) not in (0, 1, count):
        raise BenchError(
            f"{option} is given {len(values)} times: give it once, or once for each URL ({count})"
        )
    given = [value or None for value in values] or [None]
    return given if len(given) == count else given * count


def _parse_target(target: str) -> tuple[str, str]:
    label, url = match.groups() if (match := re.fullmatch(r"([^=]+)=(\w+://.*)", target)) else ("", target)
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or re.search(r"[ ?#]", url):
        raise BenchError(f"{url!r} is not a base URL, such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc:
        raise BenchError("a URL can't hold a user name or password: use --api-key")
    return label or parts.netloc, re.sub(r"(/chat)?/completions$", "", url.rstrip("/"))


def _parse_body(text: str | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise BenchError(f"--extra-body must be a JSON object: {error}") from None
