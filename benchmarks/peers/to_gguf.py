"""Convert a Llama-architecture checkpoint with a byte-level BPE tokenizer to GGUF for the peers.

It runs in the peers' own environment (requirements.txt), which has no torch.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

Kind = gguf.GGMLQuantizationType
FORMATS = {
    "f16": (Kind.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Kind.Q4_0, gguf.LlamaFileType.MOSTLY_Q4_0),
}
K_QUANTS = ("q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k", "iq4_xs")  # which only llama.cpp itself writes


def read_bf16(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a safetensors file's bfloat16 tensors as float32, without needing torch."""
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}; only BF16 checkpoints are handled")
        begin, end = entry["data_offsets"]
        bits = data[start + begin : start + end].view("<u2").astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(entry["shape"])


def interleave_rotary(weight: np.ndarray, heads: int) -> np.ndarray:
    """GGUF pairs adjacent rows for the rotation; transformers pairs a head's two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
    special = {token["content"] for token in spec["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    control, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
    writer.add_token_types([control if token in special else normal for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def find_checkpoint(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(
        snapshot_download(model, allow_patterns=["model*.safetensors", "*config.json", "tokenizer.json"])
    )


def convert(model: str, weight_format: str, output: Path) -> None:
    folder = find_checkpoint(model)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        sys.exit(f"{model}: only Llama-architecture checkpoints without RoPE scaling are handled")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    matrix_kind, file_type = FORMATS[weight_format]

    unfinished = output.with_suffix(".partial")  # an interrupted run must not pass for a finished one
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_file_type(file_type)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in chain.from_iterable(map(read_bf16, sorted(folder.glob("model*.safetensors")))):
        if "q_proj" in name or "k_proj" in name:
            weight = interleave_rotary(weight, heads if "q_proj" in name else kv_heads)
        kind = Kind.F32 if weight.ndim == 1 else matrix_kind
        if kind == Kind.Q4_0 and "embed_tokens" in name:
            kind = Kind.Q8_0  # as llama.cpp's own quantizer does for a tied output head
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(gguf_name, gguf.quantize(weight, kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(output)


def quantize(model: str, weight_format: str, output: Path) -> None:
    import llama_cpp

    exact, unfinished = output.with_suffix(".bf16"), output.with_suffix(".partial")
    convert(model, "bf16", exact)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{weight_format.upper()}"]
    status = llama_cpp.llama_model_quantize(bytes(exact), bytes(unfinished), params)
    exact.unlink()
    if status:
        sys.exit(f"llama.cpp couldn't quantize {model}")
    unfinished.replace(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("weight_format", choices=[*FORMATS, *K_QUANTS])
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    (quantize if options.weight_format in K_QUANTS else convert)(**vars(options))
