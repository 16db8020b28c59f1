import json

from tests.engine.helpers import assert_logits_match, make_engine, random_prompt, triton_platform

TOLERANCE = 2e-4
BUDGET = 24


def exact_engine(folder, backend="cpu", **settings):
    platform = triton_platform(max_batch_tokens=BUDGET) if backend == "triton" else None
    settings = {"kv_dtype": "float32", "max_batch_tokens": BUDGET, "kv_cache_tokens": 512, **settings}
    return make_engine(folder, platform, **settings)


def assert_chunked_and_cached_match(engine, reference):
    """Both prompts outrun the tests' windows and the budget, and they part inside a page."""
    prompt = random_prompt(41)
    assert_logits_match(engine, reference, prompt, TOLERANCE, num_new=2)
    second = assert_logits_match(engine, reference, [*prompt[:35], 3, 4, 5], TOLERANCE, num_new=1)
    assert second.usage.cached_tokens == 35


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(config | changes))
