"""Images, speculation, tiers and pins through the real TorchServe, across a restart."""

import base64
import json
import shutil
import zipfile
from subprocess import run

import openai
import pytest
import yaml

from radixserve.handler.torchserve.model_config import read_settings
from tests.engine.helpers import generate, make_engine
from tests.engine.multimodal.pictures import noise, saved
from tests.handler.servers import BIN, serving, wait_for
from tests.tiny_models import save_tiny_vision_model

SYSTEM = {"role": "system", "content": "The quick brown fox jumps over the lazy dog. " * 3}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}


def picture(content):
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def ask(client, *parts, messages=(SYSTEM,), **fields):
    messages = [*messages, {"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]
    return client.chat.completions.create(
        model="any", messages=messages, temperature=0, max_tokens=24, **fields
    )


def test_a_drafting_vision_server_keeps_its_cache_across_a_restart(tmp_path):
    model = save_tiny_vision_model(tmp_path / "model", "idefics3")
    (tmp_path / "warm.jsonl").write_text(json.dumps({"messages": [SYSTEM]}))
    settings = ["offload.disk_path=kv", "pinning.warm_prompts=warm.jsonl", "speculative.adaptive=false"]
    settings += ["speculative.method=draft", "speculative.model=model"]
    options = [f"--set={setting}" for setting in settings]
    image = picture(saved(noise(), "PNG"))
    offline = make_engine(model)
    question = {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}
    expected = generate(offline, offline.tokenizer.render_chat([SYSTEM, question]), max_tokens=24).text

    with serving(model, tmp_path, *options) as server, server.client() as client:
        assert server.stats()["kv"]["pinned_pages"] > 0
        reply = ask(client, image, extra_body={"pin_seconds": 60})
        assert reply.choices[0].message.content == expected
        assert reply.usage.prompt_tokens_details.cached_tokens > 16
        assert reply.usage.prompt_tokens_details.pinned_tokens == reply.usage.prompt_tokens

        drafted = ask(client).usage.completion_tokens_details
        assert drafted.accepted_prediction_tokens > 10
        assert server.stats()["totals"]["accepted_draft_tokens"] >= drafted.accepted_prediction_tokens
        predicted = ask(client, image, prediction={"type": "content", "content": expected})
        assert predicted.choices[0].message.content == expected
        forced = ask(client, extra_body={"draft": {"token_ids": [70] * 24, "acceptance_threshold": 1e-9}})
        assert forced.choices[0].message.content == offline.tokenizer.decode([70] * 24)
        assert ask(client, image, messages=(), tools=[TOOL]).usage.prompt_tokens > 50

        unlisted = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}
        for bad, cause in ((picture(b"no image"), "image"), (unlisted, "image_hosts")):
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(client, bad)

        def on_every_tier():
            events = server.call("cache/events", {})[1]["events"]
            held = [
                {event["hash"] for event in events if event["tier"] == tier} for tier in ("device", "disk")
            ]
            return held[0] and held[0] <= held[1]

        wait_for(on_every_tier)

    with serving(model, tmp_path, *options) as server, server.client() as client:
        reply = ask(client, image)
        assert reply.choices[0].message.content == expected
        assert reply.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens - 16
        assert server.stats()["tiers"]["disk"]["hits"] > 0


def test_an_archive_carries_its_drafter_and_warm_prompts(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "small")
    (tmp_path / "warm.jsonl").write_text('"hello"')
    settings = ["speculative.method=draft", "speculative.model=small", "pinning.warm_prompts=warm.jsonl"]
    command = [
        BIN / "radixserve",
        "archive",
        tiny_model,
        "--name=tiny",
        *(f"--set={each}" for each in settings),
    ]
    run(command, cwd=tmp_path, check=True)
    unpacked = tmp_path / "unpacked"
    with zipfile.ZipFile(tmp_path / "model_store" / "tiny.mar") as archive:
        archive.extractall(unpacked)
    loaded = read_settings(yaml.safe_load((unpacked / "model-config.yaml").read_text()), unpacked)
    assert loaded.speculative.model == str(unpacked / "drafter")
    assert loaded.pinning.warm_prompts == str(unpacked / "warm-prompts.jsonl")
    assert (unpacked / "drafter" / "model.safetensors").exists()
