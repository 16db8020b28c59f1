import threading
from types import SimpleNamespace

import pytest

from radixserve.engine.sampling.matcher import Matcher
from radixserve.engine.types.errors import EngineFailure
from radixserve.engine.types.settings import QueueSettings
from radixserve.handler.api.core import route
from radixserve.handler.api.core.transport import MAX_PIECE_BYTES, HttpReply
from radixserve.handler.api.server import service, tasks
from tests.handler.api.host import Host
from tests.handler.api.keyed_server import KEYS, TENANTS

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


def test_a_step_gets_only_what_is_left_of_the_slice(host, engine, monkeypatch):
    host.open("v1/completions", LONG)
    host.service.advance()
    granted, step = [], engine.step
    monkeypatch.setattr(engine, "step", lambda seconds: granted.append(seconds) or step())
    monkeypatch.setattr(service, "time", SimpleNamespace(monotonic=lambda: 15 * len(granted)))
    monkeypatch.setattr(service, "SLICE_SECONDS", 40)
    host.service.advance()
    assert granted == [40, 25, 10]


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


@pytest.fixture
def release(engine, monkeypatch):
    """Until it is set, a regular expression takes for ever to prepare."""
    release = threading.Event()
    prepare = engine.prepare

    def slow_prepare(request_id, prompt, params, *rest):
        if params.grammar and params.grammar.kind == "regex":
            assert release.wait(60)
        return prepare(request_id, prompt, params, *rest)

    monkeypatch.setattr(engine, "prepare", slow_prepare)
    yield release
    release.set()


