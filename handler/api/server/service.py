"""Takes each open request through its stages, and runs the engine a slice of time at each call."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from radixserve.engine.core.interface import STEP_SECONDS, AnyEngine
from radixserve.engine.types.errors import EngineFailure
from radixserve.engine.types.outputs import RequestStreamOutput
from radixserve.handler.api.core.collection import Collection
from radixserve.handler.api.core.errors import ApiError, to_api_error
from radixserve.handler.api.core.generation import Generation
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Outcome, Task
from radixserve.handler.api.core.transport import HttpReply, HttpRequest
from radixserve.handler.api.server.access import Access
from radixserve.handler.api.server.admission import Admission
from radixserve.handler.api.server.exchange import Exchange
from radixserve.handler.api.server.routes import Router
from radixserve.handler.api.server.tasks import Tasks

# A trip through the host costs one or two milliseconds, so quick steps share one. This is also the
# longest that a token waits to be sent, or a new request to be seen, beyond the work in progress.
SLICE_SECONDS = STEP_SECONDS
# The host keeps a body in memory until its reply ends, so a large one takes several places in the queue.
BODY_BYTES_PER_PLACE = 512 * 1024
# A missed deadline can be a 408 only if no status has gone yet. But until one goes, the host sends the body
# again at each call and reports no disconnect, so it is held back for no longer than this.
HOLD_STATUS_SECONDS = 30.0
MAX_HELD_STATUSES = 64

logger = logging.getLogger(__name__)


class Service:
    """Requests are known by the host's ids. No method raises: a failure goes into the replies it hits."""

    def __init__(
        self,
        engine: AnyEngine,
        model_name: str,
        observe: Callable[[list[RequestStreamOutput]], None],
        tenants_by_key: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        holds_status: bool = False,
    ) -> None:
        """With `holds_status`, the host shows the disconnect of a request that has had no status yet."""
        self.is_draining = False
        self.has_failed = False  # for good: the process should exit
        self._engine = engine
        self._holds_status = holds_status
        self._observe = observe
        self._access = Access(tenants_by_key or {})
        self._admission = Admission(engine.settings, self._access.num_tenants, batch_size)
        queries = {"stats": self._stats, "health": lambda: {"draining": self.is_draining}}
        self._router = Router(engine, model_name, queries, self._access.num_tenants)
        self._tasks = Tasks()
        self._open: dict[str, Exchange] = {}
        self._deadlines: dict[Exchange, float] = {}
        self._running: dict[str, tuple[Exchange, Generation | Collection]] = {}  # by engine request id
        self._has_quick_reply = False
        self._skipped_last_slice = False

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open

    def __getitem__(self, request_id: str) -> Exchange:
        return self._open[request_id]

    def open(self, request_id: str, request: HttpRequest) -> None:
        exchange = Exchange(request_id, *self._router.find(request.path), request.num_bytes, request.is_short)
        self._open[request_id] = exchange
        self._proceed(exchange, partial(self._let_in, exchange, request))

    def close(self, request_id: str) -> None:
        """Forget a request that was answered or abandoned, and stop working for it."""
        exchange = self._open.pop(request_id)
        self._stop(exchange)
        exchange.log()

    def close_all_but(self, live_ids: Iterable[str]) -> None:
        for request_id in self._open.keys() - live_ids:
            self.close(request_id)

    def reply(self, request_id: str) -> HttpReply | None:
        """None while the request's status isn't known."""
        exchange = self._open[request_id]
        if (
            self._holds_status
            and (reply := exchange.reply)
            and not (reply.is_event_stream or reply.is_complete)
        ):
            return None  # so that a late failure has a status of its own, which clients raise
        if exchange.holds_status_until and exchange.reply:
            if not exchange.reply.has_unsent and time.monotonic() < exchange.holds_status_until:
                return None
            exchange.holds_status_until = 0.0
        return exchange.reply

    def advance(self) -> None:
        """Work until a slice has passed, or until there is something that a client is waiting for."""
        slice_end = time.monotonic() + SLICE_SECONDS
        self._tasks.renew_budget()
        self._collect_tasks()
        self._expire()
        # A ready answer needn't wait for a long step. Never twice in a row, or polling would halt the engine.
        self._skipped_last_slice = self._has_quick_reply and not self._skipped_last_slice
        if not self._skipped_last_slice:
            if not self._running and not self._has_quick_reply:
                self._collect_tasks(wait_seconds=SLICE_SECONDS)
            while not self.has_failed and self._engine.has_work:
                if self._step(slice_end - time.monotonic()) or time.monotonic() >= slice_end:
                    break
                self._collect_tasks()
        self._has_quick_reply = False

    def _let_in(self, exchange: Exchange, request: HttpRequest) -> Outcome:
        if exchange.route_name != "health":
            exchange.tenant = self._access.identify(request.authorization)
        if self.has_failed:
            raise _restarting()
        if exchange.route.kind == "generation":
            if self.is_draining:
                raise ApiError(503, "the server is shutting down", code="draining")
            self._hold_places(exchange, num_choices=1)
        return self._router.start(exchange.route, request, exchange.tenant)

    def _hold_places(self, exchange: Exchange, num_choices: int) -> None:
        wanted = max(num_choices, math.ceil(exchange.body_bytes / BODY_BYTES_PER_PLACE))
        if not exchange.places or num_choices > exchange.places:
            self._release_places(exchange)
            exchange.places = self._admission.take(exchange.tenant, wanted)

    def _release_places(self, exchange: Exchange) -> None:
        self._admission.release(exchange.tenant, exchange.places)
        exchange.places = 0

    def _proceed(self, exchange: Exchange, work: Callable[[], Outcome]) -> None:
        try:
            outcome: Outcome | None = work()
            while isinstance(outcome, Task):
                outcome = self._start_task(exchange, outcome)
            if isinstance(outcome, Generation | Collection):
                self._submit(exchange, outcome)
            elif isinstance(outcome, HttpReply):
                exchange.reply, self._has_quick_reply = outcome, True
            elif outcome is not None and exchange.generation:
                exchange.generation.deliver(outcome)
                self._has_quick_reply |= exchange.generation.reply.is_complete
                self._write(exchange, exchange.generation)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._fail([exchange], error)

    def _start_task(self, exchange: Exchange, task: Task) -> Outcome | None:
        """Its result, unless it has gone to the background."""
        if task.deadline_seconds is not None:
            self._deadlines[exchange] = exchange.arrival_time + task.deadline_seconds
            num_held = sum(each.holds_status_until > 0 for each in self._deadlines)
            if exchange.has_short_body and num_held < MAX_HELD_STATUSES:
                exchange.holds_status_until = exchange.arrival_time + HOLD_STATUS_SECONDS
        runs_now = self._tasks.can_run_now(task)
        if exchange.places or not runs_now:
            self._hold_places(exchange, task.num_choices)
        if runs_now:
            return self._tasks.run_now(task)
        self._tasks.defer(exchange, task)
        return None

    def _collect_tasks(self, wait_seconds: float = 0) -> None:
        for exchange, future in self._tasks.take_finished(wait_seconds):
            self._proceed(exchange, future.result)

    def _expire(self) -> None:
        now = time.monotonic()
        if expired := [exchange for exchange, deadline in self._deadlines.items() if deadline <= now]:
            message = "deadline_seconds: the deadline passed before the reply was complete"
            self._fail(expired, ApiError(408, message, "deadline_seconds", "deadline_exceeded"))

    def _submit(self, exchange: Exchange, generation: Generation | Collection) -> None:
        exchange.generation, exchange.reply = generation, generation.reply
        for engine_id, request in generation.requests.items():
            self._engine.add(request)
            self._running[engine_id] = exchange, generation

    def _step(self, seconds: float) -> bool:
        """Run one engine step. True if it produced something that should be sent at once."""
        try:
            outputs = self._engine.step(seconds)
            self._observe(outputs)
        except Exception as error:
            self._fail({exchange for exchange, _ in self._running.values()}, error)
            return True
        is_urgent = False
        for output in outputs:
            if output.request_id not in self._running:
                continue  # a sibling prompt has failed
            exchange, generation = self._running[output.request_id]
            if output.usage is not None:
                del self._running[output.request_id]
            try:
                is_urgent |= generation.receive(output)
                self._write(exchange, generation)
            except Exception as error:
                self._fail([exchange], error)
                is_urgent = True
            if generation.is_finished and (
                isinstance(generation, Generation) or generation.reply.is_complete
            ):
                self._deadlines.pop(exchange, None)
        return is_urgent

    def _write(self, exchange: Exchange, generation: Generation | Collection) -> None:
        """Much to write goes to the background, and what comes meanwhile waits for it."""
        if not generation.has_news or exchange in self._tasks:
            return
        if generation.writes_quickly:
            generation.deliver(generation.take_news()())
        else:
            self._tasks.defer(exchange, Task(generation.take_news(), is_quick=False))

    def _fail(self, exchanges: Iterable[Exchange], error: BaseException) -> None:
        if isinstance(error, EngineFailure):
            logger.error("The engine can't go on, so the worker will restart: %s", error)
            self.has_failed = True
            exchanges, error = list(self._open.values()), _restarting()
        failure = to_api_error(error)
        for exchange in exchanges:
            exchange.fail(failure)
            self._stop(exchange)
        self._has_quick_reply = True

    def _stop(self, exchange: Exchange) -> None:
        self._release_places(exchange)
        self._deadlines.pop(exchange, None)
        self._tasks.cancel(exchange)
        for engine_id in exchange.generation.requests if exchange.generation else ():
            if self._running.pop(engine_id, None) and not self.has_failed:
                try:
                    self._engine.cancel(engine_id)
                except Exception as error:
                    self._fail([], error)

    def _stats(self) -> JsonObject:
        return {
            **self._access.visible_stats(self._engine.stats()),
            "open_requests": sum(each.places > 0 for each in self._open.values()),
            "refused_requests": self._admission.num_refused,
            "draining": self.is_draining,
        }


def _restarting() -> ApiError:
    return ApiError(503, "the engine has failed, and is being restarted", code="engine_failure")
