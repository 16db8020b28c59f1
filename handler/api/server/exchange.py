"""One HTTP request, from its arrival to its line in the log."""

import logging
import time
from dataclasses import dataclass, field

from radixserve.handler.api.blocks.writer import BlockWriter
from radixserve.handler.api.core.collection import Collection
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.generation import Generation
from radixserve.handler.api.core.route import Route
from radixserve.handler.api.core.transport import HttpReply

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Exchange:
    request_id: str  # the host's
    route_name: str | None  # None for a path that isn't ours
    route: Route
    body_bytes: int
    has_short_body: bool
    arrival_time: float = field(default_factory=time.monotonic)
    tenant: str = ""
    places: int = 0  # in the queue
    generation: Generation | Collection | None = None
    reply: HttpReply | None = None
    holds_status_until: float = 0.0
    error: ApiError | None = None

    def fail(self, error: ApiError) -> None:
        self.reply = self.reply or HttpReply()
        if not self.reply.is_complete:
            self.error = error
            self.reply.fail(error, self.write_error)

    def write_error(self, error: ApiError, reply: HttpReply) -> bytes:
        """A stream of blocks numbers its events and names its reply, so only its writer can end it."""
        writer = self.generation.writer if isinstance(self.generation, Generation) else None
        if reply.is_event_stream and isinstance(writer, BlockWriter):
            return writer.fail(error)
        return self.route.write_error(error, reply)

    def log(self) -> None:
        """Nothing in the line is the client's text: not its path, and not an error's message."""
        reply, generation = self.reply, self.generation
        if self.route_name in ("stats", "health") and not self.error:
            return
        fields: dict[str, object] = {
            "status": reply.status if reply and reply.has_started else "-",
            "route": "unknown" if self.route_name is None else f"/{self.route_name}",
            "tenant": self.tenant or "-",
            "id": self.request_id,
        }
        if generation:
            fields["reply_id"] = generation.reply_id
            fields |= generation.token_counts()
            if generation.usages:
                fields["queue_ms"] = round(1000 * max(usage.queue_seconds for usage in generation.usages))
            if generation.first_output_time:
                fields["first_token_ms"] = round(1000 * (generation.first_output_time - self.arrival_time))
        fields["total_ms"] = round(1000 * (time.monotonic() - self.arrival_time))
        fields["end"] = self._ending()
        logger.info("request %s", " ".join(f"{name}={value}" for name, value in fields.items()))

    def _ending(self) -> str:
        if self.error:
            return self.error.code or self.error.kind
        if not (self.reply and self.reply.is_delivered):
            return "disconnect"
        return ",".join(sorted(self.generation.finish_reasons)) if self.generation else "done"
