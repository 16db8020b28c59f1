"""From the `model` setting to a loaded model."""

from pathlib import Path
from typing import Any

from radixserve.engine.models.checkpoint import locate, weight_files
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.weights import SafetensorsWeights, Weights
from radixserve.engine.settings import Settings
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.kernels.interface import Backend


class ModelSource:
    """All of a model that is quick to read. With `weights`, its folder need not hold any."""

    def __init__(self, settings: Settings, weights: Weights | None = None) -> None:
        self.folder = locate(settings.model) if weights is None else Path(settings.model)
        self.config = ModelConfig.read(self.folder)
        self.context_length = self.config.context_length(settings.max_model_len)
        self.tokenizer = Tokenizer(self.folder, self.config.vocab_size, settings.chat_template)
        self._settings = settings
        self._weights = weights

    def load(self, backend: Backend[Any, Any]) -> Decoder:
        quantization = None if self._settings.quantization == "none" else self._settings.quantization
        weights = self._weights or SafetensorsWeights(weight_files(self.folder))
        return Decoder(self.config, weights, backend, self.context_length, quantization)
