"""Tiny random encoders and encoder-decoders, in sizes that are no powers of two."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers.processors import TemplateProcessing

from tests.tiny_models import byte_level_tokenizer

_BERT = {"hidden_size": 72, "num_attention_heads": 3, "num_hidden_layers": 3, "max_position_embeddings": 200}
_BART = {
    "d_model": 72,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_ffn_dim": 100,
    "decoder_ffn_dim": 88,
}
_BART |= {"encoder_attention_heads": 3, "decoder_attention_heads": 3, "decoder_start_token_id": 2}
_T5 = {"d_model": 72, "d_kv": 20, "num_heads": 3, "d_ff": 100, "num_layers": 2, "num_decoder_layers": 3}
_T5 |= {"decoder_start_token_id": 1, "relative_attention_max_distance": 40}
ENCODERS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet"), _BERT | {"intermediate_size": 100}),
    "distilbert": _BERT | {"hidden_dim": 100},
    "modernbert": _BERT | {"intermediate_size": 100, "local_attention": 24, "classifier_pooling": "mean"},
}
ENCODER_DECODERS = {
    "t5": _T5,
    "t5 gated": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": _BART | {"max_position_embeddings": 200, "scale_embedding": True, "forced_eos_token_id": None},
}
CONFIGS = ENCODERS | ENCODER_DECODERS
CONFIGS["qwen3"] = _BERT | {"intermediate_size": 100, "num_key_value_heads": 1, "head_dim": 24}


def save_model(folder, name, auto_class="AutoModel", generation=None, **fields):
    """Gives transformers' model."""
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="a $A b", pair="a $A b $B:1 b:1", special_tokens=[("a", 0), ("b", 2)]
    )
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name.split()[0], **ids | CONFIGS[name] | fields)
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.03 if name.startswith("t5") else 0.15)
    if generation:
        model.generation_config.update(**generation)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name == "bert":
        path = folder / "tokenizer_config.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"model_input_names": ["input_ids", "token_type_ids"]})
        )
    return model


def add_modules(folder, pooling, dense=None, normalize=True, **general):
    kinds = ["Transformer", "Pooling", *["Dense"] * bool(dense), *["Normalize"] * normalize]
    modules = [{"type": f"models.{kind}", "path": f"{i}_{kind}" if i else ""} for i, kind in enumerate(kinds)]
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": pooling,
        "config_sentence_transformers.json": general,
    }
    if dense:
        files["2_Dense/config.json"] = {"in_features": dense.in_features, "out_features": dense.out_features}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    if dense:
        save_file(
            {f"linear.{k}": v for k, v in dense.state_dict().items()}, folder / "2_Dense/model.safetensors"
        )
