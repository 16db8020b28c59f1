"""A request that is moved to another engine after any step gives the same reply."""

import itertools

import pytest

from radixserve.engine import Grammar, SamplingParams
from radixserve.engine.distributed.replicas.transcript import Transcript
from radixserve.engine.llm import Completion, Reply, gather
from radixserve.engine.types.data import TextData
from tests.engine.helpers import gpu_style_platform, make_engine, run

PROMPT = "The quick brown fox"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["the dog", "the fox"]}, "items": {"type": "string", "maxLength": 6}},
    "required": ["name", "items"],
    "additionalProperties": False,
}
# Every letter may begin one of these, so text and logprobs are often held back.
STOPS = [f"{letter}\0" for letter in "abcdefghijklmnopqrstuvwxyz "]
CASES = {
    "sampled": {},
    "penalties": {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "min_tokens": 10},
    "held logprobs": {"logprobs": 2, "prompt_logprobs": 1, "stop": STOPS},
    "choices that end apart": {"n": 5, "stop": ["e", "t"], "logprobs": 0},
    "grammar": {"grammar": Grammar("json_schema", SCHEMA), "n": 3, "max_tokens": 60},
    "prompt alone": {"max_tokens": 0, "n": 5, "prompt_logprobs": 0},
}


@pytest.fixture(scope="module")
def engines(tiny_model):
    small = {"kv_cache_tokens": 2048, "max_running": 4}
    return make_engine(tiny_model, **small), make_engine(tiny_model, gpu_style_platform(), **small)


def run_moving(engines, params, steps_per_engine):
    request = engines[0].prepare("moved", [TextData(PROMPT)], params)
    transcript, completion = Transcript(request), Completion([], [Reply() for _ in range(params.n)])
    for engine, num_steps in zip(itertools.cycle(engines), steps_per_engine):
        engine.add(engine.builder.adopt(transcript.remainder()))
        for _ in range(num_steps):
            for output in engine.step():
                transcript.record(output)
                gather(completion, output)
        engine.cancel("moved")
        if completion.usage:
            return completion
    raise AssertionError("it never ended")


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_the_same_wherever_it_is_resumed(engines, case):
    params = SamplingParams(**{"max_tokens": 24, "seed": 5, "temperature": 1.5, **CASES[case]})
    (expected,) = run(engines[0], [(PROMPT, params)])
    for cut in range(1, 24):
        moved = run_moving(engines, params, [cut, 3, 1, 200])
        assert moved.choices == expected.choices
        assert moved.prompt_logprobs == expected.prompt_logprobs
        assert moved.usage.completion_tokens == expected.usage.completion_tokens


def test_an_unseeded_request_keeps_the_seed_that_it_was_given(engines):
    request = engines[0].prepare("unseeded", [TextData(PROMPT)], SamplingParams())
    assert Transcript(request).remainder().seed == request.seed is not None
