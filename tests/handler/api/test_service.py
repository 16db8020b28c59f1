import threading

import pytest

from radixserve.handler.api import service
from radixserve.handler.api.reply import MAX_PIECE_BYTES, Reply

DETAIL = "a private detail"
LONG = {"prompt": "a", "max_tokens": 1500, "ignore_eos": True, "stream": True}


def steps(engine):
    return engine.stats()["totals"]["steps"]


def break_down(*_arguments):
    raise RuntimeError(DETAIL)


def test_a_first_token_goes_at_once_and_later_steps_share_a_call(host, engine, monkeypatch):
    monkeypatch.setattr(service, "SLICE_SECONDS", 1000)
    reply = host.service.reply(host.open("v1/completions", {**LONG, "max_tokens": 9}))
    host.service.advance()
    assert reply.take_piece().count(b"data: {") == 1
    host.service.advance()
    assert reply.take_piece().count(b"data: {") == 8
    assert reply.is_delivered


def test_polling_cannot_halt_generation(host, engine, monkeypatch):
    monkeypatch.setattr(service, "SLICE_SECONDS", 0)
    host.open("v1/completions", LONG)
    before = steps(engine)
    for _ in range(10):
        host.open("v1/stats", b"")
        host.service.advance()
    assert steps(engine) - before == 5


def test_an_abandoned_request_stops_every_prompt_and_choice(host, engine):
    host.open("v1/completions", {**LONG, "prompt": ["a", "b"], "n": 3})
    host.service.advance()
    assert engine.has_work
    host.service.close_all_but(())
    kv = engine.stats()["kv"]
    assert not engine.has_work
    assert kv["free_pages"] + kv["cached_pages"] == kv["total_pages"]


def test_a_slow_check_commits_no_status_and_stalls_nobody(host, engine, monkeypatch):
    release = threading.Event()
    prepare = engine.prepare

    def slow_prepare(request_id, prompt, params, *rest):
        if params.grammar:
            assert release.wait(60)
        return prepare(request_id, prompt, params, *rest)

    monkeypatch.setattr(engine, "prepare", slow_prepare)
    slow = host.open("v1/completions", {"prompt": "a", "guided_regex": "("})
    assert (
        host.post("completions", prompt="a", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    )
    assert host.service.reply(slow) is None
    release.set()
    assert host.read(slow)[0] == 400


@pytest.mark.parametrize("broken", ["step", "launch"])
def test_a_failed_step_reaches_each_client_in_the_only_way_left(host, engine, monkeypatch, broken):
    started = host.open("v1/completions", LONG)
    host.service.advance()
    host.service.reply(started).take_piece()
    fresh = host.open("v1/completions", LONG)
    with monkeypatch.context() as patch:
        patch.setattr(engine if broken == "step" else engine.runner, broken, break_down)
        status, events = host.read(started)
        assert (status, events[-1]["error"]["type"]) == (200, "server_error")
        status, reply = host.read(fresh)
        assert (status, reply["error"]["type"]) == (500, "server_error")
    assert not engine.has_work
    assert host.post("completions", prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_fault_of_ours_is_logged_and_not_shown(host, engine, monkeypatch, caplog):
    monkeypatch.setattr(engine, "prepare", break_down)
    status, reply = host.call("v1/completions", LONG)
    assert status == 500
    assert "RuntimeError" in caplog.text
    assert "in break_down" in caplog.text
    assert DETAIL not in caplog.text + str(reply)


def test_a_large_reply_leaves_in_pieces():
    reply = Reply.whole("x" * MAX_PIECE_BYTES)
    assert (len(reply.take_piece()), reply.is_delivered) == (MAX_PIECE_BYTES, False)
    assert (reply.take_piece(), reply.is_delivered) == (b'x"\n', True)
