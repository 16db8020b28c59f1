"""The TorchServe handler: continuous batching's calls on one side, the REST service on the other."""

import dataclasses
import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from radixserve.engine.errors import StartupError
from radixserve.engine.settings import Settings
from radixserve.handler.api.body import HttpRequest
from radixserve.handler.torchserve import fast_reader
from radixserve.handler.torchserve.model_config import STARTUP_FAILURE, read_settings

if TYPE_CHECKING:
    from radixserve.handler.api.service import Service

logger = logging.getLogger(__name__)

# TorchServe asks one such callable per request how its item ends.
_Criterion = Callable[[bytes], bool | None]


def _more_follows(_item: bytes) -> bool:
    return False


def _ends_stream(_item: bytes) -> bool:
    return True


def _whole_reply(_item: bytes) -> None:
    """Ending a stream on its first item would hang the client."""


class Handler:
    """Each call to `handle` carries every live request, and returns what each has to say by now."""

    _service: "Service"

    def initialize(self, context: Any) -> None:
        try:
            with _long_lived_objects():
                self._service = _start_service(context)
        except StartupError as error:
            logger.error("%s%s", STARTUP_FAILURE, " ".join(str(error).splitlines()))
            time.sleep(1)  # TorchServe stops reading a worker's log as soon as the worker has gone
            raise SystemExit(1) from None  # a traceback would bury the message
        fast_reader.install()
        for log_handler in logging.getLogger().handlers:
            log_handler.addFilter(_is_worth_logging)

    def handle(self, batch: Sequence[Mapping[str, Any]], context: Any) -> list[bytes]:
        request_ids = list(context.request_ids.values())
        self._service.close_all_but(set(request_ids))  # a missing id is the only sign of a disconnect
        for index, request_id in enumerate(request_ids):
            if request_id not in self._service:
                self._service.open(request_id, _http_request(batch[index], context, index))
        self._service.advance()
        answers = [self._answer(request_id, context, index) for index, request_id in enumerate(request_ids)]
        context.stopping_criteria = [criterion for _, criterion in answers]
        return [item for item, _ in answers]

    def _answer(self, request_id: str, context: Any, index: int) -> tuple[bytes, _Criterion]:
        reply = self._service.reply(request_id)
        if reply is None:
            del context.request_ids[index]  # even an empty item would commit the status 200
            return b"", _more_follows
        is_first = not reply.has_started
        if is_first:
            context.set_response_status(reply.status, "", index)
            context.set_response_content_type(index, reply.content_type)
        piece = reply.take_piece()
        if not reply.is_delivered:
            return piece, _more_follows
        return piece, _whole_reply if is_first else _ends_stream


def _start_service(context: Any) -> "Service":
    # Imported here because TorchServe reports an ImportError at load time as a missing handler.
    from radixserve.engine.engine import Engine
    from radixserve.handler.api.service import Service

    settings = read_settings(context.model_yaml_config, Path(context.system_properties["model_dir"]))
    engine = Engine(_on_assigned_gpu(settings, context.system_properties["gpu_id"]))
    return Service(engine, context.model_name)


@contextmanager
def _long_lived_objects() -> Iterator[None]:
    """Keep the collector from walking the libraries: it would slow the start, and later stall streams."""
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def _http_request(parameters: Mapping[str, Any], context: Any, index: int) -> HttpRequest:
    headers = context.get_all_request_header(index)
    content_type = next((str(value) for name, value in headers.items() if name.lower() == "content-type"), "")
    body = parameters.get("body", parameters.get("data"))  # `curl -F data=@file` is a TorchServe custom
    return HttpRequest(str(headers.get("url_path", "")), content_type, body)


def _on_assigned_gpu(settings: Settings, gpu_id: int | None) -> Settings:
    import torch

    if gpu_id is not None and settings.device in ("auto", "cuda") and torch.cuda.is_available():
        return dataclasses.replace(settings, device=f"cuda:{gpu_id}")
    return settings


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """TorchServe writes these two lines on every call, and each wakes a thread of its front end."""
    return not record.getMessage().startswith(("Backend received inference", "[METRICS]PredictionTime"))
