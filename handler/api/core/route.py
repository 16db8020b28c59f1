"""What a protocol gives the server for each of its paths, and what it is given for each request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from radixserve.engine.core.interface import AnyEngine
from radixserve.handler.api.core.conversation import ChatRenderer
from radixserve.handler.api.core.generation import Generation
from radixserve.handler.api.core.transport import ErrorWriter, HttpReply, HttpRequest


@dataclass(frozen=True)
class Task:
    """The next stage of a request. It is safe to run in another thread, and must be unless it `is_quick`."""

    run: Callable[[], "Outcome"]
    is_quick: bool
    stage: Literal["reading", "working"] = "working"
    num_choices: int = 1
    deadline_seconds: float | None = None


# Another stage, a whole answer, work for the engine, or the next parts of that work's reply.
Outcome = Task | HttpReply | Generation | list[bytes]


@dataclass(frozen=True)
class Call:
    """A request that has been let in, and the model that it is for."""

    request: HttpRequest
    tenant: str
    model_name: str
    engine: AnyEngine
    renderer: ChatRenderer


@dataclass(frozen=True)
class Route:
    """A query is answered at once. The others read a body, maybe in another thread, and so only translate."""

    kind: Literal["query", "action", "generation"]
    answer: Callable[[Call], Task | HttpReply]
    write_error: ErrorWriter
