"""From the `model` setting to a language model and to what reads its prompts, be they text or images."""

import logging
from pathlib import Path
from typing import NamedTuple

from radixserve.engine.audio.listener import Listener
from radixserve.engine.lora.library import AdapterLibrary
from radixserve.engine.models.adapted import adaptable_shapes
from radixserve.engine.models.checkpoint import adapter_template, locate, locate_adapter
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.families.encoders import EncoderDecoderFamily
from radixserve.engine.models.families.vision import find_vision
from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.models.loading import (
    adapter_room,
    load_model,
    load_pooler,
    open_weights,
    read_config,
    weights_to_load,
)
from radixserve.engine.models.pooler import Pooler
from radixserve.engine.models.shard import Shard
from radixserve.engine.models.weights import Weights
from radixserve.engine.multimodal.encoder import ImageEncoder
from radixserve.engine.multimodal.tower import VisionTower
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.settings import Settings
from radixserve.engine.types.tasks import Task
from radixserve.kernels.interface import Backend

logger = logging.getLogger(__name__)


class Abilities(NamedTuple):
    tasks: frozenset[Task]
    labels: tuple[str, ...]  # of a classifier
    listener: Listener | None  # of a model that transcribes
    encoder_length: int | None  # the longest prompt of an encoder-decoder, whose reply has its own limit
    adapters: AdapterLibrary


class ModelSource:
    """All of a model that is quick to read. With `weights`, its folder need not hold any."""

    def __init__(
        self, settings: Settings, weights: Weights | None = None, max_context: int | None = None
    ) -> None:
        self.settings, self._weights, self._images = settings, weights, None
        if weights is None:
            self.folder = locate(settings.model, settings.revision)
            self.config = read_config(self.folder, settings)
        else:
            self.folder = Path(settings.model)
            self.config = ModelConfig.read(self.folder, settings.trust_remote_code)
        if self.config.has_encoder or not self.config.generates:
            self.config.check_settings(settings)
        length = self.config.context_length(settings.max_model_len)
        self.context_length = min(length, max_context or length)
        if (whole := self.config.multimodal) and find_vision(whole.to_dict()) and self._has_tower():
            from radixserve.engine.multimodal.reader import ImageReader  # only a vision model needs Pillow

            self._images = ImageReader(self.folder, whole, self.context_length, settings.prefix_cache)
        own = locate_adapter(settings.model, settings.revision)
        self.tokenizer = Tokenizer(
            self.folder,
            self.config.vocab_size,
            adapter_template(own) if own and settings.chat_template is None else settings.chat_template,
            self._images,
            settings.trust_remote_code,
        )
        tasks, pooling, listener = self.config.tasks, self.config.pooling, None
        if "transcribe" in tasks:
            listener = Listener(self.folder, self.config, self.tokenizer)
        family, encoder_length = self.config.family, None
        if isinstance(family, EncoderDecoderFamily):
            encoder_length = family.limits(settings.max_model_len)[0]
        self._adapter_room, shapes = adapter_room(settings, self.config), {}
        if self._adapter_room and family:
            shapes = adaptable_shapes(family, self.open_weights())
        adapters = AdapterLibrary(settings.lora, own, shapes)
        self.abilities = Abilities(
            tasks, pooling.labels if pooling else (), listener, encoder_length, adapters
        )

    def open_weights(self) -> Weights:
        return weights_to_load(self.folder, self.config, self.settings, self._weights)

    def _has_tower(self) -> bool:
        """Some checkpoints are published without it, or without its processor."""
        has_processor = any(self.folder.glob("*processor_config.json"))
        if has_processor and not self._weights and open_weights(self.folder, self.config).has_vision_tower:
            return True
        logger.warning(
            "The checkpoint lacks an unquantized vision tower or an image processor, so it serves text only"
        )
        return False

    def load(self, backend: Backend, shard: Shard | None = None) -> LanguageModel:
        return load_model(
            self.folder,
            self.config,
            self.settings,
            backend,
            self.context_length,
            shard,
            self._weights,
            self._adapter_room,
        )

    def load_pooler(self, backend: Backend) -> Pooler | None:
        return (
            load_pooler(self.config, self._weights or open_weights(self.folder, self.config), backend)
            if self.config.pooling
            else None
        )

    def load_image_encoder(self, backend: Backend) -> ImageEncoder | None:
        if self._images is None:
            return None
        return ImageEncoder(
            self._images, VisionTower(self.folder, self.config.multimodal, backend.device, backend.dtype)
        )
