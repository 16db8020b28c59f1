"""Real groups of processes, on gloo."""

import os
import signal
from dataclasses import replace
from datetime import timedelta
from functools import partial
from ipaddress import ip_address

import psutil
import pytest
import torch

from radixserve.engine import SamplingParams, StartupError
from radixserve.engine.kv_transfer.connector import describe_layout
from radixserve.engine.types.errors import EngineFailure
from tests.engine.distributed.tensor_parallel.ranks import Followers
from tests.engine.helpers import (
    assert_logits_match,
    generate,
    gpu_style_platform,
    load_reference,
    make_engine,
    random_prompt,
    record_logits,
    run,
    submit,
)
from tests.engine.kv_transfer.test_tiers import PROMPT, ask
from tests.engine.lora.adapters import save_adapter
from tests.engine.lora.test_lora import assert_matches_peft
from tests.engine.models.checks import BUDGET, TOLERANCE, assert_chunked_and_cached_match
from tests.engine.models.quantized_folders import SIZES, awq, gptq
from tests.engine.models.recent import RECENT, save_recent_model
from tests.engine.models.test_families import FAMILIES
from tests.engine.models.test_quantized import quantize
from tests.engine.multimodal.pictures import image_part, noise, user
from tests.engine.speculation.heads import formats
from tests.engine.test_determinism import JOBS, everything
from tests.engine.training.helpers import predictable_model
from tests.tiny_models import save_tiny_model, save_tiny_vision_model

FEW_JOBS = [(prompt, SamplingParams(**vars(params) | {"max_tokens": 16})) for prompt, params in JOBS[:4]]


@pytest.fixture(scope="module")
def followers():
    followers = Followers(3)
    yield followers
    followers.close()


