"""From a checkpoint's folder to a loaded language model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import torch

from radixserve.engine.models.adapted import AdapterRoom
from radixserve.engine.models.checkpoint import locate_adapter, read_json, weight_files
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.encoder import Encoder
from radixserve.engine.models.encoder_decoder import EncoderDecoder
from radixserve.engine.models.families.encoders import EncoderDecoderFamily, EncoderFamily
from radixserve.engine.models.gguf import folder as gguf
from radixserve.engine.models.gguf.weights import GgufWeights, read_entries
from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.models.layers import Layers
from radixserve.engine.models.pooler import Pooler
from radixserve.engine.models.quantized.layouts import QuantizedFolder
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.tensor_files import FLOAT_TYPES
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import (
    Checkpoint,
    FolderWeights,
    RoundedWeights,
    Weights,
    refuse_unread,
    stored_dtype,
)
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import Backend, Norm, Projection, Quantization

logger = logging.getLogger(__name__)


def load_model(
    folder: Path,
    config: ModelConfig,
    settings: Settings,
    backend: Backend,
    context_length: int,
    shard: Shard | None,
    weights: Weights | None,
    adapter_room: AdapterRoom | None = None,
) -> LanguageModel:
    dtype = getattr(torch, backend.precision)
    if dtype.is_floating_point and torch.promote_types(config.dtype, dtype) != dtype:
        logger.warning("The dtype setting rounds %s weights to %s", config.dtype, dtype)
    if any(folder.glob("adapter_model.*")):
        logger.warning(
            "The adapter in %s is not applied: merge it into the weights, or serve it from lora.path", folder
        )
    if config.has_encoder:
        return _load_with_encoder(
            config, settings, backend, context_length, weights_to_load(folder, config, settings, weights)
        )
    if config.family:
        logger.info("%s runs on the built-in decoder", config.pretrained.model_type)
        weights, quantization = weights_to_load(folder, config, settings, weights), quantization_of(settings)
        layers = partial(Layers, config, weights, backend, context_length, quantization, shard, adapter_room)
        decoder = Decoder(config, weights, backend, layers, quantization)
        if isinstance(weights, Checkpoint):
            refuse_unread(weights.unread, config.pretrained)
        return decoder

    # Importing transformers' modelling code takes seconds, which the built-in families are spared.
    from radixserve.engine.models.transformers_decoder import TransformersDecoder

    config.check_settings(settings)
    path = f"{config.pretrained.model_type} runs on transformers' modelling code"
    logger.info("%s with paged attention: no CUDA graphs, and results may vary with the batch", path)
    return TransformersDecoder(config, folder, backend, context_length)


def _load_with_encoder(
    config: ModelConfig, settings: Settings, backend: Backend, context_length: int, weights: Weights
) -> LanguageModel:
    family = config.family
    assert isinstance(family, EncoderFamily)
    tensors, quantization = Tensors(weights), quantization_of(settings)
    model: LanguageModel
    if isinstance(family, EncoderDecoderFamily):
        model = EncoderDecoder(config, tensors, backend, family.limits(settings.max_model_len), quantization)
    else:
        model = Encoder(config, tensors, backend, context_length, quantization)
    if isinstance(weights, Checkpoint):
        _read_classifier(config, tensors)
        unread = (
            name
            for name in weights.unread
            if not name.removeprefix(f"{family.body}.").startswith(family.unused)
        )
        refuse_unread(unread, config.pretrained)
    return model


def load_pooler(config: ModelConfig, weights: Weights, backend: Backend) -> Pooler:
    assert config.pooling is not None
    return Pooler(config.pooling, _read_classifier(config, Tensors(weights)), backend)


def _read_classifier(config: ModelConfig, tensors: Tensors) -> Sequence[Projection | Norm]:
    if not (config.pooling and config.pooling.labels):
        return ()
    if isinstance(config.family, EncoderFamily):
        return config.family.classifier(tensors, config.family.body_of(tensors))
    return [tensors.projection(["score"], [len(config.pooling.labels)], config.pretrained.hidden_size)]


def quantization_of(settings: Settings) -> Quantization | None:
    """What a back end rounds to. `int4_k` comes to it as codes, like a quantized checkpoint."""
    return None if settings.quantization in ("none", "int4_k") else settings.quantization


def read_config(folder: Path, settings: Settings) -> ModelConfig:
    config, paths = ModelConfig.read(folder, settings.trust_remote_code), weight_files(folder)
    if paths[0].suffix != ".gguf":
        return replace(config, stored_dtype=stored_dtype(paths))
    entries = read_entries(folder, read_json(folder / gguf.INDEX))
    kinds = {
        entry.kind
        for name, entry in entries.items()
        if name.endswith(("token_embd.weight", "attn_output.weight"))
    }
    dtypes = [FLOAT_TYPES[kind] for kind in kinds & FLOAT_TYPES.keys()] or [torch.bfloat16]
    return replace(config, stored_dtype=reduce(torch.promote_types, dtypes))


def open_weights(folder: Path, config: ModelConfig) -> Checkpoint:
    if (paths := weight_files(folder))[0].suffix == ".gguf":
        return GgufWeights(folder, read_json(folder / gguf.INDEX), config.pretrained)
    quantized = QuantizedFolder(config.quantization_config) if config.quantization_config else None
    return FolderWeights(paths, config.multimodal is not None, quantized)


def weights_to_load(
    folder: Path, config: ModelConfig, settings: Settings, given: Weights | None = None
) -> Weights:
    """The folder's weights or the `given` ones, rounded if the settings ask for `int4_k`."""
    weights = given or open_weights(folder, config)
    return RoundedWeights(weights, config.pretrained) if settings.quantization == "int4_k" else weights


def adapter_room(settings: Settings, config: ModelConfig) -> AdapterRoom | None:
    """None unless there is a folder of adapters, or the model is one."""
    if not (settings.lora.path or locate_adapter(settings.model, settings.revision)):
        return None
    if config.family is None or config.has_encoder:
        raise StartupError(
            f"LoRA adapters need the built-in decoder, which {config.pretrained.model_type} doesn't run on"
        )
    return AdapterRoom(settings.lora.max_loaded if settings.lora.path else 1, settings.lora.max_rank)
