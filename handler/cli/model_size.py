"""The memory that a model will take, from its config and its files' headers. No weight is read."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import HfApi

from radixserve.engine.models.checkpoint import (
    ADAPTER_CONFIG,
    adapter_files,
    fetch_config,
    locate,
    locate_adapter,
    read_json,
    weight_files,
)
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.families.vision import find_vision
from radixserve.engine.models.gguf.blocks import BLOCK_TYPES
from radixserve.engine.models.gguf.folder import INDEX as GGUF_INDEX
from radixserve.engine.models.gguf.weights import read_entries
from radixserve.engine.models.hub import cached_folder
from radixserve.engine.models.loading import adapter_room, quantization_of
from radixserve.engine.models.quantized.rounding import choose_bits, rounded_format
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.tensor_files import FLOAT_TYPES, Header, read_headers
from radixserve.engine.models.weights import TOWERS, is_of_vision, predicts_later_tokens
from radixserve.engine.runner.head_screen import screen_bytes
from radixserve.engine.runner.kv_layout import KVLayout
from radixserve.engine.runner.platform import Platform
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.formats.codes import CodeFormat
from radixserve.kernels.interface import AttentionSpec, MixerSpec

_TABLES = (
    "embed_tokens.weight",
    "embeddings.weight",
    "embed_tokens_per_layer.weight",
    "lm_head.weight",
    "shared.weight",
)
_SCALES = ("_scale", "_scale_inv", "scales")  # of quantized checkpoints


class ModelSize:
    """Sizes are for one process: one tensor-parallel rank of one replica."""

    def __init__(self, settings: Settings) -> None:
        folder, self._headers = _survey(settings.model, settings.revision)
        config = ModelConfig.read(folder, settings.trust_remote_code)
        floats = [header for header in self._headers if header.dtype in FLOAT_TYPES and len(header.shape) > 1]
        largest = max(floats or self._headers, key=lambda header: math.prod(header.shape))
        self.config = replace(config, stored_dtype=FLOAT_TYPES.get(largest.dtype, torch.bfloat16))
        self.context_length = config.context_length(settings.max_model_len)
        self.settings = config.adapt(settings)
        self._drafter_bytes = _drafter_bytes(settings.speculative.model) if settings.speculative.model else 0
        config.check_settings(settings)
        self._adapter_room = adapter_room(settings, config)

    def layers(self, device: torch.device) -> Sequence[MixerSpec]:
        if self.config.family:
            return self.config.mixer_specs(self.context_length, device)
        config = self.config.pretrained
        num_heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
        num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
        return [AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5)] * int(
            config.num_hidden_layers
        )

    def weight_bytes(self, platform: Platform) -> int:
        return round(sum(self._tensor_bytes(platform))) + self._drafter_bytes + self._adapter_bytes(platform)

    @property
    def head_block_format(self) -> CodeFormat | None:
        """Of a GGUF file's output head, if it is quantized."""
        kinds = {header.name: header.dtype for header in self._headers}
        block = BLOCK_TYPES.get(kinds.get("lm_head.weight") or kinds.get("embed_tokens.weight", ""))
        return block.format if block else None

    def screen_bytes(self, platform: Platform) -> int:
        is_narrow = self.head_block_format and self.head_block_format.bits < 8
        return 0 if is_narrow else screen_bytes(self.config, self.settings, platform)

    def loading_bytes(self, platform: Platform) -> int:
        """Held beside the weights at the start: transformers keeps the files mapped as it converts them."""
        if self.config.family or self.config.stored_dtype == platform.backend.dtype:
            return 0
        return _stored_bytes(self._headers)

    def kv_layout(self, platform: Platform) -> KVLayout:
        shard, cpu = Shard(0, self.settings.tensor_parallel), torch.device("cpu")
        layers = [shard.of_mixer(layer) for layer in self.layers(cpu)]
        if self.settings.speculative.method == "mtp" and self.config.family:
            layers.append(self.config.family.mixer_spec("full_attention", self.context_length, cpu))
        return KVLayout(platform.backend, layers, platform.kv_dtype, self.settings, self.context_length)

    def _adapter_bytes(self, platform: Platform) -> int:
        """On CPU the largest that there are now, in float32. A GPU keeps room for the highest rank."""
        if (room := self._adapter_room) is None:
            return 0
        settings, text = self.settings, self.config.pretrained
        if platform.backend.device.type != "cpu":
            layer_widths = 11 * text.hidden_size + 3 * getattr(
                text, "intermediate_size", 0
            )  # of seven matrices
            return int(
                math.prod(room) * text.num_hidden_layers * layer_widths * platform.backend.dtype.itemsize
            )
        folders = (
            [each.parent for each in Path(settings.lora.path).expanduser().glob(f"*/{ADAPTER_CONFIG}")]
            if settings.lora.path
            else []
        )
        sizes = []
        for folder in filter(None, [*folders, locate_adapter(settings.model, settings.revision)]):
            with suppress(StartupError):  # such an adapter is refused when it is asked for
                sizes.append(
                    sum(4 * math.prod(each.shape) for each in read_headers(adapter_files(folder)[1]))
                )
        return sum(sorted(sizes)[-room.num_slots :])

    def _tensor_bytes(self, platform: Platform) -> Iterator[float]:
        backend, quantization = platform.backend, quantization_of(self.settings)
        has_embeddings = any(header.name.endswith(_TABLES[:2]) for header in self._headers)
        has_tower = self.config.multimodal and find_vision(self.config.multimodal.to_dict())
        for header in self._headers:
            name, shape, dtype = header
            is_tied = name.endswith("lm_head.weight") and self.config.ties_embeddings and has_embeddings
            is_tower = bool(self.config.multimodal and TOWERS.match(name))
            is_idle = (
                predicts_later_tokens(name, self.config.pretrained)
                and self.settings.speculative.method != "mtp"
            )
            if is_tied or is_idle or (is_tower and not (has_tower and is_of_vision(name))):
                continue
            is_table = name.endswith(_TABLES)
            # Vision towers and transformers' own models load at the width of the activations.
            is_packed = self.config.family is not None and len(shape) in (2, 3) and not is_tower
            width: float = backend.dtype.itemsize
            is_coded = self.config.quantization_config and (
                dtype not in FLOAT_TYPES or name.endswith(_SCALES)
            )
            if dtype in BLOCK_TYPES or is_coded:  # it runs as it is stored
                is_packed, width = True, _stored_bytes([header]) / max(1, math.prod(shape))
            elif is_packed and self.settings.quantization == "int4_k":
                text = self.config.pretrained
                width = rounded_format(
                    choose_bits(name, text.num_hidden_layers, text.hidden_size)
                ).bytes_per_weight
            elif is_packed:
                own = "int8" if quantization and is_table else quantization
                width = platform.bytes_per_weight(self.config.dtype, own)
            num_shards = self.settings.tensor_parallel if is_packed and not is_table else 1
            yield math.prod(shape) * width / num_shards


