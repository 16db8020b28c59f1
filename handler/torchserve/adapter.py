"""The TorchServe handler: continuous batching's calls on one side, the REST service on the other."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

from radixserve.handler.api.core.transport import HttpRequest
from radixserve.handler.api.server.keys import read_keys
from radixserve.handler.torchserve import PATH_HEADER, fast_reader
from radixserve.handler.torchserve.metrics import Metrics
from radixserve.handler.torchserve.model_config import read_settings
from radixserve.handler.torchserve.startup import start_engine, starting

if TYPE_CHECKING:
    from radixserve.handler.api.server.service import Service

# TorchServe asks one such callable per request how its item ends.
_Criterion = Callable[[bytes], bool | None]

EXIT_DELAY_SECONDS = 1.0  # for the last replies and log lines to get through
# A step takes the GIL back many times, and each time waits this long for a thread that prepares a request.
_GIL_SWITCH_SECONDS = 0.0002

logger = logging.getLogger(__name__)


def _more_follows(_item: bytes) -> bool:
    return False


def _ends_stream(_item: bytes) -> bool:
    return True


def _whole_reply(_item: bytes) -> None:
    """Ending a stream on its first item would hang the client."""


class Handler:
    """Each call to `handle` carries every live request, and returns what each has to say by now."""

    _service: "Service"
    _is_draining = False
    _exit_timer: threading.Timer | None = None
    _describing_id: str | None = None  # the job of `GET /models/NAME?customized=true`, on the management port
    _last_answered: Set[str] = frozenset()

    def initialize(self, context: Any) -> None:
        signal.signal(signal.SIGUSR1, self._drain)  # first, and on every rank: by default it kills
        with starting():
            # Imported here because TorchServe reports an ImportError at load time as a missing handler.
            from radixserve.handler.api.server.service import Service

            properties = context.system_properties
            settings = read_settings(context.model_yaml_config, Path(properties["model_dir"]))
            keys = read_keys(settings.api_keys_file, os.environ)  # a bad file shows before minutes of loading
            engine = start_engine(settings, properties["gpu_id"])
            self._is_follower = engine is None
            if engine:
                batch_size = context.model_yaml_config["batchSize"]
                self._metrics = Metrics(context, engine)
                self._service = Service(engine, context.model_name, self._metrics.observe, keys, batch_size)
        fast_reader.install(self._is_outdated)
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        for log_handler in logging.getLogger().handlers:
            log_handler.addFilter(_is_worth_logging)

    def handle(self, batch: Sequence[Mapping[str, Any]], context: Any) -> list[bytes]:
        if self._is_follower:
            context.stopping_criteria = [_more_follows] * len(batch)
            return [b""] * len(batch)
        service = self._service
        service.is_draining = self._is_draining
        request_ids = list(context.request_ids.values())
        service.close_all_but(request_ids)  # a missing id is the only sign of a disconnect
        for index, request_id in enumerate(request_ids):
            if request_id not in service:
                if context.get_all_request_header(index).get("describe") == "True":
                    self._describing_id = request_id
                service.open(request_id, _http_request(batch[index], context, index))
        service.advance()
        answers = [self._answer(request_id, context, index) for index, request_id in enumerate(request_ids)]
        context.stopping_criteria = [criterion for _, criterion in answers]
        self._last_answered = set(context.request_ids.values())
        if service.has_failed:
            self._exit_soon()
        else:
            self._metrics.publish(context)
        return [item for item, _ in answers]

    def _answer(self, request_id: str, context: Any, index: int) -> tuple[bytes, _Criterion]:
        reply = self._service.reply(request_id)
        if reply is None:
            del context.request_ids[index]  # even an empty item would commit the status 200
            return b"", _more_follows
        is_first = not reply.has_started
        if is_first:
            context.set_response_status(reply.status, "", index)
            for name, value in reply.headers.items():
                context.set_response_header(index, name, value)
        piece = reply.take_piece()
        if not reply.is_delivered:
            return piece, _more_follows
        self._service.close(request_id)
        return piece, _whole_reply if is_first else _ends_stream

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


def _http_request(parameters: Mapping[str, Any], context: Any, index: int) -> HttpRequest:
    given = context.get_all_request_header(index)
    # The names of a form's fields are among them, with values that aren't strings.
    headers = {name.lower(): value for name, value in given.items() if isinstance(value, str)}
    body = parameters.get("body", parameters.get("data"))  # `curl -F data=@file` is a TorchServe custom
    path = str(given.get("url_path", ""))  # in TorchServe's spelling only: another would be the client's
    path = path or headers.get(PATH_HEADER, "")
    return HttpRequest(path, headers.get("content-type", ""), body, headers.get("authorization", ""))


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """TorchServe writes these two lines on every call, and each wakes a thread of its front end."""
    return not record.getMessage().startswith(("Backend received inference", "[METRICS]PredictionTime"))
