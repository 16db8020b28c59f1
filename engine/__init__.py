"""The inference engine. The names in `__all__` are its public surface; submodules are internal."""

from importlib import import_module
from typing import Any

from radixserve.engine.cache.radix_tree import PagedRadixTree
from radixserve.engine.types.errors import EngineFailure, RequestError, StartupError
from radixserve.engine.types.params import Draft, Grammar, SamplingParams

__all__ = [
    "LLM",
    "Draft",
    "EngineFailure",
    "Grammar",
    "PagedRadixTree",
    "RequestError",
    "SamplingParams",
    "StartupError",
]


def __getattr__(name: str) -> Any:
    # LLM brings in torch, which the cache, the scheduler and the command line do without.
    if name == "LLM":
        return import_module("radixserve.engine.llm").LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
