"""Runs the engine for the open requests, a slice of time at each call from the host."""

import time
from collections.abc import Callable, Container
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from radixserve.engine.interface import AnyEngine
from radixserve.engine.outputs import RequestStreamOutput
from radixserve.handler.api.body import HttpRequest
from radixserve.handler.api.errors import ApiError, to_api_error
from radixserve.handler.api.generation import Generation
from radixserve.handler.api.reply import Reply
from radixserve.handler.api.routes import Deferred, Routed, Router

# A trip through the host costs one or two milliseconds, so quick steps share one. This is also the
# longest that a token waits to be sent, or a new request to be seen, beyond the step in progress.
SLICE_SECONDS = 0.04
BACKGROUND_THREADS = 4


class Service:
    """Requests are known by the host's ids. No method raises: a failure goes into the replies it hits."""

    def __init__(
        self, engine: AnyEngine, model_name: str, observe: Callable[[list[RequestStreamOutput]], None]
    ) -> None:
        self._engine = engine
        self._observe = observe
        self._router = Router(engine, model_name)
        self._background = ThreadPoolExecutor(BACKGROUND_THREADS, thread_name_prefix="prepare")
        self._open: dict[str, Future[Routed] | Generation | Reply] = {}
        self._preparing: dict[Future[Routed], str] = {}
        self._generations: dict[str, Generation] = {}  # by engine request id
        self._has_quick_reply = False
        self._skipped_last_slice = False

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open

    def open(self, request_id: str, request: HttpRequest) -> None:
        self._proceed(request_id, lambda: self._router.route(request))

    def close_all_but(self, live_ids: Container[str]) -> None:
        """Forget requests that were answered or abandoned, and stop generating for them."""
        for request_id in [known for known in self._open if known not in live_ids]:
            state = self._open.pop(request_id)
            if isinstance(state, Future):
                state.cancel()
                del self._preparing[state]
            elif isinstance(state, Generation):
                self._cancel(state)

    def reply(self, request_id: str) -> Reply | None:
        """None while the request is being checked, and its status isn't known."""
        state = self._open[request_id]
        if isinstance(state, Future):
            return None
        return state.reply if isinstance(state, Generation) else state

    def advance(self) -> None:
        """Work until a slice has passed, or until there is something that a client is waiting for."""
        deadline = time.perf_counter() + SLICE_SECONDS
        self._collect_prepared()
        # A ready answer needn't wait for a long step. Never twice in a row, or polling would halt the engine.
        self._skipped_last_slice = self._has_quick_reply and not self._skipped_last_slice
        self._has_quick_reply = False
        if self._skipped_last_slice:
            return
        if self._preparing and not self._engine.has_work:
            wait(self._preparing, SLICE_SECONDS, FIRST_COMPLETED)
            self._collect_prepared()
        while self._engine.has_work:
            if self._step() or time.perf_counter() >= deadline:
                break

    def _collect_prepared(self) -> None:
        for future in [future for future in self._preparing if future.done()]:
            self._proceed(self._preparing.pop(future), future.result)

    def _proceed(self, request_id: str, work: Deferred) -> None:
        try:
            routed = work()
        except Exception as error:
            routed = Reply.refusal(to_api_error(error))
        if isinstance(routed, Reply):
            self._open[request_id] = routed
            self._has_quick_reply = True
        elif isinstance(routed, Generation):
            self._open[request_id] = routed
            self._submit(routed)
        else:
            self._open[request_id] = future = self._background.submit(routed)
            self._preparing[future] = request_id

    def _submit(self, generation: Generation) -> None:
        try:
            for engine_id, request in generation.requests.items():
                self._engine.add(request)
                self._generations[engine_id] = generation
        except Exception as error:
            self._fail(generation, to_api_error(error))

    def _step(self) -> bool:
        """Run one engine step. True if it produced something that should be sent at once."""
        try:
            outputs = self._engine.step()
        except Exception as error:
            failure = to_api_error(error)
            for broken in set(self._generations.values()):
                self._fail(broken, failure)
            return True
        self._observe(outputs)
        is_urgent = False
        for output in outputs:
            if (generation := self._generations.get(output.request_id)) is None:
                continue  # a sibling prompt has failed
            if output.usage is not None:
                del self._generations[output.request_id]
            try:
                is_urgent |= generation.receive(output)
            except Exception as error:
                self._fail(generation, to_api_error(error))
                is_urgent = True
        return is_urgent

    def _fail(self, generation: Generation, error: ApiError) -> None:
        generation.reply.fail(error)
        self._cancel(generation)

    def _cancel(self, generation: Generation) -> None:
        for engine_id in generation.requests:
            if self._generations.pop(engine_id, None):
                self._engine.cancel(engine_id)
