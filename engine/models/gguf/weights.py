"""A GGUF file's tensors, with the names and the order that transformers' checkpoint of the model has."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixserve.engine.models.gguf.blocks import BLOCK_TYPES
from radixserve.engine.models.gguf.folder import INDEX_VERSION, ROPE_TABLES
from radixserve.engine.models.gguf.names import find_names
from radixserve.engine.models.tensor_files import FLOAT_TYPES
from radixserve.engine.models.weights import Checkpoint, Shapes, check_shape
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.formats.rows import Quantized, as_floats, concatenate

# These store each pair that RoPE turns side by side. So does Nemotron-H without RoPE, as adapters show.
_PAIRED = ("llama", "mistral3", "granite", "granitemoe", "granitehybrid", "nemotron_h", "nemotron_h_moe")
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


class Entry(NamedTuple):
    file: str
    offset: int
    size: int
    kind: str
    shape: list[int]


def read_entries(folder: Path, index: Mapping[str, Any]) -> dict[str, Entry]:
    """Checked to be of types that we have, and to lie within their files."""
    if index.get("version") != INDEX_VERSION:
        raise StartupError(
            f"the GGUF index in {folder} has version {index.get('version')}: upgrade radixserve"
        )
    entries = {name: Entry(*each) for name, each in index["tensors"].items() if name not in ROPE_TABLES}
    for name, entry in entries.items():
        path = folder / entry.file
        if entry.kind not in BLOCK_TYPES | FLOAT_TYPES:
            kinds = ", ".join(FLOAT_TYPES | BLOCK_TYPES)
            raise StartupError(
                f"unsupported model {path.resolve()}: {name} is {entry.kind}, and not one of {kinds}"
            )
        if entry.offset + entry.size > path.stat().st_size:
            raise StartupError(f"can't read {path.resolve()}: it is cut short, before the end of {name}")
    return entries


class GgufWeights(Checkpoint):
    """A tensor stays mapped only while it lives, so loading never holds a second copy of a model."""

    def __init__(self, folder: Path, index: Mapping[str, Any], config: Any) -> None:
        self._folder, self._config, self._architecture = folder, config, index["architecture"]
        self._entries = read_entries(folder, index)
        self._find = find_names(self._architecture, self._entries)
        # Layers past the config's are for multi-token prediction.
        numbers = {name: int(name.split(".")[1]) for name in self._entries if name.startswith("blk.")}
        self.unread = {name for name in self._entries if numbers.get(name, 0) < config.num_hidden_layers}

    def __contains__(self, name: str) -> bool:
        return bool(self._find(name))

    def read_matrices(self, shapes: Shapes, transposed: bool = False) -> dict[str, Any]:
        """A GGUF file stores none transposed."""
        load = cache(self._load)
        tensors = {name: self._restore(name, shape, load) for name, shape in shapes.items()}
        for name, tensor in tensors.items():
            check_shape(name, tensor.shape, shapes[name])
        return tensors

    def _load(self, name: str) -> Any:
        entry = self._entries[name]
        self.unread.discard(name)
        data = torch.from_numpy(np.memmap(self._folder / entry.file, np.uint8, "c", entry.offset, entry.size))
        if entry.kind in FLOAT_TYPES:
            return data.view(FLOAT_TYPES[entry.kind]).view(entry.shape)
        kind, shape = BLOCK_TYPES[entry.kind], entry.shape if len(entry.shape) > 1 else [1, *entry.shape]
        by_row = data.view(*shape[:-1], -1).flatten(0, -2)
        return Quantized.of(shape, kind.format, lambda rows: kind.read(by_row[rows]))

    def _restore(self, name: str, shape: tuple[int, ...], load: Callable[[str], Any]) -> Any:
        """Undo what llama.cpp's converter did."""
        if not (sources := self._find(name)):
            raise StartupError(f"the GGUF file has no tensor for {name}")
        parts, module = (
            list(map(load, sources)),
            name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2],
        )
        if module == "kv_b_proj" and len(parts) == 2:
            return torch.cat([as_floats(parts[0]).mT, as_floats(parts[1])], 1).flatten(0, 1)
        if expert := _EXPERT.search(name):
            parts = [part[int(expert[1])] for part in parts]
        tensor = (
            _interleave(parts)
            if "gate_up_proj" in module and self._architecture == "gpt-oss"
            else concatenate(parts)
        )
        if (len(shape) == 1 or module in ("conv", "conv1d") or shape[0] == 1) and np.prod(
            tensor.shape
        ) == np.prod(shape):
            tensor = as_floats(tensor).reshape(shape)
        if module == "A_log":
            tensor = tensor.float().neg().log()
        elif (
            self._architecture in _NORMS_PLUS_ONE
            and name.endswith("norm.weight")
            and ".linear_attn." not in name
        ):
            tensor = tensor.float() - 1
        if ".linear_attn." in name:
            return self._restore_delta_net(name, module, tensor)
        if sources[0].endswith(("attn_qkv.weight", "attn_qkv.bias")) and module != "qkv_proj":
            counts = self._config.num_attention_heads, *[self._config.num_key_value_heads] * 2
            sizes = [count * self._config.head_dim for count in counts[1:]]
            tensor = tensor.split([len(tensor) - sum(sizes), *sizes])["qkv".index(module[0])]
        if self._architecture in _PAIRED and module in ("q_proj", "k_proj"):
            return tensor[torch.arange(len(tensor)).view(-1, self._config.head_dim // 2, 2).mT.flatten()]
        return tensor

    def _restore_delta_net(self, name: str, module: str, tensor: Any) -> Any:
        config = self._config
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        width, is_next = heads * config.linear_value_head_dim, self._architecture == "qwen3next"
        if module in ("in_proj_a", "in_proj_b") and len(tensor) == 2 * heads:  # the two are stored as one
            by_kind = (
                torch.arange(2 * heads).view(key_heads, 2, -1).transpose(0, 1)
                if is_next
                else torch.arange(2 * heads)
            )
            tensor = tensor[by_kind.reshape(2, -1)[int(module == "in_proj_a")]]
        elif module in ("in_proj_qkv", "in_proj_z") and "attn_qkv_gate" in self._find(name)[0]:
            tensor = tensor[-width:] if module == "in_proj_z" else tensor[:-width]
        if is_next or heads == key_heads or module == "norm":
            return tensor
        # The value heads of one key head lie apart, and come last among the channels.
        count = heads if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else width
        places = torch.arange(count).view(heads // key_heads, key_heads, -1).transpose(0, 1).flatten()
        if module != "out_proj":
            return tensor[torch.cat([torch.arange(len(tensor) - count), places + len(tensor) - count])]
        return tensor[:, places] if isinstance(tensor, Tensor) else replace(tensor, order=places.argsort())


def _interleave(stacks: list[Any]) -> Any:
    """gpt-oss's gates and ups [experts, outputs, ...], as one stack that has them in turn."""
    count, outputs = stacks[0].shape[:2]
    order = torch.arange(2 * count * outputs).view(2, count, outputs).permute(1, 2, 0).flatten(1)
    return concatenate([stack.flatten(0, 1) for stack in stacks])[order]
