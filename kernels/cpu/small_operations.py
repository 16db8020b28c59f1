"""Kernels that stand in for torch's operations on small tensors, so that a recording stays one call.

Torch works out where each element comes from, by running the operation on the elements' addresses.
Results have torch's bits, but `topk` may rank ties and NaN differently, and an index out of range wraps.
"""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from radixserve.kernels.cpu.compiler import Kernel, inlined, kernel
from radixserve.kernels.cpu.memory import Bytes, Floats, Longs, Pointer, cast

_MAX_ELEMENTS = 2**14  # beside more, torch's own overhead hardly counts
_MAX_TOP = 16
_MOVES = {"cat", "stack", "clone", "repeat"}
_DTYPES = [torch.int32, torch.int64, torch.float32]
_INT32, _INT64, _FLOAT32 = range(3)
_ADD, _MULTIPLY, _DIVIDE, _REMAINDER = range(4)
_OPERATORS = {"add": _ADD, "add_": _ADD, "mul": _MULTIPLY, "floor_divide": _DIVIDE, "remainder": _REMAINDER}


class Substitute(NamedTuple):
    kernel: Kernel
    job: tuple[Any, ...]
    kept: Any = None  # what the job points to, beside the operation's own tensors


class _Run(NamedTuple):
    target: Bytes
    source: Bytes
    size: int
    row: Bytes  # an index that moves the source on by so many strides, or 0


class _Copy(NamedTuple):
    runs: Annotated[Any, _Run]
    num_runs: int
    index_type: int = 0
    stride: int = 0
    num_rows: int = 0


class _Operands(NamedTuple):
    target: Bytes
    left: Bytes
    right: Bytes


class _Arithmetic(NamedTuple):
    elements: Annotated[Any, _Operands]
    num_elements: int
    operator: int
    target_type: int
    left_type: int
    right_type: int


class _Top(NamedTuple):
    source: Floats
    num_rows: int
    width: int
    num_kept: int
    values: Floats
    columns: Longs


@inlined
def _read_integer(place: Bytes, kind: int) -> Any:
    return cast(place, "int32")[0] if kind == _INT32 else cast(place, "int64")[0]


@kernel(_Copy)
def copy(jobs: Pointer, _task: int, _worker: int) -> None:
    runs, count, index_type, stride, num_rows = jobs[0]
    for index in range(count):
        target, source, size, row = runs[index]
        if row:
            source += _read_integer(row, index_type) % num_rows * stride
        for offset in range(size):
            target[offset] = source[offset]


@kernel(_Arithmetic)
def compute(jobs: Pointer, _task: int, _worker: int) -> None:
    elements, count, operator, target_type, left_type, right_type = jobs[0]
    for index in range(count):
        target, left, right = elements[index]
        if target_type == _FLOAT32:
            x, y = cast(left, "float32")[0], cast(right, "float32")[0]
            cast(target, "float32")[0] = x + y if operator == _ADD else x * y
            continue
        m, n = _read_integer(left, left_type), _read_integer(right, right_type)
        if operator <= _MULTIPLY:
            result = m + n if operator == _ADD else m * n
        else:
            result = m // n if operator == _DIVIDE else m % n
        if target_type == _INT32:
            cast(target, "int32")[0] = result
        else:
            cast(target, "int64")[0] = result


@kernel(_Top)
def find_top(jobs: Pointer, _task: int, _worker: int) -> None:
    source, num_rows, width, count, values, columns = jobs[0]
    for _ in range(num_rows):
        for column in range(width):
            if column >= count and not source[column] > values[count - 1]:
                continue
            place = min(column, count - 1)
            while place and source[column] > values[place - 1]:
                values[place], columns[place] = values[place - 1], columns[place - 1]
                place -= 1
            values[place], columns[place] = source[column], column
        source, values, columns = source + width, values + count, columns + count


