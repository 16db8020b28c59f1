"""From a worker's settings to a loaded engine."""

import atexit
import ctypes
import dataclasses
import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.distributed.interface import create_engine
from radixserve.engine.types.errors import EngineFailure, StartupError
from radixserve.engine.types.settings import Settings
from radixserve.handler.torchserve.model_config import STARTUP_FAILURE

logger = logging.getLogger(__name__)

_PARENT_POLL_SECONDS = 0.5


def start_engine(settings: Settings, gpu_id: int | None) -> AnyEngine | None:
    """None on a tensor-parallel rank other than 0, which follows rank 0 and answers nobody."""
    gc.freeze()  # the libraries so far are here to stay, and walking them once would take 0.2 s
    if settings.uses_ray:
        return create_engine(settings)
    if settings.tensor_parallel == 1:
        return create_engine(_on_assigned_gpu(settings, gpu_id))
    # TorchServe shows the ranks only the GPUs that it has assigned to them.
    _exit_after(_wait_for_torchrun)
    if os.environ.get("RANK", "0") == "0":
        return create_engine(settings)
    _start_following(settings)
    return None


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
    except EngineFailure as error:  # another rank has given up, and says why
        logger.error("%s", error)
        time.sleep(1)
        raise SystemExit(1) from None
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what loading has freed
            trim(0)


def _start_following(settings: Settings) -> None:
    from radixserve.engine.distributed.tensor_parallel.follower import Follower

    _exit_after(Follower(settings).run)
    atexit.register(os._exit, 0)  # an orderly exit would pull the interpreter from under that thread
    # TorchServe writes this on every call.
    logging.getLogger().addFilter(lambda record: not str(record.msg).startswith("skip sending response"))


def _wait_for_torchrun() -> None:
    """TorchServe stops a group by killing torchrun, and a rank that is busy or stuck would live on."""
    torchrun = os.getppid()
    while os.getppid() == torchrun:
        time.sleep(_PARENT_POLL_SECONDS)


def _exit_after(work: Callable[[], None]) -> None:
    """Work in the background, and then end the process, whatever its main thread is waiting for."""

    def run() -> None:
        try:
            work()
        except EngineFailure:
            logger.exception("This rank can't go on")
            os._exit(1)
        os._exit(0)

    threading.Thread(target=run, name=f"radixserve-{work.__name__}", daemon=True).start()


def _on_assigned_gpu(settings: Settings, gpu_id: int | None) -> Settings:
    import torch

    if gpu_id is not None and settings.device in ("auto", "cuda") and torch.cuda.is_available():
        return dataclasses.replace(settings, device=f"cuda:{gpu_id}")
    return settings
