"""Raw pointers, and structs that Python and compiled code both understand.

A struct is a NamedTuple whose fields are ints, floats, pointers or structs. Python gives a pointer as
its address, or 0 for none. Nothing here keeps memory alive or checks bounds.
"""

import functools
import operator
import struct
from typing import Annotated, Any, get_args

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from radixserve.kernels.cpu.instructions import (
    INT8,
    INT32,
    INT64,
    call_external,
    define_operator,
    instruction,
)

Pointer = Any
Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Halves = Annotated[Any, "float16"]
Longs = Annotated[Any, "int64"]
Bytes = Annotated[Any, "uint8"]
Stored = Annotated[Any, None]  # points to the element that the kernel was compiled for

CACHE_LINE = 64
STREAMS = 8  # most cores read memory fastest from several places at once

# Numba has no scalars for these elements, so indexing gives their bits. Vectors decode them.
_CARRIERS = {
    "float16": "uint16",
    "bfloat16": "uint16",
    "bfloat16_pairs": "uint16",
    "bfloat16x2": "uint16",
    "int16x2": "int16",
    "float12_pairs": "int8",
    "int8_pairs": "int8",
    "int4_pairs": "int8",
    "uint8x4": "uint8",
}


class PointerType(types.CPointer):  # type: ignore[misc]
    """Compiled code can index a pointer, add a number of items to it, and test it for null."""

    def __init__(self, element: Any) -> None:
        self.element = element
        named = isinstance(element, str)
        carrier = named and ("uint8" if element.startswith("codes") else _CARRIERS.get(element, element))
        super().__init__(getattr(types, carrier) if carrier else element)
        self.name = f"{element}_pointer"

    @property
    def key(self) -> Any:
        return self.element


register_model(PointerType)(models.PointerModel)
for _add in (operator.add, operator.iadd):
    define_operator(
        _add,
        PointerType,
        lambda pointer: pointer(pointer, types.int64),
        lambda builder, pointer, items: builder.gep(pointer, [items]),
    )
type_callable(bool)(lambda _: lambda value: types.boolean if isinstance(value, PointerType) else None)
lower_builtin(bool, PointerType)(lambda context, builder, _, values: cgutils.is_not_null(builder, *values))


def numba_type(annotation: Any, stored: str = "uint8") -> Any:
    """The Numba type of a struct or of one of its fields. `Annotated[Any, S]` points to structs S."""
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    if hasattr(annotation, "_fields"):
        fields = [numba_type(field, stored) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    element = get_args(annotation)[1] or stored
    return PointerType(element if isinstance(element, str) else numba_type(element, stored))


def to_bytes(value: tuple[Any, ...]) -> bytes:
    """Lay a struct out as compiled code reads it."""
    layout, nested = _layout(type(value))
    fields = list(value)
    for index in nested:
        fields[index] = to_bytes(fields[index])
    return layout.pack(*fields)


def struct_bytes(struct_class: type) -> int:
    return _layout(struct_class)[0].size


@functools.cache
def _layout(struct_class: type) -> tuple[struct.Struct, list[int]]:
    fields = list(struct_class.__annotations__.values())
    nested = [index for index, field in enumerate(fields) if hasattr(field, "_fields")]
    codes = ["d" if field is float else "q" for field in fields]
    for index in nested:
        codes[index] = f"{struct_bytes(fields[index])}s"
    return struct.Struct("".join(codes)), nested


def _cast(_: Any, pointer: Any, element: Any) -> Any:
    """View memory as the element with this name, as this struct, or as the element of this other pointer."""
    result = element
    if not isinstance(element, PointerType):
        is_struct = isinstance(element, types.NamedTupleClass)
        result = PointerType(numba_type(element.instance_class) if is_struct else element.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(pointer, element), emit


def _on_stack(_: Any, count: Any) -> Any:
    """Room for a constant number of floats. LLVM keeps them in registers if all indices are constant."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            array = builder.alloca(ir.FloatType(), count.literal_value)
        array.align = CACHE_LINE
        return array

    return PointerType("float32")(count), emit


def _address_of(_: Any, value: Any) -> Any:
    """The address of a copy of a struct, which lasts until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), INT64)

    return types.int64(numba_type(value.instance_class)), emit


def _add_bytes(_: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        moved = builder.gep(builder.bitcast(values[0], INT8.as_pointer()), [values[1]])
        return builder.bitcast(moved, values[0].type)

    return pointer(pointer, types.int64), emit


@instruction(PointerType("float32"))
def no_floats(builder: Any) -> Any:
    """The null pointer."""
    return ir.FloatType().as_pointer()(None)


add_bytes = intrinsic(_add_bytes)
cast = intrinsic(prefer_literal=True)(_cast)
on_stack = intrinsic(prefer_literal=True)(_on_stack)
address_of = intrinsic(_address_of)


def emit_move(builder: Any, pointer: Any, *terms: tuple[Any, Any]) -> Any:
    """Emit a pointer moved by a sum of products, in bytes."""
    moved = builder.bitcast(pointer, INT8.as_pointer())
    for factors in terms:
        offset = builder.mul(*(INT64(each) if isinstance(each, int) else each for each in factors))
        moved = builder.gep(moved, [offset])
    return builder.bitcast(moved, pointer.type)


def emit_prefetch(builder: Any, pointer: Any, write: bool = False) -> None:
    """Start fetching a cache line. Any address is safe."""
    line, keep_near, data = builder.bitcast(pointer, INT8.as_pointer()), INT32(3), INT32(1)
    call_external(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT32(int(write)), keep_near, data)


@instruction(types.void, None)
def prefetch(builder: Any, pointer: Any) -> None:
    emit_prefetch(builder, pointer)


@instruction(types.void, None)
def prefetch_to_write(builder: Any, pointer: Any) -> None:
    emit_prefetch(builder, pointer, write=True)
