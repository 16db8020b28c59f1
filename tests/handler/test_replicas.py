"""Replicas and disaggregated prefill, as Ray actors under the real TorchServe."""

import base64
import ipaddress
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from radixserve.engine import Grammar
from tests.engine.helpers import generate, make_engine, random_prompt
from tests.engine.multimodal.pictures import noise, saved
from tests.handler.replica_tools import LONG_REPLY, complete, replicas, stream_through_loss
from tests.handler.servers import has_ended, serving, wait_for
from tests.tiny_models import save_tiny_vision_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_vision_model(tmp_path_factory.mktemp("model"), "idefics3", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def alone(model):
    return make_engine(model, kv_cache_tokens=8192)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    settings = ["replicas=2", "prefill_replicas=1", "kv_cache_tokens=8192", "speculative.method=ngram"]
    with serving(model, tmp_path_factory.mktemp("local"), *(f"--set={s}" for s in settings)) as running:
        yield running
        started = psutil.Process(running.process.pid).children(recursive=True)
    wait_for(lambda: all(map(has_ended, started)))


def test_ray_listens_on_loopback_and_has_no_dashboard(server):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    listeners = [c for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    addresses = [ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in listeners]
    assert len(addresses) > 8
    assert all(address.is_loopback for address in addresses)
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)


def test_concurrent_requests_get_one_engines_tokens(server, client, alone):
    prompts = [random_prompt(length, seed=length) for length in (5, 40, 65, 129, 300, 301, 700, 1024)]
    fields = {"max_tokens": 32, "temperature": 1, "seed": 9, "n": 2, "logprobs": 1}
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: complete(client, prompt, **fields), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = generate(alone, prompt, ignore_eos=True, **fields).choices
        for choice, wanted in zip(reply.choices, expected, strict=True):
            assert choice.text == wanted.text
            assert choice.logprobs.token_logprobs == [entry.logprob for entry in wanted.logprobs]
        assert reply.usage.prompt_tokens_details.cached_tokens < 16
    wait_for(server.is_idle)
    stats = server.stats()
    assert stats["totals"]["requests"] == len(prompts)
    assert stats["transfers"]["restored_pages"] == sum((len(p) - 1) // 16 for p in prompts if len(p) > 64)
    assert stats["transfers"]["held_pages"] == stats["transfers"]["failed"] == 0
    assert all(replica["totals"]["steps"] for replica in stats["replicas"])


def test_a_prefix_finds_its_replica_and_only_the_rest_moves(server, client):
    for seed in (21, 22, 23):
        prefix = random_prompt(320, seed=seed)
        complete(client, [*prefix, 7], max_tokens=1)
        before = server.stats()["transfers"]["received_pages"]
        reply = complete(client, [*prefix, *random_prompt(161, seed=24)], max_tokens=1)
        assert reply.usage.prompt_tokens_details.cached_tokens == 320
        assert server.stats()["transfers"]["received_pages"] == before + 10
    assert len(server.call("cache/events", {})[1]["events"]) > 90


def test_images_and_grammars_cross_replicas(server, client, alone):
    url = f"data:image/png;base64,{base64.b64encode(saved(noise())).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    messages, pattern = [{"role": "user", "content": content * 2}], "[a-z]{20} is the answer"
    before = server.stats()["transfers"]["restored_pages"]
    reply = client.chat.completions.create(
        model="any", messages=messages, temperature=0, max_tokens=40, extra_body={"guided_regex": pattern}
    )
    prompt = alone.tokenizer.render_chat(messages)
    expected = generate(alone, prompt, max_tokens=40, grammar=Grammar("regex", pattern))
    assert reply.choices[0].message.content == expected.text
    assert server.stats()["transfers"]["restored_pages"] > before


def test_a_disconnect_stops_the_work(server, client):
    before = server.stats()["totals"]
    with complete(client, [5, 6], max_tokens=8000, n=4, stream=True) as stream:
        next(stream)
    wait_for(server.is_idle)
    assert server.stats()["totals"]["requests"] == before["requests"]


def test_a_dead_prefiller_leaves_the_prompt_to_the_decoder(server, client, alone):
    psutil.Process(replicas(server)["prefill-0"]["pid"]).kill()
    prompt = random_prompt(400, seed=31)
    reply = complete(client, prompt, max_tokens=12, temperature=0)
    assert reply.choices[0].text == generate(alone, prompt, ignore_eos=True).text
    assert replicas(server)["prefill-0"]["restarts"] == 1


def test_a_replica_killed_in_mid_stream_changes_nothing_and_comes_back(server, alone):
    prompt, fields = random_prompt(100, seed=41), LONG_REPLY | {"max_tokens": 4000}  # seconds, for this model
    text, victim = stream_through_loss(
        server, prompt, lambda each: psutil.Process(each["pid"]).kill(), fields
    )
    assert text == generate(alone, prompt, ignore_eos=True, **fields).text
    wait_for(lambda: all(each["ready"] for each in replicas(server).values()), 300)
    reborn = replicas(server)[victim["name"]]
    assert (reborn["restarts"], reborn["pid"] == victim["pid"]) == (1, False)
    with server.client() as client:
        for seed in range(50, 70):
            complete(client, random_prompt(400, seed=seed), max_tokens=1)
    assert replicas(server)[victim["name"]]["totals"]["steps"]
    wait_for(server.is_idle)
