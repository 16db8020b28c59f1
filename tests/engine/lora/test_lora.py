import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixserve.engine import RequestError, SamplingParams, StartupError
from radixserve.engine.llm import Completion, Reply, gather
from radixserve.engine.lora.library import AdapterLibrary
from radixserve.engine.types.data import TokenData
from tests.engine.helpers import (
    drain,
    generate,
    gpu_style_platform,
    load_reference,
    make_engine,
    random_prompt,
    record_logits,
    replies,
    run,
    submit,
    triton_platform,
)
from tests.engine.lora.adapters import save_adapter
from tests.engine.models.checks import exact_engine
from tests.engine.models.quantized_folders import SIZES, awq
from tests.engine.models.recent import RECENT, save_recent_model
from tests.engine.models.test_families import FAMILIES
from tests.engine.models.test_quantized import quantize
from tests.tiny_models import save_tiny_model

PROMPT, INVOCATION = random_prompt(41), [401, 402]
OPTIONS = {
    "plain": {},
    "few": {"target_modules": ["v_proj", "up_proj"], "r": 3, "layers_to_transform": [1]},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"k_proj": 20},
        "alpha_pattern": {r"1\.mlp\.down_proj": 3},
    },
    "activated": {"alora_invocation_tokens": INVOCATION},
}


@pytest.fixture(scope="module")
def library(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    models = {
        name: save_adapter(tiny_model, folder / name, seed, **own)
        for seed, (name, own) in enumerate(OPTIONS.items())
    }
    return folder, models


def adapted_engine(model, folder, platform=None, lora=(), **settings):
    return make_engine(
        model, platform, lora={"path": folder, **dict(lora)}, **{"kv_cache_tokens": 2048} | settings
    )


def params(adapter, **options):
    return SamplingParams(
        **{"max_tokens": 10, "seed": 1, "logprobs": 1, "ignore_eos": True} | options, adapter=adapter
    )


def alone(engine, prompt, adapter, **options):
    return run(engine, [(prompt, params(adapter, **options))])[0]


def assert_matches_peft(engine, reference, adapter, prompt=PROMPT, tolerance=3e-4):
    rows = record_logits(engine)
    reply = generate(engine, prompt, max_tokens=3, ignore_eos=True, adapter=adapter)
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([prompt + reply.token_ids[:-1]])).logits[0, -3:]
    torch.testing.assert_close(torch.stack(rows), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow_in_interpreter(but=["activated"])
def test_logits_match_peft(tiny_model, library, name, backend):
    engine = exact_engine(tiny_model, backend, lora={"path": library[0], "max_loaded": 2, "max_rank": 20})
    prompt = [*PROMPT[:9], *INVOCATION, *PROMPT[9:30], *INVOCATION, 7, 8]
    assert_matches_peft(engine, library[1][name], name, prompt)


@pytest.mark.parametrize("name", [*FAMILIES, *RECENT])
def test_every_family_matches_peft(tmp_path, name):
    folder = tmp_path / "model"
    model = (
        save_recent_model(folder, name) if name in RECENT else save_tiny_model(folder, name, **FAMILIES[name])
    )
    base = load_reference(model)
    # PEFT refuses these of Mamba's, and transformers calls Granite's router a Linear.
    linear = (name for name, each in base.named_modules() if isinstance(each, torch.nn.Linear))
    skipped = ("kv_b_proj", "mamba.out_proj", "mixer.out_proj", "router.proj", "router.layer")
    modules = [name for name in linear if "layers." in name and not name.endswith(skipped)]
    reference = save_adapter(model, tmp_path / "adapters" / "a", base=base, target_modules=modules)
    assert_matches_peft(
        exact_engine(model, lora={"path": tmp_path / "adapters"}), reference, "a", tolerance=1e-3
    )


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_over_a_quantized_base(tmp_path, dtype):
    original = save_tiny_model(tmp_path / "original", **SIZES)
    base = quantize(original, tmp_path / "awq", awq)
    reference = save_adapter(original, tmp_path / "adapters" / "a", base=base)
    engine = exact_engine(tmp_path / "awq", lora={"path": tmp_path / "adapters"}, dtype=dtype)
    assert_matches_peft(engine, reference, "a", tolerance=1e-2 if dtype == "float32" else 5e-2)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_batch_tokens": 23},
        {"dtype": "int16"},
        {"dtype": "int8", "quantization": "int8"},
        {"quantization": "int4_k"},
        {"kv_cache_tokens": 160, "lora": {"max_loaded": 2}},
        {"speculative": {"method": "lookahead", "adaptive": False}},
        {"platform": gpu_style_platform, "lora": {"max_loaded": 3}},
    ],
    ids=["chunked", "int16", "int8", "int4_k", "preempted and evicted", "drafted", "graphs"],
)
def test_a_reply_has_the_same_bits_in_a_crowd_of_other_adapters(tiny_model, library, settings):
    names = [*OPTIONS, None] * 3
    prompts = [[*PROMPT[: 20 + index], *INVOCATION, 5 + index % 2] for index in range(len(names))]
    jobs = [(prompt, params(name, n=2, max_tokens=20)) for prompt, name in zip(prompts, names, strict=True)]
    weights = {key: settings[key] for key in ("dtype", "quantization") if key in settings}
    quiet = adapted_engine(tiny_model, library[0], prefix_cache=False, **weights)
    own = settings | {"platform": settings["platform"]()} if "platform" in settings else settings
    engine = adapted_engine(tiny_model, library[0], **own)

    together = replies(run(engine, jobs))

    assert together == [run(quiet, [job])[0].choices for job in jobs]
    assert together[4] == run(make_engine(tiny_model, **weights), jobs[4:5])[0].choices
    assert len(engine.adapter_pool) <= engine.settings.lora.max_loaded
    assert engine.scheduler.num_preemptions or "kv_cache_tokens" not in settings


