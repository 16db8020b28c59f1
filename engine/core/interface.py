"""What callers need of an engine, whether it is one in this process or a cluster of replicas."""

from typing import TYPE_CHECKING, Any, Protocol

from radixserve.engine.types.data import Prompt
from radixserve.engine.types.outputs import RequestStreamOutput
from radixserve.engine.types.params import SamplingParams
from radixserve.engine.types.settings import Settings
from radixserve.engine.types.tasks import PoolingParams

if TYPE_CHECKING:  # these bring in torch
    from radixserve.engine.multimodal.source import Abilities
    from radixserve.engine.requests.request import Request
    from radixserve.engine.text.tokenizer import Tokenizer

# Quick passes share this much time, which is also the longest that a token or a new request waits for them.
STEP_SECONDS = 0.04


class AnyEngine(Protocol):
    """Use it from one thread. Only `prepare`, `cache_events` and the tokenizer may be used from others."""

    settings: Settings
    tokenizer: "Tokenizer"
    max_model_len: int
    abilities: "Abilities"

    @property
    def has_work(self) -> bool: ...

    def prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams,
        cache_salt: str | None = None,
        tenant: str = "",
        sibling: "Request | None" = None,
    ) -> "Request":
        """Tokenize and check a request, raising RequestError if it can't be served.

        A `sibling` was prepared with the same `params`, salt and tenant, and lends the work done on them.
        """

    def add(self, request: "Request") -> None: ...

    def cancel(self, request_id: str) -> None:
        """Stop every choice of a request, which then gives no more output. Unknown ids are ignored."""

    def step(self, seconds: float = 0.0) -> list[RequestStreamOutput]:
        """Work for a moment, or up to `seconds`, and give what is new. Raises only EngineFailure."""

    def stats(self) -> dict[str, Any]: ...

    def cache_events(self, cursor: str | None = None) -> dict[str, Any]:
        """The blocks stored and removed since `cursor`, which an earlier call gave."""
