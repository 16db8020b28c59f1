"""The TorchServe handler: continuous batching's calls on one side, the REST service on the other."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from radixserve.handler.api.body import HttpRequest
from radixserve.handler.torchserve import fast_reader
from radixserve.handler.torchserve.metrics import Metrics
from radixserve.handler.torchserve.startup import start_engine, starting

if TYPE_CHECKING:
    from radixserve.handler.api.service import Service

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
        with starting():
            # Imported here because TorchServe reports an ImportError at load time as a missing handler.
            from radixserve.handler.api.service import Service

            engine = start_engine(context)
            self._is_follower = engine is None
            if engine:
                self._metrics = Metrics(context, engine)
                self._service = Service(engine, context.model_name, self._metrics.observe)
        fast_reader.install()
        for log_handler in logging.getLogger().handlers:
            log_handler.addFilter(_is_worth_logging)

    def handle(self, batch: Sequence[Mapping[str, Any]], context: Any) -> list[bytes]:
        if self._is_follower:
            context.stopping_criteria = [_more_follows] * len(batch)
            return [b""] * len(batch)
        request_ids = list(context.request_ids.values())
        self._service.close_all_but(set(request_ids))  # a missing id is the only sign of a disconnect
        for index, request_id in enumerate(request_ids):
            if request_id not in self._service:
                self._service.open(request_id, _http_request(batch[index], context, index))
        self._service.advance()
        answers = [self._answer(request_id, context, index) for index, request_id in enumerate(request_ids)]
        context.stopping_criteria = [criterion for _, criterion in answers]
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
            context.set_response_content_type(index, reply.content_type)
        piece = reply.take_piece()
        if not reply.is_delivered:
            return piece, _more_follows
        return piece, _whole_reply if is_first else _ends_stream


def _http_request(parameters: Mapping[str, Any], context: Any, index: int) -> HttpRequest:
    headers = context.get_all_request_header(index)
    content_type = next((str(value) for name, value in headers.items() if name.lower() == "content-type"), "")
    body = parameters.get("body", parameters.get("data"))  # `curl -F data=@file` is a TorchServe custom
    return HttpRequest(str(headers.get("url_path", "")), content_type, body)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """TorchServe writes these two lines on every call, and each wakes a thread of its front end."""
    return not record.getMessage().startswith(("Backend received inference", "[METRICS]PredictionTime"))