def test_a_slow_check_commits_no_status_and_stalls_nobody(host, release):
    slow = host.open("v1/completions", {"prompt": "a", "guided_regex": "("})
    assert (
        host.post("completions", prompt="a", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    )
    assert host.service.reply(slow) is None
    release.set()
    assert host.read(slow)[0] == 400


@pytest.mark.parametrize("broken", ["step", "forward pass"])
def test_a_failed_step_reaches_each_client_in_the_only_way_left(host, engine, monkeypatch, broken):
    started = host.open("v1/completions", LONG)
    host.service.advance()
    host.service.reply(started).take_piece()
    fresh = host.open("v1/completions", LONG)
    begin = engine.runner.begin

    def begin_no_reply(step):
        if any(chunk.sequence.request.request_id.startswith("cmpl") for chunk in step.chunks):
            break_down()
        return begin(step)

    with monkeypatch.context() as patch:
        if broken == "step":
            patch.setattr(engine, "step", break_down)
        else:
            patch.setattr(engine.runner, "begin", begin_no_reply)
        status, events = host.read(started)
        assert (status, events[-1]["error"]["type"]) == (200, "server_error")
        assert events[-1]["status"] == 500
        status, reply = host.read(fresh)
        assert (status, reply["error"]["type"]) == (500, "server_error")
    assert not engine.has_work
    assert host.post("completions", prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_late_failure_has_its_status_where_the_host_lets_that_wait(engine, monkeypatch):
    host = Host(engine, holds_status=True)
    whole, streamed = (host.open("", {**LONG, "stream": stream}) for stream in (False, True))
    host.service.advance()
    assert host.service.reply(whole) is None
    assert host.service.reply(streamed).take_piece()
    monkeypatch.setattr(engine, "step", break_down)
    assert [host.read(each)[0] for each in (whole, streamed)] == [500, 200]


def test_preparation_takes_turns_and_ends_with_its_request(host, engine, monkeypatch):
    prepared, prepare = [], engine.prepare
    monkeypatch.setattr(route, "_TURN_SECONDS", -1)
    monkeypatch.setattr(engine, "prepare", lambda *arguments: prepared.append(1) or prepare(*arguments))
    body = {"prompt": ["a"] * 20, "max_tokens": 1}
    request_id = host.open("", body)
    (future,) = host.service._tasks._pending.values()
    future.result(60)
    host.service.close(request_id)
    host.service.advance()
    assert (len(prepared), host.service._tasks._pending) == (1, {})
    assert len(host.call("", body)[1]["choices"]) == 20


def test_a_fault_of_ours_is_logged_and_not_shown(host, engine, monkeypatch, caplog):
    monkeypatch.setattr(engine, "prepare", break_down)
    status, reply = host.call("v1/completions", LONG)
    assert status == 500
    assert "RuntimeError" in caplog.text
    assert "in break_down" in caplog.text
    assert DETAIL not in caplog.text + str(reply)


def test_slow_checks_count_in_the_queue_and_hold_up_no_other_tenant(engine, configure, release):
    configure(max_running=4, queue=QueueSettings(size=20, tenant_size=6))
    host = Host(engine, TENANTS)
    slow = [host.open("", {"prompt": "a", "guided_regex": "("}, key=KEYS["alice"]) for _ in range(11)]
    assert host.read(slow.pop())[0] == 429
    assert host.call("v1/stats", b"", key=KEYS["alice"])[1]["open_requests"] == 10
    assert host.call("", {"prompt": ["a"] * 17, "max_tokens": 1}, key=KEYS["bob"])[0] == 200
    host.service.close_all_but(())


@pytest.mark.parametrize(
    ("fields", "accepted"),
    [({}, 12), ({"n": 3}, 4), ({"prompt": ["a", "b"], "n": 2}, 3), ({"n": 64}, 2), ({"x": "x" * 2**20}, 4)],
)
def test_choices_and_large_bodies_take_several_places(engine, configure, fields, accepted):
    configure(max_running=4, queue=QueueSettings(size=8))
    host = Host(engine)
    replies = [host.service.reply(host.open("", {**LONG, **fields})) for _ in range(13)]
    assert sum(reply is None or reply.status == 200 for reply in replies) == accepted
    host.service.close_all_but(())


def test_a_flood_of_quick_requests_moves_to_the_background(host, monkeypatch):
    monkeypatch.setattr(tasks, "QUICK_TASKS_SECONDS", 1e-9)
    first, second = (host.open("v1/tokenize", {"prompt": "a"}) for _ in range(2))
    assert host.service.reply(second) is None
    assert host.read(first) == host.read(second)


def test_the_tenant_and_the_priority_reach_the_engine(engine, monkeypatch):
    added, add = [], engine.add
    monkeypatch.setattr(engine, "add", lambda request: (added.append(request), add(request)))
    for body in ({"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}):
        Host(engine, TENANTS).call("", {**body, "max_tokens": 1, "priority": -3}, key=KEYS["bob"])
    assert [(request.tenant, request.params.priority) for request in added] == [("bob", -3)] * 2


@pytest.mark.parametrize("stage", ["preparing", "queued", "running"])
def test_a_deadline_ends_a_request_at_any_stage(host, engine, monkeypatch, release, stage):
    monkeypatch.setattr(service, "SLICE_SECONDS", 0)
    clock, extra = service.time.monotonic, {"guided_regex": "("} if stage == "preparing" else {}
    request_id = host.open("", {**LONG, "deadline_seconds": 1000, **extra})
    if stage == "running":
        host.service.advance()
        host.service.reply(request_id).take_piece()
    assert (host.service.reply(request_id) is None) == (stage != "running")
    monkeypatch.setattr(service.time, "monotonic", lambda: clock() + 1000)
    status, reply = host.read(request_id)
    assert status == (200 if stage == "running" else 408)
    assert (reply[-1] if stage == "running" else reply)["error"]["code"] == "deadline_exceeded"
    kv = engine.stats()["kv"]
    assert not engine.has_work
    assert kv["free_pages"] + kv["cached_pages"] == kv["total_pages"]


def test_a_drain_finishes_the_open_requests(host):
    accepted = host.open("", {"prompt": ["a"] * 17, "max_tokens": 2})
    host.service.is_draining = True
    assert host.call("", LONG)[0] == 503
    assert len(host.read(accepted)[1]["choices"]) == 17
    assert host.call("v1/stats", b"")[1]["open_requests"] == 0


@pytest.mark.parametrize("broken", ["step", "add", "cancel", "stats"])
def test_a_failed_engine_ends_every_request_wherever_it_shows(host, engine, monkeypatch, release, broken):
    def give_up(*_arguments):
        raise EngineFailure("a rank is gone")

    monkeypatch.setattr(service, "SLICE_SECONDS", 0)
    body = {**LONG, "max_tokens": 20}
    abandoned, *others = (host.open("", each) for each in (body, body, {**body, "guided_regex": "("}))
    with monkeypatch.context() as patch:
        patch.setattr(engine, broken, give_up)
        host.service.close(abandoned)
        others.append(host.open("", body))
        host.call("v1/stats", b"")
        assert [host.read(request_id)[0] for request_id in others] == [503] * 3
    assert host.service.has_failed
    assert host.call("", LONG)[1]["error"]["code"] == "engine_failure"
    while engine.has_work:
        engine.step()


def test_a_grammar_that_cannot_go_on_is_the_requests_fault(host, monkeypatch):
    request_id = host.open("", {"prompt": "a", "guided_regex": "[a-z]{9}"})
    (future,) = host.service._tasks._pending.values()
    future.result(60)
    monkeypatch.setattr(Matcher, "error", "it is too slow")
    status, reply = host.read(request_id)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")


def test_health_needs_no_key_and_leaves_no_line_in_the_log(engine, caplog):
    caplog.set_level("INFO")
    host = Host(engine, TENANTS)
    assert host.call("v1/health", b"") == (200, {"draining": False})
    assert not caplog.text
    host.service.has_failed = True
    assert host.call("v1/health", b"")[0] == 503


def test_a_large_reply_leaves_in_pieces():
    reply = HttpReply.whole("x" * MAX_PIECE_BYTES)
    assert (len(reply.take_piece()), reply.is_delivered) == (MAX_PIECE_BYTES, False)
    assert (reply.take_piece(), reply.is_delivered) == (b'x"\n', True)
