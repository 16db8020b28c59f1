"""The engine as it starts on a GPU, against the CPU and against its own eager steps."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from radixserve.engine import SamplingParams
from radixserve.engine.core.engine import Engine
from radixserve.engine.runner.graphs import GraphCache, cuda_capture
from radixserve.engine.runner.self_check import compile_tiles
from radixserve.engine.scheduler.batch import BatchState
from radixserve.engine.types.settings import OffloadSettings, Settings, SpeculativeSettings
from radixserve.kernels.testing.check import TOKEN_COUNTS
from tests.engine.helpers import (
    assert_logits_match,
    generate,
    gpu_style_platform,
    load_reference,
    random_prompt,
    record_logits,
    run,
    submit,
)
from tests.engine.models.recent import RECENT, save_recent_model
from tests.engine.models.test_families import FAMILIES
from tests.tiny_models import save_tiny_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXACT = {"dtype": "float32", "kv_dtype": "float32"}


def start(model, device="cuda", platform=None, **settings):
    """Builds the settings directly, as a machine with a GPU may lack msgspec."""
    return Engine(Settings(model, device, **{"kv_cache_tokens": 4096, **settings}), platform)


def jobs(**params):
    """They end one by one, so that steps of many sizes come."""
    return [
        (
            random_prompt(length, seed),
            SamplingParams(max_tokens=8 + 4 * seed, ignore_eos=True, seed=seed, **params),
        )
        for seed, length in enumerate((1, 15, 16, 17, 70, 300))
    ]


def tokens(engine, jobs):
    return [completion.token_ids for completion in run(engine, jobs)]


@needs_gpu
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_greedy_text_is_the_cpus(tiny_model, cuda_graphs):
    engine = start(tiny_model, cuda_graphs=cuda_graphs, max_batch_tokens=64, **EXACT)
    # From a thread that has never used the GPU, as in a server.
    with ThreadPoolExecutor(1) as thread:
        actual = thread.submit(tokens, engine, jobs(temperature=0)).result()
    assert actual == tokens(start(tiny_model, "cpu", **EXACT), jobs(temperature=0))
    graphs = engine.runner.forward.graphs
    assert (len(graphs) > 3 and not graphs.failures) if cuda_graphs else graphs is None


@needs_gpu
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES | RECENT)
def test_each_family_has_transformers_logits_in_graphs(tmp_path, family):
    if family in RECENT:
        save_recent_model(tmp_path, family)
    else:
        save_tiny_model(tmp_path, family, **FAMILIES[family])
    engine = start(str(tmp_path), dtype="float16")
    tolerance = 0.12 if family == "qwen3_next" else 0.05  # float16 costs it 0.08, in the interpreter too
    assert_logits_match(engine, load_reference(tmp_path), random_prompt(41), tolerance, num_new=6)
    assert len(engine.runner.forward.graphs) > 0
    assert not engine.runner.forward.graphs.failures


@needs_gpu
def test_deterministic_text_survives_batching_chunking_and_preemption(tiny_model):
    sampled = jobs(temperature=1.0, top_k=50, top_p=0.9)
    alone = start(tiny_model, deterministic=True, cuda_graphs=False, prefix_cache=False)
    crowded = start(tiny_model, deterministic=True, max_batch_tokens=48, kv_cache_tokens=336)
    longer = [(random_prompt(90, seed), replace(sampled[0][1], max_tokens=60)) for seed in (7, 8, 9)]
    assert tokens(crowded, longer + sampled) == [tokens(alone, [job])[0] for job in longer + sampled]
    assert crowded.stats()["preemptions"]


@needs_gpu
@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft"])
def test_speculation_changes_no_token(tiny_model, method):
    options = SpeculativeSettings(method, tiny_model if method == "draft" else None, adaptive=False)
    repeating = [(prompt * 2, params) for prompt, params in jobs(temperature=0)]
    completions = run(start(tiny_model, deterministic=True, speculative=options), repeating)
    assert [each.token_ids for each in completions] == tokens(
        start(tiny_model, deterministic=True), repeating
    )
    assert any(each.usage.accepted_draft_tokens + each.usage.rejected_draft_tokens for each in completions)


@needs_gpu
def test_a_prefix_comes_back_from_the_host_unchanged(tiny_model):
    engine = start(tiny_model, deterministic=True, kv_cache_tokens=256, offload=OffloadSettings(2**24))
    first = generate(engine, random_prompt(150))
    for seed in (1, 2):
        generate(engine, random_prompt(220, seed))
    engine.connector.flush()
    again = generate(engine, random_prompt(150))
    assert again.usage.cached_tokens >= 144
    assert again.token_ids == first.token_ids


@needs_gpu
def test_a_small_models_long_steps_are_recorded_unless_they_need_padding(tiny_model):
    recorded = start(tiny_model, deterministic=True, max_batch_tokens=1536, kv_cache_tokens=8192)
    prompts = [(random_prompt(256, seed), SamplingParams(max_tokens=1, temperature=0)) for seed in range(18)]
    assert tokens(recorded, prompts) == tokens(
        start(tiny_model, deterministic=True, cuda_graphs=False), prompts
    )
    graphs = recorded.runner.forward.graphs
    assert [shape.num_tokens for shape in graphs._graphs if shape.num_tokens > 1024] == [1536]
    tokens(recorded, [(random_prompt(220, seed), prompts[0][1]) for seed in range(30, 35)])
    assert {shape.num_tokens for shape in graphs._seen if shape.num_tokens > 1024} == {1536}


@needs_gpu
def test_no_step_waits_for_the_device(tiny_model):
    engine = start(tiny_model, max_batch_tokens=64)
    for prompt, params in jobs(temperature=1.0, top_p=0.9, logprobs=2, logit_bias={5: 1.0}):
        submit(engine, prompt, params)
    torch.cuda.set_sync_debug_mode("error")
    try:
        while engine.has_work:
            assert not [output.error for output in engine.step() if output.error]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not engine.runner.forward.graphs.failures


@needs_gpu
def test_graphs_outlive_evictions_and_a_failed_recording():
    weight, capture = torch.randn(4096, 64, device="cuda"), cuda_capture()
    for _ in range(2):  # the second cache finds every graph of the first one gone
        graphs = GraphCache(lambda shape, inputs: inputs @ weight, capture, capacity=2)
        for size in (1, 1, 2, 2, 4, 4, 2, 1, 1, 2):
            inputs = torch.randn(size, 4096, device="cuda")
            actual = graphs.run(BatchState(0, size, size, 256), inputs)
            torch.testing.assert_close(actual, inputs @ weight, atol=1e-3, rtol=0)
            torch.cuda.empty_cache()
        assert not graphs.failures
        del graphs, actual
        with pytest.raises(ZeroDivisionError):
            capture(lambda: (weight * 2, 1 / 0))
        assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_recording_that_fails_while_serving_costs_no_request_and_no_other_graph(tiny_model, caplog):
    attempts = []

    def capture(forward):
        attempts.append(forward)
        if len(attempts) == 1:
            raise torch.OutOfMemoryError("no room")
        return forward

    engine = start(tiny_model, "cpu", replace(gpu_style_platform(), capture=capture))
    assert tokens(engine, jobs(temperature=0)) == tokens(start(tiny_model, "cpu"), jobs(temperature=0))
    graphs = engine.runner.forward.graphs
    assert (len(graphs.failures), len(graphs)) == (1, len(attempts) - 1)
    assert len(graphs) > 0
    assert "no room" in caplog.text


@pytest.mark.parametrize(("context", "num_rows"), [(512, 1 + sum(TOKEN_COUNTS)), (2, 3)])
def test_every_tile_that_fits_the_context_runs_at_start(tiny_model, context, num_rows):
    engine = start(tiny_model, "cpu", gpu_style_platform(), max_model_len=context)
    rows = record_logits(engine)
    compile_tiles(engine.runner.forward, context)
    assert len(rows) == num_rows
