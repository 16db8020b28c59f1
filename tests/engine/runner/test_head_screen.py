import pytest

from radixserve.engine import SamplingParams
from radixserve.engine.runner import head_screen
from radixserve.engine.runner.platform import choose_platform
from radixserve.engine.types.settings import Settings
from radixserve.handler.cli.doctor_memory import _fixed_bytes
from radixserve.handler.cli.model_size import ModelSize
from radixserve.kernels.cpu.backend import CpuBackend
from tests.engine.helpers import drain, make_engine, random_prompt, replies, submit
from tests.engine.models.gguf.files import Kind, extract, quantizing, rewrite
from tests.tiny_models import save_tiny_model

GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 5, "seed": 3}


@pytest.fixture
def screened_rows(monkeypatch):
    """Tiny heads get a copy too. Fills with the number of rows of each call that isn't a replay."""
    counts, compute = [], CpuBackend._screened_logits

    def counted(backend, screen, x):
        counts.append(len(x))
        return compute(backend, screen, x)

    monkeypatch.setattr(head_screen, "_LEAST_BYTES", 0)
    monkeypatch.setattr(CpuBackend, "_screened_logits", counted)
    return counts


def copy_bytes_by_doctor(model, **values):
    def fixed_bytes(**limit):
        settings = Settings(str(model), "cpu", **values, **limit)
        return _fixed_bytes(ModelSize(settings), choose_platform(settings, None))

    return fixed_bytes() - fixed_bytes(max_head_screen_bytes=0)


def complete(engine, crowd):
    completions = dict(
        submit(engine, random_prompt(9 + n, n), SamplingParams(max_tokens=40, ignore_eos=True, **params))
        for n, params in enumerate(crowd)
    )
    drain(engine, completions, seconds=10)
    return replies(completions.values())


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {}, {}),
        ("granite", {"logits_scaling": 6.0}, {}),
        ("llama", {}, {"quantization": "int8"}),
        ("llama", {}, {"quantization": "int8", "dtype": "int8"}),
    ],
)
def test_replies_are_those_of_the_whole_head(tmp_path, screened_rows, family, config, settings):
    model = save_tiny_model(tmp_path, family, **config)
    screened, whole = make_engine(model, **settings), make_engine(model, max_head_screen_bytes=0, **settings)
    for crowd, expected_rows in [
        ([GREEDY], {1}),
        ([GREEDY] * 2, {2}),
        ([GREEDY] * 3, set() if settings else {3}),
        ([GREEDY, SAMPLED], set()),
        ([GREEDY | {"logprobs": 5}], set()),
        ([GREEDY | {"repetition_penalty": 3.0}], set()),
    ]:
        screened_rows.clear()
        assert complete(screened, crowd) == complete(whole, crowd)
        assert set(screened_rows) == expected_rows


@pytest.mark.parametrize(("kind", "expected_rows"), [(Kind.Q8_0, {1, 2}), (Kind.Q4_0, set())])
def test_a_gguf_head_of_8_bits_is_screened(tmp_path, screened_rows, kind, expected_rows):
    file = rewrite(extract(tmp_path) / "llama.gguf", tmp_path / "small.gguf", quantizing(lambda _: kind))
    screened, whole = make_engine(file), make_engine(file, max_head_screen_bytes=0)
    screened_rows.clear()
    for count in (1, 2, 3):
        assert complete(screened, [GREEDY] * count) == complete(whole, [GREEDY] * count)
    assert set(screened_rows) == expected_rows
    assert bool(copy_bytes_by_doctor(file)) == bool(expected_rows)


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 30.0}, {}),
        ("granite", {"logits_scaling": -6.0}, {}),
        ("llama", {}, {"quantization": "int4"}),
        ("llama", {}, {"max_head_screen_bytes": 1000}),
    ],
)
def test_who_gets_no_copy(tmp_path, screened_rows, family, config, settings):
    complete(make_engine(save_tiny_model(tmp_path, family, **config), **settings), [GREEDY])
    assert screened_rows == []


@pytest.mark.parametrize(("tensor_parallel", "expected"), [(1, 49152 * 378), (3, 0)])
def test_doctor_counts_the_copy(real_model, tensor_parallel, expected):
    assert copy_bytes_by_doctor(real_model, tensor_parallel=tensor_parallel) == expected
