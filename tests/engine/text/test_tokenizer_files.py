import json

import pytest
import sentencepiece
from tokenizers import Regex, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import AutoConfig, PreTrainedTokenizerFast

from radixserve.engine import StartupError
from radixserve.engine.text.tokenizer import Tokenizer
from tests.tiny_models import CORPUS, byte_level_tokenizer


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "gemma2", "gpt2", "granite"])
@pytest.mark.parametrize("has_settings", [False, True])
def test_a_folder_with_no_vocabulary_is_refused(tmp_path, model_type, has_settings):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    if has_settings:
        added = {str(index): {"content": f"<{index}>", "special": True} for index in range(20)}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    with pytest.raises(StartupError, match="has no tokenizer files"):
        Tokenizer(tmp_path, 512)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "vocab.txt"])
def test_so_is_one_whose_vocabulary_cannot_be_read(tmp_path, name):
    AutoConfig.for_model("qwen2").save_pretrained(tmp_path)
    (tmp_path / name).write_text("version https://git-lfs")
    with pytest.raises(StartupError, match="can't load a fast tokenizer"):
        Tokenizer(tmp_path, 512)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_sentencepiece_model_alone(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "minloglevel": 2,
    }
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=file, vocab_size=400, **options
        )
    makers = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokenizer, text = Tokenizer(tmp_path, 512), "The fox tells the dog: привет"
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    assert token_ids == makers.encode(text)
    assert tokenizer.join_bytes(token_ids).decode().lstrip() == text


@pytest.mark.parametrize(
    ("model_type", "begins_with_special_tokens", "pieces"),
    [("mistral", True, ["1", "2"]), ("mistral", False, ["12"]), ("llama", True, ["12"])],
    ids=["Mistral's own", "borrowed from Llama 3", "another family"],
)
def test_mistrals_tokenizer_splits_text_as_its_makers_do(
    tmp_path, model_type, begins_with_special_tokens, pieces
):
    """Mistral's rule takes digits one by one, and the rule that its files were given takes up to three."""
    ordinary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", *(f"w{n}" for n in range(100_000))]
    tokens = ["<unk>", *ordinary] if begins_with_special_tokens else [*ordinary, "<unk>"]
    backend = Backend(models.BPE({token: index for index, token in enumerate(tokens)}, [("1", "2")]))
    split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}|\P{N}+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": model_type, "transformers_version": "4.50.0"})
    )
    assert [tokens[each] for each in Tokenizer(tmp_path, len(tokens)).encode("12")] == pieces


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_the_vocabulary_is_held_only_by_the_backend(tmp_path, name):
    original, text = byte_level_tokenizer(), "The fox tells the dog"
    original.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    tokenizer = Tokenizer(tmp_path, 512)
    tables = [each for each in vars(tokenizer.pretrained).values() if isinstance(each, dict | list)]
    assert max(map(len, tables)) < 50
    assert tokenizer.encode(text) == original.encode(text)
    assert original.get_vocab().items() <= tokenizer.pretrained.get_vocab().items()