def logits_of(engine, prompt):
    rows = record_logits(engine)
    generate(engine, prompt, max_tokens=3, ignore_eos=True)
    return torch.stack(rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(followers, tmp_path, family):
    save_tiny_model(tmp_path, family, **FAMILIES[family])
    with followers.engine(2, tmp_path, max_batch_tokens=BUDGET) as engine:
        assert_chunked_and_cached_match(engine, load_reference(tmp_path))


@pytest.mark.parametrize("name", list(RECENT)[1:-3])
def test_recent_families_match_transformers(followers, tmp_path, name):
    with followers.engine(2, save_recent_model(tmp_path, name), max_batch_tokens=BUDGET) as engine:
        assert_logits_match(engine, load_reference(tmp_path), random_prompt(41), TOLERANCE)


def test_a_hybrid_with_drafts_forks_and_checkpoints(followers, tmp_path):
    save_recent_model(tmp_path, "granitemoehybrid")
    with followers.engine(2, tmp_path, prefix_cache=False) as engine:
        alone = everything(run(engine, [job])[0] for job in FEW_JOBS)
    with followers.engine(
        2, tmp_path, speculative={"method": "draft", "model": tmp_path, "adaptive": False}
    ) as engine:
        assert [everything(run(engine, FEW_JOBS)) for _ in range(2)] == [alone] * 2


def test_every_rank_replays_graphs(followers, tiny_model):
    with followers.engine(2, tiny_model) as engine:
        expected = everything(run(engine, FEW_JOBS))
    with followers.engine(2, tiny_model, graphs=True) as engine:
        assert everything(run(engine, FEW_JOBS)) == expected
        assert len(engine.runner.forward.graphs) > 0


def test_two_kv_heads_are_replicated_over_four_ranks(followers, tmp_path):
    save_tiny_model(tmp_path, attention_bias=True)
    with followers.engine(4, tmp_path, max_batch_tokens=BUDGET) as engine:
        assert engine.runner.forward.kv_store.pools[0].spec.num_kv_heads == 1
        assert_chunked_and_cached_match(engine, load_reference(tmp_path))


def test_on_the_triton_kernels(followers, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("every rank would take the same GPU")
    save_tiny_model(tmp_path, "gemma3_text", attention_bias=True, **FAMILIES["gemma3_text"])
    with followers.engine(2, tmp_path, triton=True, max_batch_tokens=BUDGET) as engine:
        assert_chunked_and_cached_match(engine, load_reference(tmp_path))


@pytest.mark.parametrize(
    "settings", [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_dtype": "int8"}], ids=str
)
def test_rounding_is_that_of_one_engine(followers, tmp_path, settings):
    """Shards that start on a group's boundary get the same codes. A last bit may still tip an activation."""
    save_tiny_model(tmp_path, intermediate_size=128)
    prompt = random_prompt(20)
    expected = logits_of(make_engine(tmp_path, **{"kv_dtype": "float32", **settings}), prompt)
    with followers.engine(2, tmp_path, **settings) as engine:
        torch.testing.assert_close(logits_of(engine, prompt), expected, atol=0.01, rtol=0)


def test_int8_products_on_shards_that_cut_a_span_are_as_accurate_as_on_one_engine(followers, tmp_path):
    save_tiny_model(tmp_path, intermediate_size=160)
    prompt, settings = random_prompt(20), {"dtype": "int8", "quantization": "int8", "kv_dtype": "float32"}
    exact = logits_of(make_engine(tmp_path, kv_dtype="float32"), prompt)
    error = (logits_of(make_engine(tmp_path, **settings), prompt) - exact).norm()
    with followers.engine(2, tmp_path, **settings) as engine:
        assert (logits_of(engine, prompt) - exact).norm() < 1.5 * error < 0.1 * exact.norm()


def test_with_three_ranks_a_reply_still_depends_on_nothing_else(followers, tmp_path):
    save_tiny_model(
        tmp_path, num_attention_heads=6, num_key_value_heads=3, hidden_size=96, intermediate_size=112
    )
    with followers.engine(3, tmp_path, kv_dtype="float16", prefix_cache=False) as engine:
        alone = everything(run(engine, [job])[0] for job in FEW_JOBS)
    with followers.engine(
        3, tmp_path, replace(gpu_style_platform(29), capture=None), kv_dtype="float16", kv_cache_tokens=128
    ) as engine:
        assert everything(run(engine, FEW_JOBS)) == alone
        assert engine.stats()["preemptions"] > 0


@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft", "medusa", "redrafter", "eagle1", "eagle3"])
def test_speculation_changes_no_reply(followers, tmp_path_factory, tmp_path, method):
    model = predictable_model(tmp_path_factory)
    jobs = [
        (random_prompt(9, seed), SamplingParams(temperature=0, max_tokens=30, logprobs=1))
        for seed in range(3)
    ]
    speculative = {"method": method.rstrip("13"), "adaptive": False}
    if method == "draft":
        speculative["model"] = model
    elif hasattr(formats, method):
        speculative["model"] = formats.save(tmp_path, *getattr(formats, method)())
    with followers.engine(2, model) as engine:
        plain = everything(run(engine, jobs))
    with followers.engine(2, model, speculative=speculative) as engine:
        completions = run(engine, jobs)
    assert everything(completions) == plain
    assert (
        sum(each.usage.accepted_draft_tokens + each.usage.rejected_draft_tokens for each in completions) > 0
    )
    if method in ("lookahead", "draft"):  # the heads are untrained
        assert sum(each.usage.accepted_draft_tokens for each in completions) > 0


def test_images(followers, tmp_path):
    save_tiny_vision_model(tmp_path, "idefics3")
    single = make_engine(tmp_path, kv_dtype="float32")
    prompt = single.tokenizer.render_chat([user(image_part(noise()))])
    with followers.engine(2, tmp_path) as engine:
        torch.testing.assert_close(
            logits_of(engine, prompt), logits_of(single, prompt), atol=TOLERANCE, rtol=0
        )


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mistral"])
def test_every_ranks_kv_comes_back_from_the_host_and_from_disk(followers, tmp_path, model_type):
    """EAGLE's KV is on rank 0 alone: in the target's pool, or for Mistral in a pool of its own."""
    model = save_tiny_model(tmp_path / "model", model_type, head_dim=16, sliding_window=24)
    settings = {"offload": {"disk_path": tmp_path / "kv", "host_bytes": 2**24}, "kv_cache_tokens": 256}
    if model_type != "gemma2":
        settings["speculative"] = {
            "method": "eagle",
            "model": formats.save(tmp_path, *formats.eagle1()),
            "adaptive": False,
        }
    with followers.engine(2, model, **settings) as engine:
        computed = ask(engine)
        ask(engine, random_prompt(240, seed=1))
        from_host = ask(engine)
        assert engine.stats()["tiers"]["host"]["hits"] > 0
    with followers.engine(2, model, **settings) as engine:
        from_disk = ask(engine)
        assert engine.stats()["tiers"]["disk"]["hits"] > 0
        assert describe_layout(engine.settings, engine.runner.forward)["tensor_parallel"] == 2
    assert computed.choices == from_host.choices == from_disk.choices
    assert min(from_host.usage.cached_tokens, from_disk.usage.cached_tokens) > len(PROMPT) - 32


def test_the_ranks_size_their_kv_by_the_one_with_least_memory(followers, tiny_model, monkeypatch):
    monkeypatch.setattr(
        "radixserve.engine.runner.kv_store.kv_budget_bytes",
        lambda _device, _settings, share, _: 2**20 * share,
    )
    with followers.engine(2, tiny_model, kv_cache_tokens=None) as engine:
        kv = engine.stats()["kv"]
        assert 0.95 < kv["total_pages"] * kv["page_bytes"] / 2**19 <= 1  # half of this machine's budget
        assert generate(engine, random_prompt(1500)).token_ids


def test_a_group_listens_on_loopback_only(followers, tiny_model):
    with followers.engine(2, tiny_model):
        for process_id in (os.getpid(), followers.processes[0].pid):
            connections = psutil.Process(process_id).net_connections()
            addresses = [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN]
            assert addresses
            assert all(ip_address(address).is_loopback for address in addresses)


def test_ranks_that_disagree_are_refused(followers, tiny_model):
    group = followers.engine(2, tiny_model, theirs={"page_size": 32}, endings=["EngineFailure"])
    with pytest.raises(StartupError, match="page_size: is 16 on rank 0, but 32 on rank 1"), group:
        pass


def test_an_error_in_the_middle_of_a_step_ends_the_group(followers, tiny_model):
    with followers.engine(2, tiny_model, endings=["EngineFailure"]) as engine:
        engine.runner.forward.model.forward = lambda *_: 1 / 0
        submit(engine, [5, 6], SamplingParams())
        with pytest.raises(EngineFailure, match="ZeroDivisionError"):
            engine.step()


def test_a_stuck_rank_is_given_up_on(followers, tiny_model, monkeypatch):
    stuck = followers.processes[0]
    with followers.engine(2, tiny_model, endings=["EngineFailure"]) as engine:
        monkeypatch.setattr(
            "radixserve.engine.distributed.tensor_parallel.group._STEP_TIMEOUT", timedelta(seconds=0.5)
        )
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
        stuck.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(EngineFailure, match="Timed out"):
                generate(engine, [5, 6])
        finally:
            stuck.send_signal(signal.SIGCONT)


def test_a_rank_that_dies_fails_the_others(followers, tiny_model):
    """It comes last, because it uses up a follower."""
    with followers.engine(4, tiny_model, endings=["EngineFailure", "EngineFailure", ""]) as engine:
        submit(engine, [5, 6], SamplingParams(max_tokens=9, ignore_eos=True))
        engine.step()
        followers.processes[2].kill()
        followers.processes[2].wait()
        with pytest.raises(EngineFailure, match="group broke"):
            engine.step()


@pytest.mark.parametrize("writer", [awq, partial(gptq, desc_act=True)], ids=["AWQ", "GPTQ out of order"])
def test_ranks_divide_codes_and_adapters(followers, tmp_path, writer):
    original = save_tiny_model(tmp_path / "original", **SIZES)
    base = quantize(original, tmp_path / "model", writer)
    reference = save_adapter(original, tmp_path / "adapters" / "a", base=base)
    with followers.engine(
        2, tmp_path / "model", lora={"path": tmp_path / "adapters"}, dtype="float32"
    ) as engine:
        assert_matches_peft(engine, reference, "a", tolerance=1e-2)
