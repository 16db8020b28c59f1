"""Teach Numba new operations, each given as a function that emits LLVM IR."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

Emit = Callable[..., Any]  # takes an IR builder, then the operands

INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def instruction(result: Any, *operands: Any) -> Callable[[Emit], Any]:
    """Make an emitter callable from compiled code. Operands are cast to these types; None takes any."""

    def decorate(emit: Emit) -> Any:
        @functools.wraps(emit)
        def define(_: Any, *given: Any) -> Any:
            signature = result(
                *(declared or actual for declared, actual in zip(operands, given, strict=True))
            )
            return signature, lambda context, builder, _, values: emit(builder, *values)

        return intrinsic(define)

    return decorate


def define_operator(operator: Any, kind: type, signature: Callable[[Any], Any], emit: Emit) -> None:
    """Define a binary operator for a Numba type of class `kind`, which `signature` is given."""

    def infer(left: Any, right: Any) -> Any:
        ours = [operand for operand in (left, right) if isinstance(operand, kind)]
        return signature(ours[0]) if ours else None

    type_callable(operator)(lambda _: infer)
    lower_builtin(operator, kind, types.Any)(lambda context, builder, _, values: emit(builder, *values))


def call_external(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)
