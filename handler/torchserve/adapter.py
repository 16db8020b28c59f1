"""The TorchServe handler: continuous batching's calls on one side, the REST service on the other."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

from radixserve.handler.api.server.keys import read_keys
from radixserve.handler.torchserve import fast_reader
from radixserve.handler.torchserve.callers import NOTHING_YET, Piece
from radixserve.handler.torchserve.front_end_fixes import check_front_end, has_fixes
from radixserve.handler.torchserve.metrics import Metrics
from radixserve.handler.torchserve.model_config import read_settings
from radixserve.handler.torchserve.outbox import Outbox
from radixserve.handler.torchserve.startup import start_engine, starting
from radixserve.handler.torchserve.worker_log import configure_logging

if TYPE_CHECKING:
    from radixserve.handler.api.server.service import Service

# TorchServe asks one such callable per request whether its item ends a stream. None means a whole reply.
_CRITERIA: Mapping[str, Callable[[bytes], bool | None]] = {
    "more": lambda _: False,
    "last": lambda _: True,
    "whole": lambda _: None,
}

EXIT_DELAY_SECONDS = 1.0  # for the last replies and log lines to get through
# A step takes the GIL back many times, and each time waits this long for a thread that prepares a request.
GIL_SWITCH_SECONDS = 0.0002
_BLOCKED_PAUSE_SECONDS = 0.005  # or the calls would spin while only a slow client is left

logger = logging.getLogger(__name__)


class Handler:
    """Each call to `handle` carries every live request, and returns what each has to say by now."""

    _service: "Service"
    _is_draining = False
    _exit_timer: threading.Timer | None = None
    _describing_id: str | None = None  # the job of `GET /models/NAME?customized=true`, on the management port
    _last_answered: Set[str] = frozenset()

    def initialize(self, context: Any) -> None:
        signal.signal(signal.SIGUSR1, self._drain)  # first, and on every rank: by default it kills
        configure_logging()
        with starting():
            properties = context.system_properties
            check_front_end(Path(properties["model_dir"]))
            # Imported here because TorchServe reports an ImportError at load time as a missing handler.
            from radixserve.handler.api.server.service import Service

            settings = read_settings(context.model_yaml_config, Path(properties["model_dir"]))
            keys = read_keys(settings.api_keys_file, os.environ)  # a bad file shows before minutes of loading
            engine = start_engine(settings, properties["gpu_id"])
            self._is_follower = engine is None
            if engine:
                batch_size = context.model_yaml_config["batchSize"]
                self._engine = engine
                self._metrics = Metrics(context, engine)
                self._service = Service(
                    engine,
                    context.model_name,
                    self._metrics.observe,
                    keys,
                    batch_size,
                    holds_status=has_fixes(),
                )
                self._outbox = Outbox(self._service)
        fast_reader.install(self._is_outdated)
        sys.setswitchinterval(GIL_SWITCH_SECONDS)

    def handle(self, batch: Sequence[Mapping[str, Any]], context: Any) -> list[bytes]:
        if self._is_follower:
            context.stopping_criteria = [_CRITERIA["more"]] * len(batch)
            return [b""] * len(batch)
        service = self._service
        service.is_draining = self._is_draining
        request_ids = list(context.request_ids.values())
        self._outbox.keep_only(request_ids)
        for index, request_id in enumerate(request_ids):
            headers = context.get_all_request_header(index)
            if headers.get("describe") == "True" and not has_fixes():
                self._describing_id = request_id
            self._outbox.note(request_id, headers, batch[index])
        service.advance()
        pieces = self._outbox.take_pieces(request_ids)
        if not self._engine.has_work and not any(pieces) and self._outbox.has_blocked_caller:
            time.sleep(_BLOCKED_PAUSE_SECONDS)
        context.stopping_criteria = [_CRITERIA[(piece or NOTHING_YET).kind] for piece in pieces]
        items = [_answer(piece, context, index) for index, piece in enumerate(pieces)]
        self._last_answered = set(context.request_ids.values())
        if service.has_failed:
            self._exit_soon()
        else:
            self._metrics.publish(context)
        return items

    def _drain(self, *_signal: object) -> None:
        self._is_draining = True

    def _exit_soon(self) -> None:
        """TorchServe then starts another worker. An orderly exit could wait for ever on a stuck thread."""
        if self._exit_timer is None:
            self._exit_timer = threading.Timer(EXIT_DELAY_SECONDS, os._exit, [1])
            self._exit_timer.start()

    def _is_outdated(self, request_id: str, has_body: bool) -> bool:
        """Once TorchServe has read a reply, it drops the requests that ended and the others' bodies."""
        if request_id not in self._last_answered:
            return False
        if request_id in self._service:
            return has_body
        if request_id == self._describing_id:
            # It puts that job back at the head of its queue whatever we answer, even if the worker exits.
            logger.error(
                "A management request with customized=true has blocked the model: restart TorchServe"
            )
        return True


def _answer(piece: Piece | None, context: Any, index: int) -> bytes:
    if piece is None and not has_fixes():
        del context.request_ids[index]  # even an empty item would commit the status 200
        return b""
    piece = piece or NOTHING_YET
    context.set_response_status(piece.status, "", index)
    for name, value in piece.headers.items():
        context.set_response_header(index, name, value)
    return piece.body
