"""A streaming chat in the terminal."""

import re
import time
from contextlib import suppress
from typing import Any

from rich.console import Console

from radixserve.handler.client import Client, ClientError

# A model's text must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TerminalChat:
    def __init__(self, client: Client, system: str | None, options: dict[str, Any]) -> None:
        self._client = client
        self._options = options
        self._opening = [{"role": "system", "content": system}] if system else []
        self._history = list(self._opening)
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

    def run(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)

        model = self._options["model"] = self._client.get("models")["data"][0]["id"]
        self._show(
            f"Chatting with {model}. Ctrl-C stops a reply, /clear starts over, Ctrl-D leaves.\n", "dim"
        )
        while (line := self._ask()) not in (None, "/exit", "/quit"):
            if line == "/clear":
                self._history = list(self._opening)
            elif line:
                self._take_turn(line)

    def _ask(self) -> str | None:
        try:
            return input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            self._show("\n")
            return None

    def _take_turn(self, question: str) -> None:
        messages = [*self._history, {"role": "user", "content": question}]
        answer: list[str] = []
        try:
            self._show(f"\n{self._stream_answer(messages, answer)}\n", "dim")
        except KeyboardInterrupt:
            self._show("\n[stopped]\n", "dim")
        except ClientError as error:
            self._show(f"\nerror: {error}\n", "red")
            return
        self._history = [*messages, {"role": "assistant", "content": "".join(answer)}]

    def _stream_answer(self, messages: list[dict[str, str]], answer: list[str]) -> str:
        """Show the reply and collect it in `answer`. Returns a line of figures about it."""
        body = {**self._options, "messages": messages, "stream_options": {"include_usage": True}}
        started = time.perf_counter()
        arrivals = []
        usage = None
        for event in self._client.stream("chat/completions", body):
            usage = event.get("usage") or usage
            for choice in event["choices"]:
                arrivals.append(time.perf_counter() - started)
                self._show(choice["delta"].get("reasoning_content") or "", "dim italic")
                answer.append(choice["delta"].get("content") or "")
                self._show(answer[-1])
        return _figures(usage, arrivals) if usage and arrivals else ""

    def _show(self, text: str, style: str | None = None) -> None:
        self._console.out(_CONTROL_CHARACTERS.sub("", text), style=style, end="", highlight=False)


def _figures(usage: dict[str, Any], arrivals: list[float]) -> str:
    tokens = usage["completion_tokens"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    figures = [f"{tokens} tokens", f"first in {arrivals[0] * 1000:.0f} ms"]
    if tokens > 1 and arrivals[-1] > arrivals[0]:
        figures.append(f"{(tokens - 1) / (arrivals[-1] - arrivals[0]):.0f} tokens/s")
    return f"[{', '.join(figures)}; {cached} of {usage['prompt_tokens']} prompt tokens cached]"
