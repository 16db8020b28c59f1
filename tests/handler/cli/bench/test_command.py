import json
import socket
import subprocess
import sys
import threading

import pytest
import typer
from typer.testing import CliRunner

from radixserve.handler.cli.bench.command import bench
from tests.handler.cli.bench.mock_server import running_server


@pytest.fixture
def server():
    with running_server() as server:
        yield server


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    app = typer.Typer()
    app.command()(bench)
    return lambda *arguments: CliRunner().invoke(app, ["--json=out.json", *arguments], catch_exceptions=False)


@pytest.fixture
def report(tmp_path):
    return lambda: json.loads((tmp_path / "out.json").read_text())


def test_importing_the_command_loads_nothing_heavy():
    code = "import sys, radixserve.handler.cli.bench.command; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "numpy", "matplotlib", "msgspec"} & set(modules.split())


def test_each_turn_of_an_agent_has_all_before_it_and_the_servers_own_replies(server, run, report):
    result = run(server.url, "-w", "agent", "--rounds=1")
    assert result.exit_code == 0, result.output
    histories = [body["messages"] for _, body in server.requests[2:]]
    finals = [each for each in histories if len(each) == 2 * 20]
    assert (len(histories), len(finals), len({each[0]["content"] for each in finals})) == (160, 8, 1)
    assert all(final[: 2 * turn] in histories for final in finals for turn in range(1, 20))
    assert {each["content"] for final in finals for each in final[2::2]} == {"a" * 32}
    lengths = [512 + 64 + turn * (64 + 1) for turn in range(20)]
    expected = sum(length // 4 for length in lengths[1:]) / sum(length + 32 for length in lengths[:-1])
    assert report()["summary"][0]["reusable_hit_rate"] == pytest.approx(expected)
    assert f"{expected:.1%} of the reusable" in " ".join(result.stdout.split())
    assert "--rate can't pace" in run(server.url, "-w", "agent", "--rate=1").output


def test_two_servers_alternate_and_are_reported_three_ways(server, run, report, tmp_path):
    with running_server() as other:
        server.api_key, other.models = "secret", ["big"]
        result = run(
            f"[/a]$={server.url}/", f"b={other.url}/completions", "--api-key=secret", "--api-key=",
            "-w", "single", "-w", "prefill", "--rounds=2", "--plot=out.png",
        )  # fmt: skip
    assert result.exit_code == 0, result.output
    runs = report()["runs"]
    assert [(each["round"], each["server"]) for each in runs[:4]] == [
        (1, "[/a]$"),
        (1, "b"),
        (2, "[/a]$"),
        (2, "b"),
    ]
    assert [each["output_tokens"] for each in runs] == [384] * 4 + [2] * 4
    assert [each["model"] for each in report()["servers"]] == ["tiny", "big"]
    assert [each["cache_hit_rate"] for each in report()["summary"]] == [0.25] * 4
    assert f"{report()['summary'][1]['ratio']:.2f}x" in result.stdout
    assert "secret" not in result.output + json.dumps(report())
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "clients", "count", "prompt_tokens", "output_tokens"),
    [
        ("single", 1, 3, 128, 128),
        ("batch", 16, 32, 128, 64),
        ("prefix", 16, 32, 1056, 32),
        ("prefill", 1, 2, 2048, 1),
    ],
)
def test_standard_workloads(server, run, name, clients, count, prompt_tokens, output_tokens):
    server.barrier = threading.Barrier(clients)
    assert run(server.url, "-w", name, "--rounds=1").exit_code == 0
    bodies = [body for _, body in server.requests[2:]]
    assert server.most_live == clients
    assert len({tuple(body["prompt"]) for body in bodies}) == len(bodies) == count
    for body in bodies:
        assert len(body.pop("prompt")) == prompt_tokens
        assert body == {
            "model": "tiny",
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


@pytest.mark.parametrize("options", [[], ["--text-prompts"]])
def test_each_round_has_two_new_prefixes(server, run, report, options):
    run(server.url, "-w", "prefix", "--rounds=2", *options)
    prompts = [body["prompt"] for _, body in server.requests if body["max_tokens"] == 32]
    prefixes = [tuple((prompt.split() if options else prompt)[:1024]) for prompt in prompts]
    assert (len(set(prefixes[:32])), len(set(prefixes))) == (2, 4)
    assert report()["runs"][0]["prompt_tokens"] == 32 * 1056


@pytest.mark.parametrize(("option", "most_live"), [("--rate=1000", 32), ("--concurrency=4", 4)])
def test_a_pace_replaces_the_workloads_clients(server, run, option, most_live):
    server.barrier = threading.Barrier(most_live)
    assert run(server.url, "-w", "batch", "--rounds=1", option).exit_code == 0
    assert server.most_live == most_live


def test_own_prompts_go_to_their_endpoints_once(server, run, report, tmp_path):
    (tmp_path / "p.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "Hi"}], "max_token": 1}\n[5, 6]\n'
    )
    result = run(
        server.url, "--prompts=p.jsonl", "--max-tokens=3", '--extra-body={"seed": 1, "temperature": null}'
    )
    assert [path for path, _ in server.requests[2:]] == ["/v1/chat/completions", "/v1/completions"]
    assert server.requests[-1][1].keys() == {
        "model",
        "prompt",
        "max_tokens",
        "stream",
        "stream_options",
        "seed",
    }
    assert [each["output_tokens"] for each in report()["runs"]] == [6]
    assert "['max_token']" in result.stderr


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("short", "127 of 128 tokens"),
        ("overloaded", "HTTP 429"),
        ("disconnect", "IncompleteRead"),
        ("silent", "silent"),
    ],
)
def test_a_failed_reply_voids_its_round(server, run, report, fault, reason):
    server.faults = {4: fault}
    result = run(server.url, "-w", "single", "--rounds=2", f"--timeout={2 if fault == 'silent' else 60}")
    assert result.exit_code == 1
    assert reason in result.stderr
    assert "1 of 2 rounds failed" in result.stderr
    failed, good = report()["runs"]
    assert list(failed["errors"].values()) == [1]
    assert failed["tokens_per_second"] is None
    assert report()["summary"][0]["tokens_per_second"] == good["tokens_per_second"]


