import os
import signal
import sys

import pytest
from ts.context import Context, RequestProcessor

from radixserve.handler.torchserve import adapter
from radixserve.handler.torchserve.model_config import build_model_config


@pytest.fixture
def start(monkeypatch):
    """Starts a handler, and undoes what that does to the process."""
    previous, interval = signal.getsignal(signal.SIGUSR1), sys.getswitchinterval()
    installed = []
    monkeypatch.setattr(adapter.fast_reader, "install", installed.append)
    for name in ("check_front_end", "configure_logging"):
        monkeypatch.setattr(adapter, name, lambda *_: None)
    monkeypatch.setattr(adapter, "starting", pytest.MonkeyPatch.context)

    def start(engine):
        monkeypatch.setattr(adapter, "start_engine", lambda settings, gpu_id: engine)
        context = Context(
            "tiny", ".", {"model": {}}, 8, None, "0", model_yaml_config=build_model_config({"model": "tiny"})
        )
        handler = adapter.Handler()
        handler.initialize(context)
        (is_outdated,) = installed

        def call(request_id, headers, body=None):
            if is_outdated(request_id, body is not None):
                return None
            context.request_ids, context.request_processor = {0: request_id}, [RequestProcessor(headers)]
            return handler.handle([{"body": body}], context)[0]

        return call

    yield start
    signal.signal(signal.SIGUSR1, previous)
    sys.setswitchinterval(interval)


def test_the_drain_signal_is_harmless_on_a_follower(start):
    call = start(None)
    os.kill(os.getpid(), signal.SIGUSR1)
    assert call("a", {}) == b""


def test_a_job_that_torchserve_repeats_for_ever_is_reported_and_left_unanswered(start, engine, caplog):
    call = start(engine)
    assert b"running" in call("a client's", {"describe": "True", "url_path": "v1/stats"})
    assert b"error" in call("one without a path", {"describe": "True"})
    assert "customized=true" not in caplog.text
    call("the management port's", {"describe": "True"})
    assert call("the management port's", {}) is None  # the reader gives an id's headers once
    assert caplog.text.count("customized=true") == 1


def test_a_call_made_before_the_last_reply_was_read_is_left_unanswered(start, engine):
    call = start(engine)
    headers = {"url_path": "v1/completions", "Content-Type": "application/json"}
    body = b'{"prompt": "fox", "max_tokens": 900, "ignore_eos": true, "stream": true}'
    while not call("stream", headers, body):
        pass
    assert call("stream", {}, body) is None
    assert call("stream", {}).startswith(b"data: ")
    assert b"running" in call("whole", {"url_path": "v1/stats"})
    assert call("whole", {}) is None
