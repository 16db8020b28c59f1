"""Load one of transformers' own model classes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from radixserve.engine.models.checkpoint import weight_files
from radixserve.engine.types.errors import StartupError


def load_pretrained(
    model_class: Any, folder: Path, device: torch.device, dtype: torch.dtype, **options: Any
) -> tuple[Any, Iterable[str]]:
    """The model, and the tensors that it left unread. A missing one, which would be random, is refused."""
    is_pickled = weight_files(folder)[0].suffix == ".bin"
    showed_progress = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()  # a server's log would get a line for each update
    try:
        model, report = model_class.from_pretrained(
            folder, dtype=dtype, use_safetensors=not is_pickled, output_loading_info=True, **options
        )
    except Exception as error:
        raise StartupError(f"transformers can't load {folder}: {error}") from error
    finally:
        if showed_progress:
            transformers_logging.enable_progress_bar()
    if report["missing_keys"]:
        raise StartupError(f"the checkpoint has no tensor {min(report['missing_keys'])}")
    return model.requires_grad_(False).to(device), report["unexpected_keys"]