def test_on_triton_adapters_share_a_step(tiny_model, library, ordered_dots):
    options = {
        "platform": triton_platform(),
        "lora": {"max_loaded": 2, "max_rank": 20},
        "prefix_cache": False,
    }
    engine = adapted_engine(tiny_model, library[0], **options)
    jobs = [(PROMPT[:7], params(name, max_tokens=2)) for name in ("patterns", None, "few")]
    apart = [run(engine, [job])[0].choices for job in jobs]
    assert replies(run(engine, jobs)) == apart


def test_kv_is_shared_by_content_in_every_tier(tiny_model, library, tmp_path):
    folder, disk = tmp_path / "adapters", {"disk_path": tmp_path / "kv"}
    for name in ("first", "copy"):
        shutil.copytree(library[0] / "plain", folder / name)
    engine = adapted_engine(tiny_model, folder, offload=disk)
    hits = [alone(engine, PROMPT, name).usage.cached_tokens for name in (None, "first", "copy")]
    assert hits == [0, 0, len(PROMPT) - 1]
    engine.connector.flush()
    del engine

    save_adapter(tiny_model, folder / "first", seed=9)
    engine = adapted_engine(tiny_model, folder, offload=disk)
    assert [alone(engine, PROMPT, name).usage.cached_tokens >= 32 for name in ("first", "copy")] == [
        False,
        True,
    ]


def test_an_activated_lora_shares_the_base_models_kv_before_its_invocation(tiny_model, library):
    engine, prompt = adapted_engine(tiny_model, library[0]), [*PROMPT, *INVOCATION, 9]
    base = alone(engine, prompt, None)
    adapted = alone(engine, prompt, "activated")
    assert adapted.usage.cached_tokens == len(PROMPT)
    assert adapted.choices != base.choices == alone(engine, prompt, None).choices
    assert alone(engine, PROMPT, "activated").choices == alone(engine, PROMPT, None).choices


def test_a_reply_ends_on_the_weights_that_it_began_with(tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path / "a", seed=1)
    quiet = adapted_engine(tiny_model, tmp_path, prefix_cache=False)
    engine = adapted_engine(tiny_model, tmp_path, lora={"max_loaded": 1})
    old = alone(quiet, PROMPT, "a").choices
    completions = dict([submit(engine, PROMPT, params("a"))])
    while not engine.scheduler.running:
        for output in engine.step():
            gather(completions[output.request_id], output)
    engine.scheduler.requeue(engine.scheduler.running[0])

    save_adapter(tiny_model, tmp_path / "a", seed=2)
    completions |= [submit(engine, PROMPT, params("a", priority=-1))]  # which takes the only slot
    drain(engine, completions)

    assert replies(completions.values()) == [old, alone(quiet, PROMPT, "a").choices]
    assert alone(quiet, PROMPT, "a").choices != old


