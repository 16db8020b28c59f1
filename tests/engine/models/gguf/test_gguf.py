import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from radixserve.engine import SamplingParams, StartupError
from radixserve.engine.models.checkpoint import locate
from radixserve.engine.models.gguf.blocks import BLOCK_TYPES
from radixserve.kernels.formats.codes import dequantize
from tests.engine.helpers import generate, make_engine, record_logits, reference_logits
from tests.engine.lora.adapters import save_adapter
from tests.engine.models.checks import exact_engine
from tests.engine.models.gguf.converted import NAMES, PROMPT, save_original
from tests.engine.models.gguf.files import Kind, extract, quantizing, rewrite
from tests.tiny_models import CHAT_TEMPLATE, CORPUS, byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return extract(tmp_path_factory.mktemp("converted"))


@pytest.fixture
def llama(converted):
    return converted / "llama.gguf"


def last_logits(model, backend="cpu", **settings):
    engine = exact_engine(model, backend, dtype="float32", max_model_len=64, **settings)
    rows = record_logits(engine)
    generate(engine, PROMPT, max_tokens=1)
    return rows[0]


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_have_the_values_that_the_gguf_package_gives(name):
    size, num_bytes = gguf.GGML_QUANT_SIZES[Kind[name]]
    data = np.random.default_rng(0).integers(256, size=(7, 512 // size * num_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):  # random bytes make some scales infinite
        expected = torch.from_numpy(gguf.dequantize(data, Kind[name]))
    kind = BLOCK_TYPES[name]
    values = dequantize(kind.format, kind.read(torch.from_numpy(data)))
    torch.testing.assert_close(values, expected, atol=0, rtol=0, equal_nan=True)
    assert kind.format.bytes_per_weight < 1.07 * num_bytes / size or name == "Q2_K"


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_file_gives_the_logits_of_its_original(converted, name):
    expected, logits = (
        load_file(converted / "logits.safetensors")[name],
        last_logits(converted / f"{name}.gguf"),
    )
    # The converter cuts Gemma's vocabulary down to its tokenizer's.
    torch.testing.assert_close(
        logits, expected[: len(logits)] if "gemma" in name else expected, atol=3e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["llama", "granitemoehybrid", "nemotron_h", "qwen3"])
def test_an_adapter_of_the_original_finds_queries_and_keys_in_their_order(converted, tmp_path, name):
    """Without RoPE, nothing else would show a wrong order."""
    base, targets = save_original(tmp_path / "original", name), ["q_proj", "k_proj"]
    adapted = save_adapter(None, tmp_path / "adapters" / "a", base=base, target_modules=targets)
    settings = {"dtype": "float32", "max_model_len": 64, "lora": {"path": tmp_path / "adapters"}}
    rows = record_logits(engine := exact_engine(converted / f"{name}.gguf", **settings))
    generate(engine, PROMPT, max_tokens=1, adapter="a")
    torch.testing.assert_close(rows[0], reference_logits(adapted, PROMPT)[-1], atol=3e-4, rtol=0)


def _mixed(name):
    return Kind.MXFP4 if "exps" in name else Kind.Q8_0 if "attn_v" in name or "embd" in name else Kind.Q5_0


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "cpu") for name in NAMES), ("qwen3_5_moe_text", "triton")]
)
@pytest.mark.slow_in_interpreter
def test_a_quantized_file_gives_the_logits_of_its_values(converted, tmp_path, name, backend):
    codes, floats = (
        rewrite(converted / f"{name}.gguf", tmp_path / f"{and_back}.gguf", quantizing(_mixed, and_back))
        for and_back in (False, True)
    )
    torch.testing.assert_close(last_logits(codes, backend), last_logits(floats), atol=1e-2, rtol=0)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16])
def test_sixteen_bit_floats(llama, tmp_path, kind):
    narrow = rewrite(llama, tmp_path / "narrow.gguf", quantizing(lambda _: kind))
    torch.testing.assert_close(last_logits(narrow), last_logits(llama), atol=1e-4, rtol=0)


def test_a_split_file_is_read_from_any_part_or_from_its_folder(llama, tmp_path):
    rewrite(llama, tmp_path / "model.gguf", split_max_tensors=9)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    assert torch.equal(last_logits(parts[1]), last_logits(llama))
    assert locate(str(tmp_path)) == locate(str(parts[0]))
    parts[2].unlink()
    with pytest.raises(StartupError, match=parts[2].name):
        locate(str(parts[0]))


def test_a_byte_level_tokenizer_and_its_template(llama):
    tokenizer, original = make_engine(llama).tokenizer, byte_level_tokenizer()
    assert tokenizer.chat_template == CHAT_TEMPLATE
    for text in [*CORPUS, "a</s> b"]:
        assert tokenizer.encode(text) == original.encode(text)
        assert tokenizer.decode(tokenizer.encode(text, False)) == text


