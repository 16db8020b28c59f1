"""From a checkpoint's folder to a loaded language model."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from radixserve.engine.models.checkpoint import weight_files
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.models.layers import Layers
from radixserve.engine.models.quantized import weight_format
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.weights import SafetensorsWeights, Weights, refuse_unread, stored_dtype
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import Backend, Quantization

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


def quantization_of(settings: Settings) -> Quantization | None:
    return None if settings.quantization == "none" else settings.quantization


def read_config(folder: Path, settings: Settings) -> ModelConfig:
    config = ModelConfig.read(folder, settings.trust_remote_code)
    return replace(config, stored_dtype=stored_dtype(weight_files(folder)))


def open_weights(folder: Path, config: ModelConfig) -> SafetensorsWeights:
    stored_as = weight_format(config.quantization_config, config.dtype)
    return SafetensorsWeights(weight_files(folder), config.multimodal is not None, stored_as)
