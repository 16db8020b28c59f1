"""Translates a grammar and tries it, in a process of its own that may crash or run out of time.

Translating would hold the interpreter's lock, and llguidance can overflow the stack or compile for minutes.
The process reads a `Source` as JSON. It prints the definition and its warnings, or why there is none.
"""

import contextlib
import json
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .backend import definition_problem, parser_limits

CPU_SECONDS = 4
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**21  # what fits here fits the engine's threads several times over
_MAX_RECURSION = 20_000


def command() -> list[str]:
    """Runs this package under its own name, since importing it by its full name loads the whole engine."""
    folder = Path(__file__).parent
    program = f"import sys; sys.path.append(sys.argv[1]); from {folder.name} import trial; trial.main()"
    return [sys.executable, "-P", "-c", program, str(folder.parent)]


def _try(definition: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    # Only surviving counts. Faults are left to the real compile, which knows the model's special tokens.
    definition_problem(definition)
    LLMatcher(
        LLTokenizer("byte"), definition, log_level=0, limits=parser_limits(definition)
    ).compute_bitmask()


def main() -> None:
    from .translate import translate  # the engine imports this module too, and needs none of that

    limits = {resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: _MEMORY_BYTES}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError, OSError):  # the system's own is lower, or it has none
            resource.setrlimit(kind, (limit, limit))
    sys.setrecursionlimit(_MAX_RECURSION)
    try:
        definition, warnings = translate(json.load(sys.stdin))
    except ValueError as error:
        print(json.dumps({"error": str(error)}))
        return
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor(1).submit(_try, definition).result()
    print(json.dumps({"definition": definition, "warnings": warnings}))