def test_sentencepiece_merges_follow_from_the_scores(llama, tmp_path):
    original = sentencepiece_tokenizer()
    tokens = original.convert_ids_to_tokens(range(len(original)))
    fields = {
        "model": "llama",
        "tokens": tokens,
        "scores": [-float(index) for index in range(len(tokens))],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * (len(tokens) - 259)],
        "merges": None,
    }
    fields = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    path = rewrite(llama, tmp_path / "spm.gguf", fields=fields)
    tokenizer = make_engine(path).tokenizer
    for text in [*CORPUS, "  the fox</s>the"]:
        assert tokenizer.encode(text) == original.encode(text)
    phi3 = make_engine(rewrite(llama.with_name("phi3.gguf"), tmp_path / "phi3.gguf", fields=fields)).tokenizer
    assert phi3.encode("the</s>\nfox") == original.encode("the</s>fox")


def test_a_layer_for_multi_token_prediction_drafts(converted, tmp_path):
    source, size = converted / "qwen3_5_text.gguf", 64
    own = {each.name: np.array(each.data) for each in gguf.GGUFReader(source).tensors}
    head = {name.replace("blk.1.", "blk.3."): values for name, values in own.items() if "blk.1." in name}
    head["blk.3.nextn.eh_proj.weight"] = np.eye(size, 2 * size, dtype=np.float32)
    head |= {
        f"blk.3.nextn.{name}.weight": own["output_norm.weight"]
        for name in ("enorm", "hnorm", "shared_head_norm")
    }
    path = rewrite(
        source,
        tmp_path / "mtp.gguf",
        fields={"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1},
        added=head,
    )
    drafted = generate(make_engine(path, speculative={"method": "mtp", "adaptive": False}), PROMPT)
    assert drafted.choices == generate(make_engine(source), PROMPT).choices
    assert drafted.usage.rejected_draft_tokens > 0


def test_the_files_sampling_defaults_and_endings_apply(llama, tmp_path):
    fields = {"general.sampling.top_k": 7, "tokenizer.ggml.eot_token_id": 9}
    engine = make_engine(rewrite(llama, tmp_path / "own.gguf", fields=fields))
    request = engine.prepare("a", *engine.builder.trivial_request()[:1], SamplingParams())
    assert (request.params.top_k, request.ending_token_ids) == (7, {2, 9})


def test_a_replaced_file_is_read_again(converted, tmp_path):
    path = shutil.copy(converted / "llama.gguf", tmp_path / "model.gguf")
    before = last_logits(path)
    shutil.copy(converted / "qwen2.gguf", path)
    assert not torch.equal(last_logits(path), before)


@pytest.mark.parametrize("size", [0, 3, 40, 9000, -4000])
def test_a_truncated_file_is_named(llama, tmp_path, size):
    (path := tmp_path / "short.gguf").write_bytes(llama.read_bytes()[:size])
    with pytest.raises(StartupError, match=r"short\.gguf.*cut short"):
        make_engine(path)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"general.architecture": "rwkv7"}, "its architecture is 'rwkv7'"),
        ({"general.type": "adapter"}, "its type is 'adapter'"),
        ({"tokenizer.ggml.pre": "viking"}, "its pre-tokenizer is 'viking'"),
        ({"tokenizer.ggml.model": "rwkv"}, "its tokenizer is 'rwkv'"),
        ({"llama.block_count": None}, "lacks the key block_count"),
        ({"llama.block_count": "two"}, "its metadata is damaged"),
        ({"llama.attention.clamp_kqv": 8.0}, r"llama\.attention\.clamp_kqv isn't followed"),
        ({"llama.rope.dimension_count": 8}, r"llama\.rope\.dimension_count isn't followed"),
        ({"llama.pooling_type": 1}, "a model for embeddings"),
    ],
)
def test_what_we_lack_is_refused_by_name(llama, tmp_path, fields, reason):
    with pytest.raises(StartupError, match=rf"odd\.gguf: .*{reason}"):
        make_engine(rewrite(llama, tmp_path / "odd.gguf", fields=fields))


def test_a_type_that_we_lack_is_refused_by_name(llama, tmp_path):
    def change(name, values):
        return (values.astype(np.float64), Kind.F64) if name == "output.weight" else (values, Kind.F32)

    with pytest.raises(StartupError, match=r"odd\.gguf: output\.weight is F64"):
        make_engine(rewrite(llama, tmp_path / "odd.gguf", change))


def test_a_type_is_picked_from_a_hub_repository(llama, mock_hub):
    repository = mock_hub.add("owner/model-GGUF")
    (repository / "Q8_0").mkdir()
    rewrite(llama, repository / "Q8_0" / "model-q8_0.gguf", split_max_tensors=12)
    for name in ("model-BF16.gguf", "model-F16.gguf", "mmproj-F16.gguf"):
        shutil.copy(llama, repository / name)

    assert torch.equal(last_logits("owner/model-GGUF:Q8_0"), last_logits("owner/model-GGUF:f16"))
    assert len(mock_hub.downloads) == 3
    with pytest.raises(StartupError, match=r"no GGUF file for Q2_K; it has: .*model-F16\.gguf"):
        locate("owner/model-GGUF:Q2_K")
    with pytest.raises(StartupError, match="name one of its GGUF files"):
        locate("owner/model-GGUF")
    mock_hub.folders.clear()
    assert locate("owner/model-GGUF:Q8_0").is_dir()
