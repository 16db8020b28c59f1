"""What a protocol gives the server for each of its paths, and what it is given for each request."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.types.tasks import Task as ModelTask
from radixserve.handler.api.core.collection import Collection
from radixserve.handler.api.core.conversation import ChatRenderer
from radixserve.handler.api.core.generation import Generation
from radixserve.handler.api.core.transport import ErrorWriter, HttpReply, HttpRequest

_TURN_SECONDS = 0.25


@dataclass(frozen=True)
class Task:
    """The next stage of a request. It is safe to run in another thread, and must be unless it `is_quick`."""

    run: Callable[[], "Outcome"]
    is_quick: bool
    stage: Literal["reading", "working"] = "working"
    num_choices: int = 1
    deadline_seconds: float | None = None


# Another stage, a whole answer, work for the engine, or the next parts of that work's reply.
Outcome = Task | HttpReply | Generation | Collection | list[bytes]


def in_turns(work: Iterator[Outcome | None]) -> Outcome:
    """Run `work` until it yields its outcome. If that takes long, the rest is another task.

    So other requests get the thread in between, and the work ends with its request.
    """
    turn_end = time.monotonic() + _TURN_SECONDS
    while (outcome := next(work)) is None:
        if time.monotonic() > turn_end:
            return Task(partial(in_turns, work), is_quick=False)
    return outcome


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
    needs: ModelTask | None = None