def _survey(model: str, revision: str | None = None) -> tuple[Path, list[Header]]:
    """The folder with the config, and the tensors. From the hub, only the config and the headers come.

    A GGUF file is downloaded, as it holds its config, and so is an adapter with its base.
    """
    if _is_local(model) or ":" in model or locate_adapter(model, revision):
        folder = locate(model, revision)
        return folder, _local_headers(folder)
    with suppress(StartupError):
        if cached := cached_folder(model, revision):
            return cached, _local_headers(cached)
    folder = fetch_config(model, revision).folder
    try:
        files = HfApi().get_safetensors_metadata(model, revision=revision).files_metadata.values()
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().partition("\n")[0] or repr(error)
        raise StartupError(
            f"model {model!r} is not a folder, and the hub can't describe it: {reason}"
        ) from None
    return folder, [Header(name, t.shape, t.dtype) for file in files for name, t in file.tensors.items()]


def _is_local(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def _local_headers(folder: Path) -> list[Header]:
    if (paths := weight_files(folder))[0].suffix == ".gguf":
        entries = read_entries(folder, read_json(folder / GGUF_INDEX))
        return [Header(_as_in_folders(name), each.shape, each.kind) for name, each in entries.items()]
    headers = [header for path in paths for header in read_headers(path)]
    if not headers:
        raise StartupError(f"the weight files in {folder} hold no tensor")
    return headers


def _as_in_folders(name: str) -> str:
    """Enough of a GGUF tensor's name to tell tables and layers by."""
    tables = {
        "token_embd.weight": _TABLES[0],
        "per_layer_token_embd.weight": _TABLES[2],
        "output.weight": _TABLES[3],
    }
    return tables.get(name, name.replace("blk.", "layers."))


def _drafter_bytes(model: str) -> int:
    """As its files store it."""
    if _is_local(model) and not Path(model).is_file():
        if not (folder := Path(model)).is_dir():
            raise StartupError(f"setting speculative.model: there is no folder {folder}")
        paths = list(folder.glob("*.safetensors")) or [
            path for suffix in ("bin", "pt", "gguf") for path in folder.glob(f"*.{suffix}")
        ]
        return sum(path.stat().st_size for path in paths)
    with suppress(StartupError):  # many published heads aren't safetensors, and heads are small
        return _stored_bytes(_survey(model)[1])
    return 0


def _stored_bytes(headers: list[Header]) -> int:
    def size(header: Header) -> float:
        block = BLOCK_TYPES.get(header.dtype)
        return math.prod(header.shape) * block.format.bytes_per_weight if block else header.nbytes

    return round(sum(map(size, headers)))
