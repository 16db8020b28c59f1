"""How an exception in a step is described and logged."""

import logging
import traceback
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from radixserve.engine.types.errors import EngineFailure

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

# torch raises a plain RuntimeError when the CPU's allocator or cuBLAS runs out.
_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "ALLOC_FAILED")


class DrafterFault(Exception):
    """The drafter has left its part of a step's pages unwritten. No request is to blame."""


class Fault(NamedTuple):
    """What is kept of an exception. Its message may quote a prompt, and its frames hold on to memory."""

    kind: str
    is_out_of_memory: bool
    is_the_drafters: bool

    @property
    def reason(self) -> str:
        """For the client."""
        if self.is_out_of_memory:
            return "the engine ran out of memory on this request"
        return f"the engine failed on this request ({self.kind})"


def catch_fault(what: str, action: Callable[[], object]) -> Fault | None:
    """Call `action`, and give its fault if it has one."""
    outcome = result_or_fault(what, action)
    return outcome if isinstance(outcome, Fault) else None


def result_or_fault(what: str, action: Callable[[], _Result]) -> _Result | Fault:
    """Call `action`, and log where it fails if it does. Only an EngineFailure gets through."""
    try:
        return action()
    except (EngineFailure, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        return log_fault(what, error)


def log_fault(what: str, error: BaseException) -> Fault:
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s failed with %s at:\n%s", what, kind, frames.rstrip())
    return Fault(kind, _is_out_of_memory(error), isinstance(error, DrafterFault))


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
    return isinstance(error, MemoryError)
