"""The memory that a model will take, from its config and its files' headers. No weight is read."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import HfApi
from safetensors import SafetensorError, safe_open

from radixserve.engine.models.checkpoint import fetch_config, locate, weight_files
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.families.vision import find_vision
from radixserve.engine.models.hub import cached_folder
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.weights import TOWERS, predicts_later_tokens
from radixserve.engine.runner.kv_layout import KVLayout
from radixserve.engine.runner.platform import Platform
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.formats.quantize import GROUP_SIZE
from radixserve.kernels.interface import AttentionSpec, MixerSpec

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
# A code, and a group's scale.
_QUANTIZED_BYTES = {"int8": 1 + 2 / GROUP_SIZE, "int4": 0.5 + 2 / GROUP_SIZE, "fp8": 1}
_TABLES = (
    "embed_tokens.weight",
    "embeddings.weight",
    "embed_tokens_per_layer.weight",
    "lm_head.weight",
    "shared.weight",
)
_SCALES = ("_scale_inv", "_scales")  # of quantized checkpoints, which are widened as they load


class _Header(NamedTuple):
    name: str
    shape: list[int]
    dtype: str


class ModelSize:
    """Sizes are for one process: one tensor-parallel rank of one replica."""

    def __init__(self, settings: Settings) -> None:
        folder, self._headers = _survey(settings.model, settings.revision)
        config = ModelConfig.read(folder, settings.trust_remote_code)
        floats = [header for header in self._headers if header.dtype in (*_DTYPES, "F32")]
        largest = max(floats or self._headers, key=lambda header: math.prod(header.shape))
        self.config = replace(config, stored_dtype=_DTYPES.get(largest.dtype, torch.float32))
        self.context_length = config.context_length(settings.max_model_len)
        self.settings = config.adapt(settings)
        self._drafter_bytes = _drafter_bytes(settings.speculative.model) if settings.speculative.model else 0
        config.check_settings(settings)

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
        return round(sum(self._tensor_bytes(platform))) + self._drafter_bytes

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

    def _tensor_bytes(self, platform: Platform) -> Iterator[float]:
        backend, quantization = platform.backend, self.settings.quantization
        has_embeddings = any(header.name.endswith(_TABLES[:2]) for header in self._headers)
        has_tower = self.config.multimodal and find_vision(self.config.multimodal.to_dict())
        for name, shape, _ in self._headers:
            is_tied = name.endswith("lm_head.weight") and self.config.ties_embeddings and has_embeddings
            is_tower = bool(self.config.multimodal and TOWERS.match(name))
            is_idle = (
                predicts_later_tokens(name, self.config.pretrained)
                and self.settings.speculative.method != "mtp"
            )
            if is_tied or is_idle or (is_tower and not has_tower) or name.endswith(_SCALES):
                continue
            if name.endswith("_blocks"):  # of MXFP4, with two values in a byte
                shape = [*shape[:2], 2 * math.prod(shape[2:])]
            is_table = name.endswith(_TABLES)
            # Vision towers and transformers' own models load at the width of the activations.
            is_packed = self.config.family is not None and len(shape) in (2, 3) and not is_tower
            width: float = backend.dtype.itemsize
            if is_packed and quantization != "none":
                width = _QUANTIZED_BYTES["int8" if is_table else quantization]
            elif is_packed and backend.device.type == "cpu":
                width = self.config.dtype.itemsize
            num_shards = self.settings.tensor_parallel if is_packed and not is_table else 1
            yield math.prod(shape) * width / num_shards


def _survey(model: str, revision: str | None = None) -> tuple[Path, list[_Header]]:
    """The folder with the config, and the tensors. From the hub, only the config and the headers come."""
    if _is_local(model):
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
    return folder, [_Header(name, t.shape, t.dtype) for file in files for name, t in file.tensors.items()]


def _is_local(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).is_dir()


def _local_headers(folder: Path) -> list[_Header]:
    headers = []
    for path in weight_files(folder):
        try:
            with safe_open(path, framework="pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                headers += [
                    _Header(name, each.get_shape(), each.get_dtype()) for name, each in slices.items()
                ]
        except (OSError, SafetensorError) as error:
            raise StartupError(f"can't read {path}: {error}") from None
    if not headers:
        raise StartupError(f"the weight files in {folder} hold no tensor")
    return headers


def _drafter_bytes(model: str) -> int:
    """As its files store it."""
    if _is_local(model):
        if not (folder := Path(model)).is_dir():
            raise StartupError(f"setting speculative.model: there is no folder {folder}")
        paths = list(folder.glob("*.safetensors")) or [*folder.glob("*.bin"), *folder.glob("*.pt")]
        return sum(path.stat().st_size for path in paths)
    with suppress(StartupError):  # many published heads aren't safetensors, and heads are small
        return _stored_bytes(_survey(model)[1])
    return 0


def _stored_bytes(headers: list[_Header]) -> int:
    return sum(math.prod(shape) * _DTYPES.get(dtype, torch.float32).itemsize for _, shape, dtype in headers)
