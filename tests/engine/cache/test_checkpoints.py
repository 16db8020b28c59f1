"""A hybrid's prefix cache hits, and changes no bit of a reply."""

import pytest

from radixserve.engine import SamplingParams
from radixserve.engine.cache.kv_cache import PageCopy
from tests.engine.helpers import generate, gpu_style_platform, make_engine, random_prompt, run
from tests.engine.kv_transfer.test_remote import End
from tests.engine.kv_transfer.test_tiers import PROMPT, ask
from tests.engine.models.recent import save_recent_model
from tests.engine.speculation.heads import formats
from tests.engine.test_determinism import JOBS, everything

SYSTEM = {"role": "system", "content": "The quick brown fox jumps over the lazy dog. " * 3}


@pytest.fixture(scope="module", params=["qwen3_5_moe_text", "nemotron_h", "lfm2"])
def model(request, tmp_path_factory):
    return save_recent_model(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.fixture(scope="module")
def alone(model):
    engine = make_engine(model, prefix_cache=False)
    return everything(run(engine, [job])[0] for job in JOBS)


@pytest.mark.parametrize("settings", [{}, {"max_batch_tokens": 13}], ids=str)
def test_in_a_crowd_chunked_forked_and_cached(model, alone, settings):
    engine = make_engine(model, **settings)
    assert everything(run(engine, JOBS)) == alone
    assert everything(again := run(engine, JOBS)) == alone
    assert again[0].usage.cached_tokens == len(JOBS[0][0]) - 1


def test_preempted_with_graphs_and_overlap(model, alone):
    engine = make_engine(model, gpu_style_platform(32), kv_cache_tokens=160)
    assert everything(run(engine, JOBS * 2)) == alone * 2
    assert engine.stats()["preemptions"] > 0


def test_a_slab_is_copied_before_and_after_it_holds_kv(model):
    """One step may copy a state, evict it, and give its memory to a copy of KV. Or the other way round."""
    store = make_engine(model).runner.forward.kv_store
    kv, states, per_slab = store.pools[0].pages, store.states.pages, store.layout.slab_pages
    states[1], kv[3 * per_slab] = 1, 3
    store.copy_pages([PageCopy(1, 1, 2), PageCopy(0, 3 * per_slab, per_slab), PageCopy(1, 1, 4)])
    assert states[2].unique().tolist() == [1]
    assert states[4, 0] == 3


@pytest.mark.parametrize("method", ["draft", "lookahead", "eagle"])
def test_drafted(model, alone, tmp_path, method):
    source = {"draft": model, "eagle": formats.save(tmp_path, *formats.eagle1())}.get(method)
    engine = make_engine(model, speculative={"method": method, "model": source, "adaptive": False})
    assert everything(run(engine, JOBS)) == alone
    assert everything(again := run(engine, JOBS)) == alone
    assert again[0].usage.cached_tokens == len(JOBS[0][0]) - 1
    assert method != "draft" or again[0].usage.accepted_draft_tokens > 20


def test_restored_from_the_host_and_from_disk(model, tmp_path):
    computed = ask(engine := make_engine(model, kv_cache_tokens=256, offload={"host_bytes": 2**24}))
    for seed in range(1, 9):
        ask(engine, random_prompt(200, seed))
    from_host = ask(engine)
    assert engine.stats()["tiers"]["host"]["hits"] > 0
    ask(make_engine(model, offload={"disk_path": tmp_path}))
    from_disk = ask(make_engine(model, offload={"disk_path": tmp_path}))
    assert computed.choices == from_host.choices == from_disk.choices
    assert from_host.usage.cached_tokens == from_disk.usage.cached_tokens == len(PROMPT) - 1


def test_handed_to_another_replica(model):
    sender, receiver = End(model), End(model)
    reply = receiver.take(sender.ship(receiver.missing()))
    assert reply.usage.cached_tokens >= 192
    assert reply.choices == End(model).take({}).choices


def test_a_pin_outlasts_other_prompts(model):
    engine = make_engine(model, kv_cache_tokens=512, pinning={"share": 1})
    run(engine, [(PROMPT[:50], SamplingParams(max_tokens=1, pin_seconds=600))])
    for seed in range(1, 12):
        generate(engine, random_prompt(200, seed), max_tokens=1)
    assert generate(engine, PROMPT[:60]).usage.cached_tokens >= 49


def test_a_chat_hits_up_to_the_last_shared_message(model):
    engine, question = make_engine(model), {"role": "user", "content": "What about the weather?"}

    def count_cached(*messages):
        return generate(engine, engine.tokenizer.render_chat(messages)).usage.cached_tokens

    def length(*messages):
        (text,) = engine.tokenizer.render_chat(messages, add_generation_prompt=False)
        return len(engine.tokenizer.encode(text.text, add_special_tokens=False))

    assert count_cached(SYSTEM, question) == 0
    assert count_cached(SYSTEM, {"role": "user", "content": "Names?"}) >= length(SYSTEM)
    assert count_cached(SYSTEM, question, {"role": "assistant", "content": "Fine."}, question) >= length(
        SYSTEM, question
    )
