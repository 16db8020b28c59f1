"""What a protocol gives the server for each of its paths, and what it is given for each request."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.types.tasks import Task as ModelTask
from radixserve.handler.api.core.collection import Collection
from radixserve.handler.api.core.conversation import ChatRenderer
from radixserve.handler.api.core.errors import ApiError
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
    adapter: str | None = None

    def for_model(self, name: str) -> "Call":
        """As a body's `model` asks: for the adapter of that name, or else for the model that is served."""
        if name in self.engine.abilities.adapters:
            return replace(self, model_name=name, adapter=name)
        last_part = name.rpartition("/")[2]  # of a hub id, which may have a version or a GGUF type after it
        spellings = last_part.partition(":")[0], last_part.replace(":", "-")
        if self.engine.settings.lora.strict and name and self.model_name not in spellings:
            message = f"model: {name!r:.100} is neither this model nor one of its adapters: see /v1/models"
            raise ApiError(404, message, "model", "model_not_found")
        return self

    @property
    def is_quick(self) -> bool:
        """Whether its body is short, and any adapter that it needs has been read before."""
        adapters = self.engine.abilities.adapters
        name = self.adapter or adapters.default
        return self.request.is_short and (name is None or adapters.is_read(name))


@dataclass(frozen=True)
class Route:
    """A query is answered at once. The others read a body, maybe in another thread, and so only translate."""

    kind: Literal["query", "action", "generation"]
    answer: Callable[[Call], Task | HttpReply]
    write_error: ErrorWriter
    needs: ModelTask | None = None
