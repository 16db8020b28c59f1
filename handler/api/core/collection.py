"""Work whose reply needs the engine's results whole: vectors, or the windows of a recording."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from radixserve.engine.types.outputs import FinishReason, RequestStreamOutput, Usage
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.transport import HttpReply

if TYPE_CHECKING:
    from radixserve.engine.requests.request import Request


@dataclass(eq=False)
class Collection:
    """The service runs it as it does a `Generation`. `then` gives the reply's bytes, or the next stage."""

    reply_id: str
    reply: HttpReply
    then: Callable[["Collection"], Any]
    writes_quickly: bool = False  # whether `then` is quick, and gives bytes
    requests: dict[str, "Request"] = field(default_factory=dict)
    vectors: dict[str, Any] = field(default_factory=dict)  # by request, like the next
    token_ids: dict[str, list[int]] = field(default_factory=dict)
    usages: list[Usage] = field(default_factory=list)
    finish_reasons: set[FinishReason] = field(default_factory=lambda: {"stop"})
    first_output_time: float | None = None
    _is_taken: bool = False

    @property
    def is_finished(self) -> bool:
        return len(self.usages) == len(self.requests)

    @property
    def has_news(self) -> bool:
        return self.is_finished and not self._is_taken

    def receive(self, output: RequestStreamOutput) -> bool:
        if output.error is not None:
            raise ApiError(500, output.error)
        self.first_output_time = self.first_output_time or time.monotonic()
        for delta in output.choices:
            self.token_ids.setdefault(output.request_id, []).extend(delta.token_ids)
        if output.vector is not None:
            self.vectors[output.request_id] = output.vector
        if output.usage is not None:
            self.usages.append(output.usage)
        return self.is_finished

    def take_news(self) -> Callable[[], Any]:
        self._is_taken = True
        return lambda: self.then(self)

    def deliver(self, parts: list[bytes]) -> None:
        self.reply.write(parts, is_last=True)

    def token_counts(self) -> dict[str, int]:
        return {"prompt_tokens": sum(each.num_prompt_tokens for each in self.requests.values())}
