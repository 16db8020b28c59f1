"""GGUF files and LoRA adapters through the real TorchServe: served, behind the gateway, and archived."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from radixserve.engine.runner.platform import choose_platform
from radixserve.engine.types.settings import parse_settings
from radixserve.handler.cli import app
from radixserve.handler.cli.model_size import ModelSize, _drafter_bytes
from tests.engine.helpers import generate, make_engine, random_prompt
from tests.engine.lora.adapters import save_adapter
from tests.engine.models.gguf.files import Kind, extract, quantizing, rewrite
from tests.engine.models.quantized_folders import SIZES, awq
from tests.engine.models.test_quantized import quantize
from tests.handler.api.host import Host
from tests.handler.launch.test_archive import archive
from tests.handler.servers import Server, free_ports, plain_torchserve, serving
from tests.tiny_models import save_tiny_model

PROMPT = random_prompt(40)
GREEDY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    folder = extract(tmp_path_factory.mktemp("gguf"))
    return rewrite(folder / "llama.gguf", folder / "tiny-Q8_0.gguf", quantizing(lambda _: Kind.Q8_0))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """For the GGUF file's shapes."""
    base, folder = (
        save_tiny_model(tmp_path_factory.mktemp("base"), intermediate_size=96),
        tmp_path_factory.mktemp("adapters"),
    )
    for seed, name in enumerate(["law", "poems", "sql"]):
        save_adapter(base, folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def expected(gguf_file, adapters):
    engine = make_engine(gguf_file, lora={"path": adapters}, prefix_cache=False)
    texts = {name: generate(engine, PROMPT, adapter=name).text for name in (None, "law", "poems", "sql")}
    assert len(set(texts.values())) == len(texts)
    return texts


def complete(client, model):
    reply = client.completions.create(model=model, **GREEDY)
    return reply.model, reply.choices[0].text


def test_adapters_come_and_change_under_load_behind_the_gateway(
    gguf_file, adapters, expected, tiny_model, tmp_path
):
    folder, port = tmp_path / "adapters", free_ports()
    for name in ("law", "poems"):
        shutil.copytree(adapters / name, folder / name)
    settings = ["lora.path=adapters", "lora.max_loaded=1", "speculative.method=ngram", "kv_cache_tokens=2048"]
    options = [
        f"other={tiny_model}",
        f"--gateway={port}",
        *(f"--set=tiny-Q8_0:{each}" for each in settings),
    ]
    with (
        serving(gguf_file, tmp_path, *options) as server,
        Server(f"http://127.0.0.1:{port}/v1", server.key).client() as client,
        ThreadPoolExecutor(6) as pool,
    ):
        assert complete(client, "poems") == ("poems", expected["poems"])
        assert complete(client, "tiny-Q8_0") == ("tiny-Q8_0", expected[None])
        with pytest.raises(openai.NotFoundError):
            complete(client, "sql")
        shutil.copytree(adapters / "sql", folder / "sql")
        assert complete(client, "sql") == ("sql", expected["sql"])
        assert {each.id for each in client.models.list()} == {"tiny-Q8_0", "other", "law", "poems", "sql"}
        assert client.models.retrieve("law").parent == "tiny-Q8_0"

        replies = [pool.submit(complete, client, name) for name in ["law", "poems"] * 20]
        replies[9].result()
        shutil.copy(adapters / "sql" / "adapter_model.safetensors", folder / "new").replace(
            folder / "law" / "adapter_model.safetensors"
        )
        assert complete(client, "law") == ("law", expected["sql"])
        allowed = {("law", expected["law"]), ("law", expected["sql"]), ("poems", expected["poems"])}
        assert {reply.result() for reply in replies} <= allowed


@pytest.mark.slow
def test_replicas_route_and_hand_over_kv_by_the_adapter(gguf_file, adapters, expected, tmp_path):
    settings = [f"lora.path={adapters}", "prefill_replicas=1", "kv_cache_tokens=2048"]
    with (
        serving(gguf_file, tmp_path, *(f"--set={each}" for each in settings)) as server,
        server.client() as client,
    ):
        for name in ("law", "any", "sql", "law"):
            assert complete(client, name)[1] == expected.get(name, expected[None])


def test_archives_carry_a_gguf_file_its_adapters_and_an_adapters_base(
    gguf_file, adapters, expected, tmp_path
):
    store, own = tmp_path / "model_store", shutil.copy(gguf_file, tmp_path / "own.gguf")
    base = save_tiny_model(tmp_path / "base")
    save_adapter(base, tmp_path / "tuned")
    tuned = generate(make_engine(tmp_path / "tuned"), PROMPT).text
    archive(own, store, "--set", f"lora.path={adapters}", "--set", "kv_cache_tokens=2048")
    archive(tmp_path / "tuned", store, "--set", "kv_cache_tokens=2048")
    own.unlink()
    shutil.rmtree(base)

    with plain_torchserve(tmp_path, "own.mar", "tuned.mar") as server_of:
        for name, model, text in [
            ("own", "", expected[None]),
            ("own", "sql", expected["sql"]),
            ("tuned", "", tuned),
        ]:
            with server_of(name).client() as client:
                assert complete(client, model)[1] == text


def test_a_split_gguf_drafter_is_found_sized_and_archived(gguf_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "parts").mkdir()
    rewrite(gguf_file.with_name("llama.gguf"), folder / "small.gguf", split_max_tensors=8)
    assignments = ["speculative.method=draft", f"speculative.model=parts/{min(folder.iterdir()).name}"]
    assert _drafter_bytes(str(folder)) >= _drafter_bytes(str(gguf_file)) > 0
    app.archive(str(gguf_file), "own", tmp_path / "store", False, assignments)
    shutil.rmtree(folder)
    shutil.unpack_archive(tmp_path / "store" / "own.mar", unpacked := tmp_path / "unpacked", "zip")
    drafter = {"method": "draft", "model": unpacked / "drafter", "adaptive": False}
    assert generate(make_engine(unpacked, speculative=drafter), PROMPT).usage.accepted_draft_tokens


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("completions", {"prompt": "a", "max_tokens": 1}),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("responses", {"input": "a", "max_output_tokens": 1}),
    ],
)
def test_a_reply_says_which_model_answered(gguf_file, adapters, path, fields):
    loose, strict = (
        Host(make_engine(gguf_file, lora={"path": adapters, "strict": each})) for each in (False, True)
    )
    names = ["law", "gpt-5", "../law"]
    assert [loose.post(path, model=name, **fields)["model"] for name in names] == ["law", "tiny", "tiny"]
    names += ["tiny", "owner/tiny", "tiny:1.0", ""]
    assert [strict.call(path, {"model": name, **fields})[0] for name in names] == [200, 404, 404, *[200] * 4]
    assert strict.service._engine.adapter_pool.num_loads == 1


