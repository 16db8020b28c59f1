"""From a worker's context to a loaded engine."""

import dataclasses
import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from radixserve.engine.errors import StartupError
from radixserve.engine.interface import AnyEngine, create_engine
from radixserve.engine.settings import Settings
from radixserve.handler.torchserve.model_config import STARTUP_FAILURE, read_settings

logger = logging.getLogger(__name__)


def start_engine(context: Any) -> AnyEngine | None:
    """None on a tensor-parallel rank other than 0, which follows rank 0 and answers nobody."""
    settings = read_settings(context.model_yaml_config, Path(context.system_properties["model_dir"]))
    return create_engine(_on_assigned_gpu(settings, context.system_properties["gpu_id"]))


@contextmanager
def starting() -> Iterator[None]:
    """Ends the worker, with one line that says why, if the block raises a StartupError."""
    gc.disable()  # walking the libraries would slow the start, and later stall streams
    try:
        yield
    except StartupError as error:
        logger.error("%s%s", STARTUP_FAILURE, " ".join(str(error).splitlines()))
        time.sleep(1)  # TorchServe stops reading a worker's log as soon as the worker has gone
        raise SystemExit(1) from None  # a traceback would bury the message
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def _on_assigned_gpu(settings: Settings, gpu_id: int | None) -> Settings:
    import torch

    if gpu_id is not None and settings.device in ("auto", "cuda") and torch.cuda.is_available():
        return dataclasses.replace(settings, device=f"cuda:{gpu_id}")
    return settings
