"""What the front door and a replica tell each other. Ray carries it."""

from dataclasses import dataclass
from typing import Any

from radixserve.engine.requests.request import Request
from radixserve.engine.types.outputs import RequestStreamOutput, Usage


@dataclass(frozen=True)
class Generate:
    request: Request
    payload: Any = None  # a reference to the KV of the prompt's start, in Ray's object store


@dataclass(frozen=True)
class QueryMissingBlocks:
    """Asks a decoding replica which blocks of a prompt it would have to be sent."""

    request: Request


@dataclass(frozen=True)
class Prefill:
    request: Request
    wanted: list[bytes]  # the hashes of the blocks to ship


@dataclass(frozen=True)
class Cancel:
    request_id: str


@dataclass(frozen=True)
class MissingBlocks:
    request_id: str
    hashes: list[bytes]


@dataclass(frozen=True)
class Prefilled:
    """Has neither a payload nor usage if the prefill failed."""

    request_id: str
    payload: Any = None
    usage: Usage | None = None


Order = Generate | QueryMissingBlocks | Prefill | Cancel
Answer = RequestStreamOutput | MissingBlocks | Prefilled


@dataclass(frozen=True)
class Report:
    answers: list[Answer]
    has_work: bool
    stats: dict[str, Any]
    cache_events: dict[str, Any]  # since the last report


@dataclass(frozen=True)
class ReplicaReady:
    """A replica's word that it has loaded."""

    node: str
    pid: int
    max_model_len: int
    report: Report
