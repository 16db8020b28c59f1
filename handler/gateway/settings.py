"""Where a gateway finds TorchServe, and how much it holds. This module needs no aiohttp."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

MIB = 2**20


@dataclass(frozen=True)
class GatewaySettings:
    inference_url: str = "http://127.0.0.1:8080"
    management_url: str = "http://127.0.0.1:8081"
    key_file: Path = Path("key_file.json")  # TorchServe writes none if its token auth is off
    # By name. A model is listed under its hub id, since benchmark tools load the tokenizer of that name.
    hub_ids: Mapping[str, str] = field(default_factory=dict)
    max_requests: int = 4096
    max_body_bytes: int = 32 * MIB  # as max_request_size in config.properties
    max_total_body_bytes: int = 128 * MIB
    max_backlog_bytes: int = 256 * MIB
    upload_seconds: float = 120.0
    stall_seconds: float = 30.0  # the longest that a client may read nothing, or an engine answer nothing
