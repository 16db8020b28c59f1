"""From the `model` setting to a loaded model."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from radixserve.engine.models.checkpoint import locate, weight_files
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.models.layers import Layers, WholeLayers
from radixserve.engine.models.weights import LanguageWeights, SafetensorsWeights, Weights, stored_dtype
from radixserve.engine.multimodal.architectures import VISION_ARCHITECTURES
from radixserve.engine.multimodal.encoder import ImageEncoder
from radixserve.engine.multimodal.tower import VisionTower
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import Backend, Quantization

logger = logging.getLogger(__name__)

LoadLayers = Callable[[ModelConfig, Weights, Backend[Any, Any], int, Quantization | None], Layers]


class ModelSource:
    """All of a model that is quick to read. With `weights`, its folder need not hold any."""

    def __init__(self, settings: Settings, weights: Weights | None = None) -> None:
        if weights is None:
            self.folder = locate(settings.model)
            self.config = read_config(self.folder, settings)
        else:
            self.folder = Path(settings.model)
            self.config = ModelConfig.read(self.folder, settings.trust_remote_code)
        self.context_length = self.config.context_length(settings.max_model_len)
        self._images = None
        if (whole := self.config.multimodal) and whole.model_type in VISION_ARCHITECTURES:
            from radixserve.engine.multimodal.reader import ImageReader  # only a vision model needs Pillow

            self._images = ImageReader(self.folder, whole, self.context_length, settings.prefix_cache)
        self.tokenizer = Tokenizer(
            self.folder,
            self.config.vocab_size,
            settings.chat_template,
            self._images,
            settings.trust_remote_code,
        )
        self._settings = settings
        self._weights = weights

    def load(self, backend: Backend[Any, Any], load_layers: LoadLayers = WholeLayers) -> LanguageModel:
        if torch.promote_types(self.config.dtype, backend.dtype) != backend.dtype:
            logger.warning("The dtype setting rounds %s weights to %s", self.config.dtype, backend.dtype)
        if self.config.family is None:
            return self._load_through_transformers(backend)
        return self._load_decoder(backend, load_layers)

    def _load_decoder(self, backend: Backend[Any, Any], load_layers: LoadLayers) -> Decoder:
        logger.info("%s runs on the built-in decoder", self.config.pretrained.model_type)
        quantization = quantization_of(self._settings)
        weights = open_weights(self.folder, self.config, self._weights)
        layers = load_layers(self.config, weights, backend, self.context_length, quantization)
        decoder = Decoder(self.config, weights, backend, layers, quantization)
        if self._images:
            tower = VisionTower(self.folder, self.config.multimodal, backend.device, backend.dtype)
            decoder.image_encoder = ImageEncoder(self._images, tower)
            decoder.weight_bytes += tower.weight_bytes
        return decoder

    def _load_through_transformers(self, backend: Backend[Any, Any]) -> LanguageModel:
        # Importing transformers' modelling code takes seconds, which the built-in families are spared.
        from radixserve.engine.models.transformers_decoder import TransformersDecoder

        path = f"{self.config.pretrained.model_type} runs on transformers' modelling code"
        check_quantizable(self.config, self._settings)
        logger.info("%s with paged attention: no CUDA graphs, and results may vary with the batch", path)
        return TransformersDecoder(self.config, self.folder, backend, self.context_length)


def quantization_of(settings: Settings) -> Quantization | None:
    return None if settings.quantization == "none" else settings.quantization


def check_quantizable(config: ModelConfig, settings: Settings) -> None:
    if config.family is None and quantization_of(settings):
        raise StartupError(
            "setting quantization: needs the built-in decoder, "
            f"but {config.pretrained.model_type} runs on transformers' modelling code"
        )


def read_config(folder: Path, settings: Settings) -> ModelConfig:
    config = ModelConfig.read(folder, settings.trust_remote_code)
    return replace(config, stored_dtype=stored_dtype(weight_files(folder)))


def open_weights(folder: Path, config: ModelConfig, given: Weights | None = None) -> Weights:
    """The language model's tensors."""
    weights = given or SafetensorsWeights(weight_files(folder))
    return LanguageWeights(weights) if config.multimodal else weights