def substitute(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Substitute | None:
    """What fills `result` as the operation does, if there is a kernel for that."""
    name, tensors = func.overloadpacket.__name__, [x for x in tree_leaves(args) if isinstance(x, Tensor)]
    if name == "topk":
        return _top(args[0], *result) if len(args) == 2 and not kwargs else None
    if "out" in kwargs or not isinstance(result, Tensor) or not 0 < result.numel() <= _MAX_ELEMENTS:
        return None
    if name == "arange":
        return _copy(result, _addresses(constant := result.clone()), constant)
    has_one_type = all(each.dtype == result.dtype for each in tensors)
    if name == "copy_" and has_one_type:
        return _copy(result, _addresses(args[1]).expand_as(result))
    if name in _MOVES and has_one_type:
        return _copy(result, func(*tree_map_only(Tensor, _addresses, args), **kwargs))
    if name == "_to_copy" and not result.is_floating_point():
        return _arithmetic(_ADD, result, args[0], 0)
    if name == "sub" and len(args) == 2 and not kwargs and not isinstance(args[1], Tensor):
        return _arithmetic(_ADD, result, args[0], -args[1])
    if name in _OPERATORS and len(args) == 2 and not kwargs:
        return _arithmetic(_OPERATORS[name], result, *args)
    if name == "gather" and not kwargs:
        source, dim, index = args
        firsts = _addresses(source.narrow(dim, 0, 1)).gather(dim, torch.zeros_like(index))
        return _gather(result, source, dim, firsts, index)
    if (name == "index" and len(args[1]) == 1) or (name == "index_select" and args[1] == 0):
        is_dense = args[0][0].is_contiguous() and result.is_contiguous()
        return _gather(result, args[0], 0, torch.tensor(args[0].data_ptr()), tensors[1]) if is_dense else None
    return None


def _addresses(tensor: Tensor) -> Tensor:
    addresses = torch.full(tensor.shape, tensor.data_ptr())
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        addresses.movedim(dim, -1).add_(torch.arange(size) * (stride * tensor.itemsize))
    return addresses


def _table(*columns: Tensor) -> Tensor:
    return torch.stack([each.flatten() for each in torch.broadcast_tensors(*columns)], 1)


def _copy(result: Tensor, sources: Tensor, constant: Tensor | None = None) -> Substitute:
    pairs = _table(_addresses(result), sources)
    starts = (pairs.diff(dim=0, prepend=pairs[:1]) != result.itemsize).any(1).nonzero()[:, 0]
    sizes = starts.diff(append=torch.tensor([len(pairs)])) * result.itemsize
    runs = _table(*pairs[starts].T, sizes, torch.tensor(0))
    return Substitute(copy, _Copy(runs.data_ptr(), len(runs)), (runs, constant))


def _gather(result: Tensor, source: Tensor, dim: int, firsts: Tensor, index: Tensor) -> Substitute | None:
    """Each index fills an equal run of the result. `firsts` has where an index of 0 would read."""
    if index.dtype not in _DTYPES[:_FLOAT32]:
        return None
    targets = _addresses(result).view(*index.shape, -1)[..., 0]
    runs = _table(targets, firsts, torch.tensor(result.nbytes // index.numel()), _addresses(index))
    rows = _DTYPES.index(index.dtype), source.stride(dim) * source.itemsize, source.shape[dim]
    return Substitute(copy, _Copy(runs.data_ptr(), len(runs), *rows), runs)


def _arithmetic(operator: int, result: Tensor, *given: Any) -> Substitute | None:
    operands = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=result.dtype) for x in given]
    dtypes = [each.dtype for each in (result, *operands)]
    are_floats = set(dtypes) == {torch.float32} and operator <= _MULTIPLY
    if not are_floats and not set(dtypes) <= set(_DTYPES[:_FLOAT32]):
        return None
    table = _table(*map(_addresses, (result, *operands)))
    job = _Arithmetic(table.data_ptr(), len(table), operator, *map(_DTYPES.index, dtypes))
    return Substitute(compute, job, (table, operands))


def _top(source: Tensor, values: Tensor, columns: Tensor) -> Substitute | None:
    count, width = values.shape[-1], source.shape[-1]
    if source.dtype != torch.float32 or not source.is_contiguous() or not 0 < count <= _MAX_TOP:
        return None
    job = _Top(
        source.data_ptr(), source.numel() // width, width, count, values.data_ptr(), columns.data_ptr()
    )
    return Substitute(find_top, job)