def test_a_waiting_request_takes_the_new_weights_and_caches_under_them(tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path / "a", seed=1)
    engine, quiet = (adapted_engine(tiny_model, tmp_path, prefix_cache=each) for each in (True, False))
    completions, old = dict([submit(engine, PROMPT, params("a"))]), alone(quiet, PROMPT, "a").choices
    shutil.copytree(tmp_path / "a", tmp_path / "old")
    save_adapter(tiny_model, tmp_path / "a", seed=2)
    drain(engine, completions)
    assert replies(completions.values()) == [alone(quiet, PROMPT, "a").choices]
    assert alone(engine, PROMPT, "old").choices == old


def test_a_replacement_is_read_once_and_never_answers_for_a_twin(tiny_model, library, tmp_path, monkeypatch):
    for name in ("twin", "replaced"):
        shutil.copytree(library[0] / "plain", tmp_path / name)
    engine, quiet = adapted_engine(tiny_model, tmp_path), adapted_engine(tiny_model, library[0])
    completions = dict(submit(engine, PROMPT, params("replaced")) for _ in range(5))
    first = engine.prepare("first", [TokenData(PROMPT)], params("twin", priority=-1))
    shutil.copytree(library[0] / "few", tmp_path / "replaced", dirs_exist_ok=True)
    expected = [alone(quiet, PROMPT, name).choices for name in [*["few"] * 5, "plain"]]
    read, names = AdapterLibrary.read, []
    monkeypatch.setattr(AdapterLibrary, "read", lambda own, name: names.append(name) or read(own, name))

    engine.step()
    engine.add(first)
    drain(engine, completions := completions | {"first": Completion(PROMPT, [Reply()])})

    assert replies(completions.values()) == expected
    assert names.count("replaced") <= 2


def test_one_that_is_removed_fails_alone(tiny_model, library, tmp_path):
    shutil.copytree(library[0] / "plain", tmp_path / "a")
    engine = adapted_engine(tiny_model, tmp_path)
    completions = dict(submit(engine, PROMPT, params(name)) for name in ("a", None))
    shutil.rmtree(tmp_path / "a")
    drain(engine, completions)
    removed, base = completions.values()
    assert "adapter_config.json can't be read" in removed.error
    assert len(base.token_ids) == 10


def test_others_go_on_while_one_loads(tiny_model, library, monkeypatch):
    engine, may_load = adapted_engine(tiny_model, library[0]), threading.Event()
    alone(engine, PROMPT, "few")
    completions = dict(submit(engine, PROMPT, params(name)) for name in [*["plain"] * 40, "few"])
    read, (loading, *_, other) = AdapterLibrary.read, completions.values()
    monkeypatch.setattr(AdapterLibrary, "read", lambda *arguments: may_load.wait(60) and read(*arguments))
    for _ in range(12):
        for output in engine.step():
            gather(completions[output.request_id], output)
    assert (len(loading.token_ids), len(other.token_ids)) == (0, 10)
    may_load.set()
    drain(engine, completions)
    assert len(loading.token_ids) == 10


def test_a_steady_load_on_one_adapter_does_not_keep_another_out(tiny_model, library):
    engine = adapted_engine(tiny_model, library[0], lora={"max_loaded": 1})
    alone(engine, PROMPT, "plain")
    completions = dict(submit(engine, PROMPT, params(name)) for name in ("plain", "few"))
    waiting = list(completions.values())[1]
    for _ in range(2000):
        completions |= [submit(engine, PROMPT, params("plain", max_tokens=3))]
        for output in engine.step():
            gather(completions[output.request_id], output)
        if waiting.usage:
            break
    assert waiting.usage


@pytest.mark.parametrize("name", ["none", "../plain", "plain/", ".", "", "a\0b", "x" * 5000, "\ud800"])
def test_a_name_is_never_a_path(tiny_model, library, name):
    with pytest.raises(RequestError, match="adapter: there is none named"):
        submit(adapted_engine(tiny_model, library[0]), PROMPT, params(name))