def test_a_failed_warm_up_leaves_nothing_to_plot(server, run):
    server.faults = {2: "overloaded"}
    result = run(server.url, "-w", "single", "--rounds=1", "--plot=out.svg")
    assert (result.exit_code, len(server.requests)) == (1, 2)
    assert "failed" in result.stdout


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"api_key": "k"}, [], "HTTP 401"),
        ({"api_key": "k"}, ["--model=m"], "a trial request"),
        ({"models": ["a", "b"]}, [], "choose one with --model"),
        ({"faults": {1: "short"}}, [], "disregards ignore_eos"),
    ],
)
def test_an_unusable_server_is_found_before_timing(server, run, change, options, message):
    vars(server).update(change)
    result = run(server.url, *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_environments_key_goes_only_to_the_first_server(server, run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    with running_server() as other:
        server.api_key = other.api_key = "k"
        result = run(server.url, other.url)
    assert f"{other.url}/models: HTTP 401" in result.stderr


def test_a_server_that_is_not_listening(run):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = run(f"http://127.0.0.1:{reserved.getsockname()[1]}/v1")
    assert result.exit_code == 2
    assert "ConnectionRefusedError" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-w", "bach"], "unknown workload 'bach'"),
        (["--rate=1", "--concurrency=2"], "not both"),
        (["--rate=nan"], "--rate must be a positive number"),
        (["--timeout=0"], "--timeout must be a positive number"),
        (["--model=a", "--model=b"], "--model is given 2 times"),
        (["--api-key=a\nb"], "line break"),
        (["--extra-body=[]"], "must be a JSON object"),
        (["--max-tokens=5"], "is for --prompts"),
        (["--plot=out.txt"], "must end in"),
        (["--plot=missing/out.png"], "no folder missing"),
        (["--prompts=missing.jsonl"], "cannot read missing.jsonl"),
        (["--prompts=out.json"], "would overwrite the prompts"),
        (["{host}/v1"], "is not a base URL"),
        (["http://{host}x/v1"], "is not a base URL"),
        (["http://user:password@{host}/v1"], "use --api-key"),
        (["http://{host}/v1"], "two servers are labelled"),
    ],
)
def test_bad_options_are_named_and_nothing_is_sent(server, run, options, message):
    result = run(server.url, *(option.format(host=f"127.0.0.1:{server.server_port}") for option in options))
    assert (result.exit_code, server.requests) == (2, [])
    assert message in result.stderr
