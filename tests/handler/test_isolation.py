"""What one client does, through the real TorchServe, never reaches another."""

import json

import pytest

from tests.handler.servers import wait_for

ENDLESS = {"prompt": "Once upon a time", "max_tokens": 8000, "ignore_eos": True, "n": 2}


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_cancels_the_request_and_frees_its_pages(server, stream):
    finished = server.stats()["totals"]["requests"]
    with server.send("completions", {**ENDLESS, "stream": stream}):
        wait_for(lambda: server.stats()["running"] == 2)
    wait_for(server.is_idle)
    assert server.stats()["totals"]["requests"] == finished


@pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of /completions
def test_bad_requests_get_their_status_beside_an_unharmed_stream(server, client):
    bad_schema = {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}
    bad_requests = [
        (400, "completions", b"{"),
        (400, "completions", b"\xff\xfe\xfd"),
        (400, "completions", b'{"a":' * 50_000),
        (400, "completions", b'{"prompt": "a"}', "application/x-www-form-urlencoded"),
        (400, "completions", {"prompt": [49152], "stream": True}),
        (400, "completions", {"prompt": "word " * 200_000}),
        (400, "completions", {"prompt": "a", "response_format": bad_schema, "stream": True}),
        (400, "chat/completions", None),
        (400, "embeddings", {"input": "a"}),
        (404, "moderations", {}),
    ]
    options = {"model": "any", "prompt": "Once upon a time", "seed": 1, "extra_body": {"ignore_eos": True}}
    with client.completions.create(stream=True, max_tokens=8000, **options) as stream:
        chunks = [next(stream)]
        for status, *request in bad_requests:
            received, reply = server.call(*request)
            assert (received, reply["error"]["type"]) == (status, "invalid_request_error")
        assert server.stats()["running"] == 1
        chunks += [next(stream) for _ in range(99)]
    alone = client.completions.create(max_tokens=100, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == alone.choices[0].text
    wait_for(server.is_idle)


def test_a_stream_that_ends_on_its_first_token_is_complete(server):
    body = {"prompt": "a", "max_tokens": 1, "ignore_eos": True, "stream": True}
    with server.open("completions", body) as response:
        assert response.getheader("Content-Type").startswith("text/event-stream")
        event, done = response.read().strip().split(b"\n\n")
    assert json.loads(event.removeprefix(b"data: "))["choices"][0]["finish_reason"] == "length"
    assert done == b"data: [DONE]"


def test_the_bare_path_generates_from_plain_text(server):
    status, reply = server.call(f"/predictions/{server.name}", b"A private prompt", "text/plain")
    assert status == 200
    assert reply["usage"]["prompt_tokens"] == 3


def test_serving_logs_one_line_for_a_request_and_nothing_else(server):
    def last_lines():
        return server.log.read_text().splitlines()[-2:]

    assert server.call("completions", {"prompt": "A private prompt", "max_tokens": 20})[0] == 200
    assert server.call("stats")[0] == 200
    assert server.call("completions", {"prompt": "A private prompt", "n": 0})[0] == 400
    wait_for(lambda: "request status=400" in last_lines()[1])
    assert "request status=200 route=/completions tenant=- " in last_lines()[0]
    assert server.key not in "".join(last_lines())
