"""The engine's figures, on TorchServe's Prometheus endpoint.

TorchServe takes each update as a line of the worker's output, so a timer sends what has changed every few
seconds. Its histograms have fixed buckets and need a line per observation, so ours are made of counters.
"""

import logging
import math
import re
import socket
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.types.outputs import RequestStreamOutput, Usage
from radixserve.handler.torchserve.front_end_fixes import has_fixes

logger = logging.getLogger(__name__)

SEND_SECONDS = 2.0
_STATS_SECONDS = 0.5
# A cancelled request gives no last output, so one that has been silent for this long is forgotten.
_SILENCE_SECONDS = 600

_WAIT_BOUNDS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2, 3.5, 5, 10, 20, 60, 180)
_TOKEN_BOUNDS = (0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5, 10)
_USAGE_COUNTS = ("prompt_tokens", "cached_tokens", "accepted_draft_tokens", "rejected_draft_tokens")
# TorchServe's line has no place for a HELP text, so it goes as the unit: letters, digits and spaces only.
_COUNTS = {
    "finished_requests": "Requests that the engine has finished",
    "failed_requests": "Requests that failed in the engine or were cut by the end of their worker",
    "generated_tokens": "Tokens generated",
    "preemptions": "Times that a request gave up its KV pages",
    "prompt_tokens": "Prompt tokens of finished requests",
    "cached_tokens": "Prompt tokens of finished requests that came from the prefix cache",
    "accepted_draft_tokens": "Draft tokens of finished requests that were accepted",
    "rejected_draft_tokens": "Draft tokens of finished requests that were rejected",
}
# The worker only makes these. The front end, which outlives it, adds to them and to failed_requests.
_FRONT_END_COUNTS = {
    "worker_restarts": "Times that a worker died and another was started",
    "cut_requests": "Requests that were open when their worker died or was removed",
}
_GAUGES = {
    "running_requests": "Sequences that hold a slot in the engine",
    "waiting_requests": "Sequences that wait for a slot or for KV pages",
    "kv_used_pages": "KV pages that cannot be evicted",
    "kv_cached_pages": "KV pages that only the prefix cache holds",
    "kv_total_pages": "KV pages in all",
}


class _Series(NamedTuple):
    name: str
    help: str
    kind: str = "COUNTER"
    label: str = ""


class _Load(NamedTuple):
    running_requests: int = 0
    waiting_requests: int = 0
    kv_used_pages: int = 0
    kv_cached_pages: int = 0
    kv_total_pages: int = 0

    def abandoned(self) -> "_Load":
        """As it will be when the next call has cancelled the requests."""
        return _Load(0, 0, 0, self.kv_cached_pages + self.kv_used_pages, self.kv_total_pages)


