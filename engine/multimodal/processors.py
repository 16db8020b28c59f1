"""Loads transformers' processor, or stands in for one that would need torchvision or video libraries."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from radixserve.engine.models.families.vision import VisionArchitecture
from radixserve.engine.text.tokenizer_files import drop_vocabulary_copies


def load_processor(folder: Path, config: Any, architecture: VisionArchitecture) -> Any:
    processor = getattr(transformers, architecture.processor).from_pretrained(folder, trust_remote_code=False)
    if stand_in := _STAND_INS.get(architecture.takes):
        processor = stand_in(processor, folder, config)
    elif getattr(processor, "patch_size", True) is None:  # older LLaVA checkpoints don't record these
        processor.patch_size = config.vision_config.patch_size
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy
        processor.num_additional_image_tokens = int("clip" in config.vision_config.model_type)
    drop_vocabulary_copies(processor.tokenizer)
    return processor


class _StandIn:
    def __init__(self, image_processor: Any, folder: Path, config: Any) -> None:
        self.image_processor, self._config = image_processor, config
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.image_token = self.tokenizer.convert_ids_to_tokens(config.image_token_id)
        self.chat_template = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")


class _QwenProcessor(_StandIn):
    """An image is one tile [rows, columns, a patch's pixels]."""

    def __call__(self, text: str, add_special_tokens: bool, **options: Any) -> dict[str, Tensor]:
        inputs = self.image_processor(**options)
        patches = inputs["pixel_values"]
        return {
            "input_ids": torch.full(
                (1, len(patches) // self.image_processor.merge_size**2), self._config.image_token_id
            ),
            "pixel_values": patches.unflatten(0, inputs["image_grid_thw"][0].tolist()),
        }


class _PixtralProcessor(_StandIn):
    def __call__(self, text: str, add_special_tokens: bool, **options: Any) -> dict[str, Tensor]:
        size = self._config.vision_config.patch_size * self._config.spatial_merge_size
        pixels = self.image_processor(patch_size=size, **options)["pixel_values"]
        token_ids = torch.full(
            (pixels.shape[2] // size, pixels.shape[3] // size + 1), self._config.image_token_id
        )
        token_ids[:, -1], token_ids[-1, -1] = self.tokenizer.convert_tokens_to_ids(
            ["[IMG_BREAK]", "[IMG_END]"]
        )
        return {"input_ids": token_ids.view(1, -1), "pixel_values": pixels}


class _Gemma4Processor(_StandIn):
    """An image is one tile [rows, columns, a patch's pixels], without the padding that a batch needs."""

    def __call__(self, text: str, add_special_tokens: bool, **options: Any) -> dict[str, Tensor]:
        inputs, config = self.image_processor(**options), self._config
        columns, rows = (inputs["image_position_ids"][0].amax(0) + 1).tolist()
        placeholders = [config.image_token_id] * int(inputs["num_soft_tokens_per_image"][0])
        return {
            "input_ids": torch.tensor([[config.boi_token_id, *placeholders, config.eoi_token_id]]),
            "pixel_values": inputs["pixel_values"][:, : rows * columns].unflatten(1, (rows, columns)),
        }


_STAND_INS = {"patches": _QwenProcessor, "any size": _PixtralProcessor, "placed patches": _Gemma4Processor}
