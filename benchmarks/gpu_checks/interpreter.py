"""Spares Triton's interpreter the work that changes no result, for rehearsals and for the tests."""

from dataclasses import replace
from functools import cache
from typing import Any


def speed_up_interpreter() -> None:
    from triton.runtime import interpreter  # only once TRITON_INTERPRET is set

    # Outside debug mode it computes overflow checks, and then ignores them.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the whole language again at each call of a helper, such as `tl.sum`. A launch has done that.
    patch_once = cache(interpreter._patch_lang)

    def call_helper(helper: Any, *arguments: Any, **options: Any) -> Any:
        patch_once(helper.fn)
        return helper.rewrite()(*arguments, **options)

    interpreter.InterpretedFunction.__call__ = call_helper