class _Histogram:
    def __init__(self, name: str, help_text: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._help = help_text
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += count
        self._sum += max(seconds, 0) * count

    def values(self) -> Iterator[tuple[_Series, float]]:
        totals = list(accumulate(self._counts))
        yield _Series(f"{self._name}_count", self._help), totals[-1]
        yield _Series(f"{self._name}_sum", self._help), self._sum
        # The widest first, so that a scrape between two lines still sees them in order.
        for bound, total in reversed(list(zip((*self._bounds, "+Inf"), totals, strict=True))):
            yield _Series(f"{self._name}_bucket", self._help, label=f",le:{bound}"), total


class Metrics:
    def __init__(self, context: Any, engine: AnyEngine) -> None:
        self._context = context
        self._engine = engine
        # TorchServe splits the labels at these characters.
        version = re.sub(r"[,:|\s]", "_", context.manifest["model"].get("modelVersion") or "1.0")
        self._labels = f"ModelName:{context.model_name},ModelVersion:{version}"
        self._hostname = socket.gethostname()
        self._first_token = _Histogram(
            "time_to_first_token_seconds",
            "Seconds from arrival in the engine to the first token",
            _WAIT_BOUNDS,
        )
        self._queue = _Histogram(
            "queue_seconds", "Seconds from arrival in the engine to the first step", _WAIT_BOUNDS
        )
        self._inter_token = _Histogram(
            "inter_token_seconds", "Seconds between two tokens of a reply", _TOKEN_BOUNDS
        )
        self._help = _COUNTS | (_FRONT_END_COUNTS if has_fixes() else {})
        self._counts = dict.fromkeys(self._help, 0)
        self._last_token_times: dict[str, float] = {}
        self._load = _Load()
        self._stats_time = -math.inf
        self._is_settled = True  # the engine was idle when its stats were read, and has been since
        self._last_call: object = None
        self._call_at_last_send: object = None
        self._sent: dict[_Series, float] = {}
        self._timer_lock = threading.Lock()
        self._has_timer = False
        self._read_stats()
        self._send(self._load)  # a series must exist before it can rise, and a dead worker's gauges must go

    def observe(self, outputs: Sequence[RequestStreamOutput]) -> None:
        """Take in the outputs of one step."""
        self._is_settled = False
        now, last_times = time.monotonic(), self._last_token_times
        tokens: dict[str, tuple[int, int]] = {}  # a replica may send a request several outputs at once
        ended = []
        for output in outputs:
            if not output.choices:
                ended += [output] if output.usage or output.error else []
                continue
            count, num_choices = tokens.get(output.request_id, (0, 0))
            for choice in output.choices:
                count += len(choice.token_ids) - choice.num_replaced_tokens
            tokens[output.request_id] = count, max(num_choices, len(output.choices))
        for request_id, (count, num_choices) in tokens.items():
            if count > 0:
                self._counts["generated_tokens"] += count
                if (last_time := last_times.get(request_id)) is not None:
                    self._inter_token.add((now - last_time) * num_choices / count, count)
                last_times[request_id] = now
        for output in ended:
            last_times.pop(output.request_id, None)
            self._end(output.usage)

    def publish(self, context: Any) -> None:
        """Call it at the end of each call to the handler."""
        if self._is_settled and not self._engine.has_work:
            return
        if not self._engine.has_work or time.monotonic() - self._stats_time > _STATS_SECONDS:
            self._read_stats()
        self._last_call = context.request_ids
        self._start_timer()

    def _end(self, usage: Usage | None) -> None:
        self._counts["finished_requests" if usage else "failed_requests"] += 1
        if usage:
            self._queue.add(usage.queue_seconds)
            self._first_token.add(usage.queue_seconds + usage.prefill_seconds)
            for name in _USAGE_COUNTS:
                self._counts[name] += getattr(usage, name)

    def _read_stats(self) -> None:
        self._stats_time = time.monotonic()
        self._is_settled = not self._engine.has_work
        oldest = math.inf if self._is_settled else self._stats_time - _SILENCE_SECONDS
        self._last_token_times = {key: last for key, last in self._last_token_times.items() if last > oldest}
        try:
            stats = self._engine.stats()
        except Exception:  # raising would fail every request in flight
            logger.exception("The engine's stats can't be read")
            return
        self._load = _load_of(stats)
        self._counts["preemptions"] = stats["preemptions"]

    def _start_timer(self) -> None:
        with self._timer_lock:
            if not self._has_timer:
                self._has_timer = True
                timer = threading.Timer(SEND_SECONDS, self._on_timer)
                timer.daemon = True
                timer.start()

    def _on_timer(self) -> None:
        with self._timer_lock:
            self._has_timer = False
            # TorchServe makes a new `request_ids` for each call, and calls without pause while a client
            # waits. Without our fixes, it tells nobody when the last one hangs up.
            is_abandoned = self._context.request_ids is self._call_at_last_send
            self._call_at_last_send = self._last_call
        self._send(self._load.abandoned() if is_abandoned else self._load)
        if not (is_abandoned or self._is_settled):
            self._start_timer()

    def _send(self, load: _Load) -> None:
        values: dict[_Series, float] = {
            _Series(name, _GAUGES[name], "GAUGE"): n for name, n in load._asdict().items()
        }
        values |= {_Series(f"{name}_total", self._help[name]): count for name, count in self._counts.items()}
        for histogram in (self._first_token, self._queue, self._inter_token):
            values.update(histogram.values())
        sent, self._sent = self._sent, values
        lines = [
            self._line(series, value if series.kind == "GAUGE" else value - sent.get(series, 0))
            for series, value in values.items()
            if value != sent.get(series)
        ]
        if lines:
            logger.info("\n".join(lines))

    def _line(self, series: _Series, amount: float) -> str:
        return (
            f"[METRICS]radixserve_{series.name}.{series.help}:{amount:.6f}"
            f"|#{self._labels}{series.label}|#type:{series.kind}"
            f"|#hostname:{self._hostname},{int(time.time())}"
        )


def _load_of(stats: Mapping[str, Any]) -> _Load:
    total, free, cached = (stats["kv"][f"{state}_pages"] for state in ("total", "free", "cached"))
    return _Load(stats["running"], stats["waiting"], total - free - cached, cached, total)
