"""Tries a grammar in a process of its own: llguidance can overflow the stack, or compile for minutes.

It runs as a script, so that it starts in milliseconds. It reads a notation and a text as JSON, and prints
llguidance's definition of the grammar, or the reason why there is none.
"""

import contextlib
import json
import resource
import sys
import threading
from typing import Any

CPU_SECONDS = 2
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # what fits here fits the engine's threads several times over


def _try(notation: Any, text: str) -> None:
    from llguidance import LLMatcher, LLTokenizer, grammar_from

    try:
        definition = grammar_from(notation, text)
    except (ValueError, RecursionError) as error:
        print(json.dumps({"error": str(error)}))
        return
    # Only surviving counts. Faults are left to the real compile, which knows the model's special tokens.
    LLMatcher.validate_grammar(definition)
    LLMatcher(LLTokenizer("byte"), definition, log_level=0).compute_bitmask()
    print(json.dumps({"definition": definition}))


def _main() -> None:
    limits = {resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: _MEMORY_BYTES}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError, OSError):  # the system's own is lower, or it has none
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try, args=json.load(sys.stdin)).start()


if __name__ == "__main__":
    _main()
