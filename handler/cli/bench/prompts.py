"""A user's JSONL file of prompts as a workload."""

from pathlib import Path

from radixserve.engine.text.prompt_file import PromptFileError, read_prompt_file
from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.workloads import Request

_USED_KEYS = {"prompt", "messages", "max_tokens", "max_completion_tokens"}


def read_prompts(path: Path, max_tokens: int, ignore_eos: bool) -> tuple[list[Request], list[str]]:
    """Return the file's requests, and the keys in it that are not used, so that a typo can be seen."""
    try:
        lines, keys = read_prompt_file(path)
    except PromptFileError as error:
        raise BenchError(str(error)) from None
    requests = [
        Request(
            line.max_completion_tokens or line.max_tokens or max_tokens,
            line.prompt,
            line.messages,
            ignore_eos,
            min_prompt_tokens=len(line.prompt) if isinstance(line.prompt, list) else 0,
        )
        for line in lines.values()
    ]
    return requests, sorted(keys - _USED_KEYS)