@pytest.mark.parametrize(
    ("options", "edits", "reason"),
    [
        ({"use_dora": True}, {}, "its use_dora changes more"),
        ({"modules_to_save": ["norm"]}, {}, "its modules_to_save changes more"),
        ({"target_modules": ["lm_head"]}, {}, "it changes lm_head"),
        ({"target_modules": ["embed_tokens"]}, {}, "embed_tokens.lora_embedding_A is no part"),
        ({"r": 65}, {}, "its rank is 65, and the setting lora.max_rank is 64"),
        ({}, {"r": 4}, "has shapes"),
        ({}, {"peft_type": "IA3"}, "its peft_type is 'IA3'"),
        ({}, {"init_lora_weights": "pissa"}, "trained on changed base weights"),
        ({}, {"lora_alpha": "many"}, "adapter_config.json is damaged"),
        ({}, {"use_rslora": "false"}, "use_rslora must be true or false"),
        ({}, {"lora_alpha": 10**400}, "adapter_config.json is damaged"),
        ({}, {"lora_alpha": 1e999}, "aren't finite"),
    ],
)
def test_what_can_not_be_applied_exactly_is_refused_with_the_reason(
    tiny_model, tmp_path, options, edits, reason
):
    save_adapter(tiny_model, tmp_path / "a", **options)
    path = tmp_path / "a" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))
    with pytest.raises(RequestError, match=reason) as refusal:
        submit(adapted_engine(tiny_model, tmp_path), PROMPT, params("a"))
    assert str(tmp_path) not in str(refusal.value)
    assert ("damaged" in str(refusal.value)) == ("damaged" in reason or "use_rslora" in reason)
    with pytest.raises(StartupError, match=reason):
        make_engine(tmp_path / "a")


def test_a_towers_update_is_passed_over_only_if_it_is_zero(tiny_model, library, tmp_path):
    path = shutil.copytree(library[0] / "plain", tmp_path / "a") / "adapter_model.safetensors"
    engine, tensors = adapted_engine(tiny_model, tmp_path), load_file(path)
    module = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
    tensors |= {f"{module}.lora_A.weight": torch.ones(8, 4), f"{module}.lora_B.weight": torch.ones(4, 8)}
    save_file(tensors, path)
    with pytest.raises(RequestError, match=r"it changes model\.vision_tower"):
        submit(engine, PROMPT, params("a"))
    tensors[f"{module}.lora_B.weight"].zero_()
    save_file(tensors, path)
    expected = alone(adapted_engine(tiny_model, library[0]), PROMPT, "plain")
    assert alone(engine, PROMPT, "a").choices == expected.choices


def test_a_truncated_adapter_is_served_once_it_is_whole(tiny_model, library, tmp_path):
    path = shutil.copytree(library[0] / "plain", tmp_path / "a") / "adapter_model.safetensors"
    engine, tensors = adapted_engine(tiny_model, tmp_path), load_file(library[0] / "plain" / path.name)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(RequestError, match=r"adapter_model\.safetensors is cut short"):
        submit(engine, PROMPT, params("a"))
    path.unlink()
    torch.save(tensors, path.with_suffix(".bin"))
    assert (
        alone(engine, PROMPT, "a").choices
        == alone(adapted_engine(tiny_model, library[0]), PROMPT, "plain").choices
    )


def test_an_adapter_is_served_on_the_base_that_it_names(library, mock_hub):
    shutil.copytree(library[0] / "plain", remote := mock_hub.add("owner/adapter"), dirs_exist_ok=True)
    (remote / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert make_engine("owner/adapter").tokenizer.chat_template == "{{ messages[0].content }}!"
    for name in (library[0] / "plain", "owner/adapter"):
        assert_matches_peft(exact_engine(name), library[1]["plain"], None)


def test_settings_that_can_not_work_are_refused(tiny_model, library, tmp_path):
    with pytest.raises(StartupError, match="there is no folder"):
        adapted_engine(tiny_model, tmp_path / "none")
    with pytest.raises(StartupError, match="is one adapter: give the folder above it"):
        adapted_engine(tiny_model, library[0] / "plain")
    with pytest.raises(StartupError, match="need the built-in decoder"):
        adapted_engine(save_tiny_model(tmp_path, "olmo2"), library[0])
