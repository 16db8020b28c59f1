import fcntl
import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
from typer.testing import CliRunner

from radixserve.handler.cli.batch.command import batch
from tests.handler.api.keyed_server import keyed  # noqa: F401
from tests.handler.servers import BIN, wait_for

# ruff: noqa: F811


def request(custom_id, url="/v1/completions", **body):
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


@pytest.fixture
def files(tmp_path):
    return tmp_path / "requests.jsonl", tmp_path / "results.jsonl"


@pytest.fixture
def run(files):
    """Gives the command's outcome, and the results."""
    app = typer.Typer()
    app.command()(batch)

    def invoke(server, content, *options):
        files[0].write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        arguments = [*map(str, files), "--base-url", server.base_url, "--api-key", server.key, *options]
        outcome = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return outcome, [
            *map(json.loads, files[1].read_bytes().splitlines())
        ] if outcome.exit_code < 2 else None

    return invoke


@pytest.fixture
def mock():
    """Answers with the prompt, after each status that is listed for that prompt. 0 hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {})

        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            server.seen.append(prompt)
            if status := (server.statuses.get(prompt) or [200]).pop(0):
                self.answer(status, {"text": prompt} if status == 200 else {"error": {"message": "no"}})

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body, indent=1).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.base_url, server.key = f"http://127.0.0.1:{server.server_port}/v1", "key"
        server.seen, server.statuses = [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_api_is_served_and_a_bad_line_fails_alone_with_its_number(keyed, run):
    greedy = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "é"}], **greedy}
    lines = [
        request("chat", "/v1/chat/completions", **chat),
        "",
        '{"custom_id": "torn", ',
        request("messages", "/v1/messages", **chat),
        request("chat", prompt="again"),
        request("refused", prompt="a", n=0),
        request("streamed", prompt="a", stream=True),
        request("far", "/v1/../../../../ping"),
        request("latin", prompt="LATIN"),
        request("responses", "/v1/responses", input="é", **greedy),
    ]
    outcome, results = run(keyed, "\r\n".join(lines).encode("utf-8-sig").replace(b"LATIN", b"\xe9"))
    assert (outcome.exit_code, "3 succeeded and 6 failed" in outcome.output) == (1, True)
    places = [
        (each["custom_id"], each["error"] and each["error"]["message"].split(":")[0]) for each in results
    ]
    assert places == [
        *(("chat", None), (None, "line 3"), ("messages", None), ("chat", "line 5"), ("refused", "line 6")),
        *(("streamed", "line 7"), ("far", "line 8"), (None, "line 9"), ("responses", None)),
    ]
    assert results[4]["response"]["status_code"] == 400
    first, second, third = (each["response"]["body"] for each in results if not each["error"])
    assert {
        first["choices"][0]["message"]["content"],
        second["content"][0]["text"],
        third["output"][0]["content"][0]["text"],
    } == {keyed.call("chat/completions", chat)[1]["choices"][0]["message"]["content"]}


def test_a_second_run_resumes_where_a_killed_one_stopped(keyed, run, files):
    lines = [request(str(index), prompt=[9 + index], max_tokens=150, ignore_eos=True) for index in range(12)]
    options = ["--base-url", keyed.base_url, "--api-key", keyed.key, "--concurrency", "1"]
    # The last in the order of sending, and long enough for the kill to come first.
    files[0].write_text("\n".join([*lines, request("z", prompt=[99], max_tokens=60_000, ignore_eos=True)]))
    with subprocess.Popen([BIN / "radixserve", "batch", *files, *options]) as process:
        wait_for(lambda: files[1].exists() and files[1].read_bytes().count(b"\n") >= 3)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    *earlier, torn = files[1].read_bytes().splitlines()
    files[1].write_bytes(b"\n".join([*earlier, torn[:40]]))
    outcome, results = run(keyed, lines)
    assert f"12 succeeded ({len(earlier)} in an earlier run) and 0 failed" in outcome.output
    assert [each["custom_id"] for each in results] == [*map(str, range(12))]
    assert all(json.loads(line) in results for line in earlier)
    wait_for(keyed.is_idle)


def test_requests_go_in_the_order_of_their_prompts_and_results_in_the_files(mock, run):
    prompts = ["b 1", "a 2", "b 2", "a 1"]
    lines = [request(each, max_tokens=index, prompt=each) for index, each in enumerate(prompts)]
    _, results = run(mock, "\n".join(lines).encode("utf-16"), "--concurrency=1")
    assert mock.seen == sorted(prompts)
    assert [each["response"]["body"]["text"] for each in results] == prompts


def test_a_busy_server_is_waited_for_and_only_failures_are_sent_again(mock, run):
    lines = [request(each, prompt=each) for each in "abc"]
    mock.statuses = {"a": [429, 503], "b": [500], "c": [0, 0, 0]}
    outcome, results = run(mock, lines, "--concurrency=1")
    assert (outcome.exit_code, results[2]["error"]["code"]) == (1, "connection_lost")
    assert mock.seen == [*"aaabccc"]
    outcome, results = run(mock, lines, "--concurrency=1")
    assert (outcome.exit_code, len(results), mock.seen[7:]) == (0, 3, ["b", "c"])


def test_the_order_of_a_bodys_fields_is_no_change(mock, run):
    run(mock, [request("a", prompt="a", seed=1)])
    outcome, _ = run(mock, [request("a", seed=1, prompt="a")])
    assert (outcome.exit_code, mock.seen) == (0, ["a"])


def test_a_file_that_is_not_this_batchs_results_is_left_as_it_is(mock, run, files):
    lines = [request("a", prompt="a")]
    run(mock, lines)
    ours = files[1].read_bytes()
    for content, given, words in [
        (ours, [request("a", prompt="b")], "'a' has changed or is gone"),
        (ours.replace(b'"format":1', b'"format":2'), lines, "has format 2"),
        (b"my notes", lines, "line 1: this is not a result"),
        (lines[0].encode(), lines, "line 1: this is not a result"),
        (ours, [" "], "has no requests"),
    ]:
        files[1].write_bytes(content)
        outcome, _ = run(mock, given)
        assert (outcome.exit_code, words in outcome.output, files[1].read_bytes()) == (2, True, content)
    with files[1].open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in run(mock, lines)[0].output
    assert mock.seen == ["a"]
