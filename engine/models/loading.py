"""From a checkpoint's folder to a loaded language model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from radixserve.engine.models.checkpoint import weight_files
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.encoder import Encoder
from radixserve.engine.models.encoder_decoder import EncoderDecoder
from radixserve.engine.models.families.encoders import EncoderDecoderFamily, EncoderFamily
from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.models.layers import Layers
from radixserve.engine.models.pooler import Pooler
from radixserve.engine.models.quantized import weight_format
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.models.weights import SafetensorsWeights, Weights, refuse_unread, stored_dtype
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
) -> LanguageModel:
    dtype = getattr(torch, backend.precision)
    if dtype.is_floating_point and torch.promote_types(config.dtype, dtype) != dtype:
        logger.warning("The dtype setting rounds %s weights to %s", config.dtype, dtype)
    if any(folder.glob("adapter_model.*")):
        logger.warning("The adapter in %s is not applied: merge it into the weights to serve it", folder)
    if config.has_encoder:
        return _load_with_encoder(
            config, settings, backend, context_length, weights or open_weights(folder, config)
        )
    if config.family:
        logger.info("%s runs on the built-in decoder", config.pretrained.model_type)
        weights, quantization = weights or open_weights(folder, config), quantization_of(settings)
        layers = Layers(config, weights, backend, context_length, quantization, shard)
        decoder = Decoder(config, weights, backend, layers, quantization)
        if isinstance(weights, SafetensorsWeights):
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
    if isinstance(weights, SafetensorsWeights):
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
    return None if settings.quantization == "none" else settings.quantization


def read_config(folder: Path, settings: Settings) -> ModelConfig:
    config = ModelConfig.read(folder, settings.trust_remote_code)
    return replace(config, stored_dtype=stored_dtype(weight_files(folder)))


def open_weights(folder: Path, config: ModelConfig) -> SafetensorsWeights:
    stored_as = weight_format(config.quantization_config, config.dtype)
    return SafetensorsWeights(weight_files(folder), config.multimodal is not None, stored_as)
