"""The engine's figures, on TorchServe's Prometheus endpoint."""

from collections.abc import Sequence
from typing import Any

from radixserve.engine.interface import AnyEngine
from radixserve.engine.outputs import RequestStreamOutput


class Metrics:
    def __init__(self, context: Any, engine: AnyEngine) -> None:
        self._engine = engine

    def observe(self, outputs: Sequence[RequestStreamOutput]) -> None:
        """Take in the outputs of one step."""

    def publish(self, context: Any) -> None:
        """Call it at the end of each call to the handler."""