def test_models_lists_the_adapters_and_a_bad_one_gets_its_reason(gguf_file, adapters, tmp_path):
    shutil.copytree(adapters / "law", tmp_path / "law")
    (shutil.copytree(adapters / "law", tmp_path / "bad") / "adapter_config.json").write_text("{")
    host = Host(make_engine(gguf_file, lora={"path": tmp_path}))
    assert [each["id"] for each in host.call("v1/models", b"")[1]["data"]] == ["tiny", "bad", "law"]
    assert host.call("v1/models/law", b"")[1]["parent"] == "tiny"
    status, reply = host.call("v1/completions", {"model": "bad", **GREEDY})
    assert (status, reply["error"]["param"]) == (400, "model")
    assert "adapter_config.json is damaged" in reply["error"]["message"]


def test_doctor_sizes_them(gguf_file, adapters, tmp_path):
    def estimate(model, **values):
        size = ModelSize(parse_settings({"model": str(model), "device": "cpu", **values}))
        return size.weight_bytes(choose_platform(size.settings, size.config))

    original = save_tiny_model(tmp_path / "original", **SIZES | {"dtype": torch.bfloat16})
    quantize(original, tmp_path / "awq", awq)
    for model, values in [(gguf_file, {}), (tmp_path / "awq", {}), (original, {"quantization": "int4_k"})]:
        assert estimate(model, **values) == pytest.approx(
            make_engine(model, **values).stats()["weight_bytes"], 0.03
        )
    room = estimate(gguf_file, lora={"path": adapters, "max_loaded": 2}) - estimate(gguf_file)
    assert room == pytest.approx(2 * (adapters / "law" / "adapter_model.safetensors").stat().st_size, 0.1)
