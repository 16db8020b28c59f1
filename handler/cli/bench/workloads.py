"""What is sent, and how fast."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

# Each of these, with a space before it, is one token in common vocabularies.
_WORDS = """
    the of and to in is you that it he was for on are as with his they at be this have from or one had by
    word but not what all were we when your can said there use an each which she do how their if will up
    other about out many then them these so some her would make like him into time has look two more
    write go see number no way could people my than first water been call who oil its now find long down
    day did get come made may part
"""


@dataclass(frozen=True)
class Request:
    """A completion of `prompt`, a chat reply to `messages`, or the embeddings of `texts`."""

    max_tokens: int
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    ignore_eos: bool = False  # the reply must then have exactly max_tokens
    min_prompt_tokens: int = 0  # a server that counts fewer has cut the prompt
    is_follow_up: bool = False  # its messages come after those of the request before it, and that one's reply
    texts: list[str | list[int]] | None = None


@dataclass(frozen=True)
class Vocabulary:
    """What random prompts are drawn from: token ids below `size`, or words if the server takes only text."""

    size: int = 32000
    as_text: bool = False

    def draw(self, count: int) -> str | list[int]:
        # Not seeded: a prompt that the server has seen before would be served from its cache.
        generator = random.Random()
        if self.as_text:
            return "".join(f" {word}" for word in generator.choices(_WORDS.split(), k=count))
        return generator.choices(range(self.size // 32, self.size), k=count)  # the lowest ids are special


class Workload(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def clients(self) -> int: ...
    @property
    def num_requests(self) -> int: ...
    def requests(self, vocabulary: Vocabulary) -> Sequence[Request]: ...
    def warm_up(self, vocabulary: Vocabulary) -> Request: ...


@dataclass(frozen=True)
class RandomWorkload:
    """Fresh random prompts on every run, each of which may start with one of a few shared prefixes."""

    name: str
    clients: int
    num_requests: int
    unique_tokens: int
    output_tokens: int
    prefix_tokens: int = 0
    num_prefixes: int = 1

    def requests(self, vocabulary: Vocabulary) -> list[Request]:
        prefixes: list[Any] = [vocabulary.draw(self.prefix_tokens) for _ in range(self.num_prefixes)]
        return [
            Request(
                self.output_tokens,
                prefixes[index % self.num_prefixes] + vocabulary.draw(self.unique_tokens),
                ignore_eos=True,
                min_prompt_tokens=self.prefix_tokens + self.unique_tokens,
            )
            for index in range(self.num_requests)
        ]

    def warm_up(self, vocabulary: Vocabulary) -> Request:
        return Request(8, vocabulary.draw(128), ignore_eos=True)


@dataclass(frozen=True)
class AgentWorkload:
    """Conversations under one system prompt. Each turn adds the last reply and a new observation."""

    name: str
    clients: int
    num_turns: int
    system_words: int
    observation_words: int
    output_tokens: int

    @property
    def num_requests(self) -> int:
        return self.clients * self.num_turns

    def requests(self, vocabulary: Vocabulary) -> list[Request]:
        system = [_random_message("system", self.system_words)]
        return [
            Request(
                self.output_tokens,
                messages=[*([] if turn else system), _random_message("user", self.observation_words)],
                ignore_eos=True,
                min_prompt_tokens=self.system_words + (turn + 1) * self.observation_words,
                is_follow_up=turn > 0,
            )
            for _ in range(self.clients)
            for turn in range(self.num_turns)
        ]

    def warm_up(self, vocabulary: Vocabulary) -> Request:
        return Request(8, messages=[_random_message("user", 16)], ignore_eos=True)


def _random_message(role: str, num_words: int) -> dict[str, Any]:
    return {"role": role, "content": Vocabulary(as_text=True).draw(num_words)}


@dataclass(frozen=True)
class EmbeddingWorkload:
    """Fresh random words on every run, in texts of mixed lengths."""

    name: str
    clients: int
    num_requests: int
    lengths: Sequence[int]  # of a request's texts, in words

    def requests(self, vocabulary: Vocabulary) -> list[Request]:
        return [self.warm_up(vocabulary) for _ in range(self.num_requests)]

    def warm_up(self, vocabulary: Vocabulary) -> Request:
        texts = [Vocabulary(as_text=True).draw(length) for length in self.lengths]
        return Request(0, texts=texts, min_prompt_tokens=sum(self.lengths))


@dataclass(frozen=True)
class FixedWorkload:
    """A user's own requests, the same on every run."""

    name: str
    given: Sequence[Request]
    clients: int = 1

    @property
    def num_requests(self) -> int:
        return len(self.given)

    def requests(self, vocabulary: Vocabulary) -> Sequence[Request]:
        return self.given

    def warm_up(self, vocabulary: Vocabulary) -> Request:
        # None of the user's prompts, which would then be cached before they are timed.
        message, first = _random_message("user", 16), self.given[0]
        if first.messages is not None:
            return Request(8, messages=[message])
        if isinstance(first.prompt, list):
            return Request(8, vocabulary.draw(16))
        return Request(8, message["content"])


@dataclass(frozen=True)
class Pace:
    """Overrides a workload's own number of clients, with another or with requests per second."""

    concurrency: int | None = None
    rate: float | None = None


STANDARD_WORKLOADS = {
    workload.name: workload
    for workload in (
        RandomWorkload("single", clients=1, num_requests=3, unique_tokens=128, output_tokens=128),
        RandomWorkload("batch", clients=16, num_requests=32, unique_tokens=128, output_tokens=64),
        RandomWorkload(
            "prefix",
            clients=16,
            num_requests=32,
            unique_tokens=32,
            output_tokens=32,
            prefix_tokens=1024,
            num_prefixes=2,
        ),
        RandomWorkload("prefill", clients=1, num_requests=2, unique_tokens=2048, output_tokens=1),
    )
}
# Not every model serves the others, so they run only when named.
WORKLOADS: dict[str, Workload] = {
    **STANDARD_WORKLOADS,
    "agent": AgentWorkload(
        "agent", clients=8, num_turns=20, system_words=512, observation_words=64, output_tokens=32
    ),
    "embeddings": EmbeddingWorkload("embeddings", 4, 32, lengths=(64, 4, 200, 16, 32, 8, 128, 24)),
}
