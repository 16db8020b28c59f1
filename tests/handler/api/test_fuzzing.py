import json

from hypothesis import HealthCheck, given, settings

from tests.handler.api.fuzzing import assert_is_no_fault_of_ours, requests
from tests.handler.api.keyed_server import ENDLESS, as_tenant, keyed  # noqa: F401
from tests.handler.servers import wait_for

SEEDED = {**ENDLESS, "seed": 1, "temperature": 1}
FUZZING = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def text_of(events):
    return "".join(event["choices"][0]["text"] for event in events)


def test_no_request_is_our_fault_or_changes_its_neighbour(host, engine):
    neighbour = {**SEEDED, "max_tokens": 6}
    expected = text_of(host.call("v1/completions", neighbour)[1])

    @settings(FUZZING, max_examples=300)
    @given(requests())
    def check(request):
        running = host.open("v1/completions", neighbour)
        assert_is_no_fault_of_ours(*host.call(*request))
        assert text_of(host.read(running)[1]) == expected
        assert not engine.has_work

    check()
    assert host.call("v1/stats", b"")[1]["open_requests"] == 0


def events_of(response):
    return (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))


def test_the_same_through_torchserve(keyed):  # noqa: F811
    @settings(FUZZING, max_examples=60)
    @given(requests())
    def check(request):
        path, body, content_type = request
        with as_tenant(keyed, "bob").open(f"/predictions/tiny/1.0/{path}", body, content_type) as response:
            is_stream = response.getheader("Content-Type").startswith("text/event-stream")
            assert_is_no_fault_of_ours(
                response.status, [*events_of(response)] if is_stream else json.load(response)
            )

    with keyed.open("completions", SEEDED) as stream:
        check()
        events = events_of(stream)
        text = text_of(next(events) for _ in range(500))
    alone = keyed.call("completions", {**SEEDED, "stream": False, "max_tokens": 600})[1]
    assert alone["choices"][0]["text"].startswith(text)
    wait_for(keyed.is_idle)
