"""What a model can do, and what a request for a vector asks."""

from dataclasses import dataclass
from typing import Literal

from radixserve.engine.types.errors import RequestError

Task = Literal["generate", "chat", "embed", "rerank", "classify", "transcribe"]


@dataclass(frozen=True)
class PoolingParams:
    task: Literal["embed", "rerank", "classify"]
    truncate_prompt_tokens: int | None = None  # keeps a text's start; -1 is the model's limit
    dimensions: int | None = None
    prompt_name: str | None = None  # one of the checkpoint's prompts, to put before the text
    priority: int = 0
    adapter: str | None = None

    def __post_init__(self) -> None:
        for name, others in (("dimensions", ()), ("truncate_prompt_tokens", (-1,))):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and (value > 0 or value in others)):
                raise RequestError(
                    name, f"must be a positive integer{' or -1' if others else ''}, not {value!r:.20}"
                )


def check_task(task: Task, tasks: frozenset[Task]) -> None:
    if task not in tasks:
        raise RequestError("model", f"can't {task}: it can {' and '.join(sorted(tasks))}")
