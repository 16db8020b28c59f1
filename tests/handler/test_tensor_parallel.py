"""Two ranks under real TorchServe and torchrun."""

import json
import subprocess
from ipaddress import ip_address

import psutil
import pytest
import torch

from tests.engine.helpers import load_reference, random_prompt, reference_logits
from tests.engine.models.checks import TOLERANCE
from tests.handler.servers import BIN, STARTUP_SECONDS, free_ports, has_ended, serving, wait_for
from tests.handler.torchserve.grpc_client import events
from tests.tiny_models import save_tiny_model

SETTINGS = ("tensor_parallel=2", "device=cpu", "kv_dtype=float32", "kv_cache_tokens=4096")
PROMPT = random_prompt(40)
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    options = [word for setting in SETTINGS for word in ("--set", setting)]
    with serving(tiny_model, tmp_path_factory.mktemp("parallel"), *options) as server:
        yield server
        processes = descendants(server)
    wait_for(lambda: all(map(has_ended, processes)))


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def ranks(server):
    return {int(rank): each for each in descendants(server) if (rank := each.environ().get("RANK"))}


def test_logprobs_match_transformers(server, tiny_model):
    status, reply = server.call("completions", {**GREEDY, "max_tokens": 8, "logprobs": 1, "echo": True})
    assert status == 200
    reference, token_ids = load_reference(tiny_model), list(PROMPT)
    for _ in range(8):
        token_ids.append(int(reference_logits(reference, token_ids)[-1].argmax()))
    logprobs = reference_logits(reference, token_ids[:-1]).log_softmax(1)
    expected = logprobs[range(len(logprobs)), token_ids[1:]]
    actual = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)
    assert sorted(ranks(server)) == [0, 1]
    assert "skip sending response" not in server.log.read_text()


def test_nothing_listens_beyond_loopback(server):
    connections = [each for process in descendants(server) for each in process.net_connections()]
    addresses = [ip_address(each.laddr.ip) for each in connections if each.status == psutil.CONN_LISTEN]
    assert len(addresses) >= 8  # TorchServe's five, the rendezvous and each rank's
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)


def test_a_rank_killed_in_mid_stream_fails_the_client_and_the_group_restarts(server):
    short = {**GREEDY, "max_tokens": 8}
    before, group = server.call("completions", short)[1]["choices"], ranks(server)
    with server.open("completions", {**GREEDY, "max_tokens": 2000, "stream": True}) as stream:
        assert json.loads(stream.readline().removeprefix(b"data: "))["choices"]
        group[1].kill()
        # Whichever sees the loss first, rank 0 or TorchServe, sends the error.
        assert events(stream.read().lstrip())[-1]["error"]["code"] in ("engine_failure", "worker_stopped")
    wait_for(lambda: has_ended(group[0]))
    assert server.call("completions", short)[1]["choices"] == before
    assert sorted(ranks(server)) == [0, 1]
    assert server.is_idle()


def test_a_size_that_does_not_divide_the_model_is_refused_in_one_line(tmp_path):
    model = save_tiny_model(
        tmp_path, num_attention_heads=3, num_key_value_heads=3, hidden_size=48, intermediate_size=96
    )
    command = [BIN / "radixserve", "serve", model, "--port", str(free_ports()), "--set", SETTINGS[0]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=STARTUP_SECONDS)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("radixserve: setting tensor_parallel: 2 doesn't divide")
    assert line.endswith("the sizes that do are 1, 3")
