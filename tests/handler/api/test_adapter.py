import os
import signal
import sys

import pytest
from ts.context import Context, RequestProcessor

from radixserve.handler.torchserve import adapter


@pytest.fixture
def start(monkeypatch):
    """Starts a handler, and undoes what that does to the process."""
    previous, interval = signal.getsignal(signal.SIGUSR1), sys.getswitchinterval()
    monkeypatch.setattr(adapter.fast_reader, "install", lambda: None)
    monkeypatch.setattr(adapter, "starting", pytest.MonkeyPatch.context)

    def start(engine):
        monkeypatch.setattr(adapter, "start_engine", lambda context: engine)
        context = Context("tiny", ".", {}, 8, None, "0", model_yaml_config={"batchSize": 8})
        handler = adapter.Handler()
        handler.initialize(context)

        def call(request_id, headers):
            context.request_ids, context.request_processor = {0: request_id}, [RequestProcessor(headers)]
            return handler.handle([{}], context)[0]

        return call

    yield start
    signal.signal(signal.SIGUSR1, previous)
    sys.setswitchinterval(interval)


def test_the_drain_signal_is_harmless_on_a_follower(start):
    call = start(None)
    os.kill(os.getpid(), signal.SIGUSR1)
    assert call("a", {}) == b""


def test_a_job_that_torchserve_repeats_for_ever_is_reported_once(start, engine, monkeypatch, caplog):
    rests = []
    monkeypatch.setattr(adapter.time, "sleep", rests.append)
    call = start(engine)
    assert b"running" in call("a client's", {"describe": "True", "url_path": "v1/stats"})
    assert b"error" in call("one without a path", {"describe": "True"})
    assert "customized=true" not in caplog.text
    for headers in ({"describe": "True"}, {}, {}):  # the reader gives an id's headers once
        call("the management port's", headers)
    assert caplog.text.count("customized=true") == 1
    assert len(rests) == 2
