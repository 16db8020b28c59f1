"""Lead the team through whole decoder layers in one compiled call."""

from typing import Annotated, Any, NamedTuple

from radixserve.kernels.cpu import matmul, norm, rounding
from radixserve.kernels.cpu.attention import BUNDLE_ROWS, Attention, Heads
from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.matmul import ADD, ASSIGN, Multiplication, Weights
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, address_of
from radixserve.kernels.cpu.norm import Normalization
from radixserve.kernels.cpu.pages import Cache
from radixserve.kernels.cpu.plan import Queries, Sequences, bundle_queries, list_queries, select_queries
from radixserve.kernels.cpu.rounding import Rounding
from radixserve.kernels.cpu.team import Crew, announce, run_tasks
from radixserve.kernels.cpu.tiles import Rows


class Attender(NamedTuple):
    """One layer's attention, with the kernels for its type of KV."""

    heads: Heads
    cache: Cache
    store_kernel: int
    attend_kernel: int


class Dense(NamedTuple):
    """One layer's weights."""

    attention_norm: Floats
    qkv: Weights
    output: Weights
    attention_output_norm: Floats
    mlp_norm: Floats
    gate_up: Weights
    activation: int  # how `gate_up` finishes
    down: Weights
    mlp_output_norm: Floats
    eps: float


class Layer(NamedTuple):
    dense: Dense
    attender: Attender


class Step(NamedTuple):
    """A batch, and room to plan and run its attention."""

    crew: Crew
    sequences: Sequences
    queries: Queries
    bundle_starts: Ints
    scratch: Rows


class Tools(NamedTuple):
    """What the dense parts of a layer run on."""

    crew: Crew
    multiply_kernel: int
    norm_kernel: int
    rounded: Rows  # room for the input of a quantized matrix


class AttentionPass(NamedTuple):
    step: Step
    attender: Attender
    qkv: Rows
    result: Rows


class StackPass(NamedTuple):
    step: Step
    tools: Tools
    layers: Annotated[Any, Layer]
    num_layers: int
    widest_layer: int  # has the widest window, so its block tables tell best what is shared
    hidden: Rows
    rows: Ints  # the tokens to finish
    num_rows: int  # -1 to finish them all, in place
    result: Rows
    selected: Queries
    narrow: Rows  # room for a row of hidden state or of attention's output
    wide: Rows  # room for a row of QKV, of the MLP or of hidden state


@compiled
def _bundle(step: Step, attender: Attender, queries: Queries, count: int) -> int:
    """Make bundles as large as the cache allows, but enough of them to go round the team."""
    heads = attender.heads
    fitting = BUNDLE_ROWS * heads.num_kv_heads // heads.num_heads
    largest = max(1, min(fitting, ceil_divide(count * heads.num_kv_heads, step.crew.size)))
    return bundle_queries(attender.cache, queries, count, largest, step.bundle_starts)


@inlined
def _attention(
    step: Step, attender: Attender, queries: Queries, num_bundles: int, qkv: Rows, result: Rows
) -> Attention:
    heads, cache, _, _ = attender
    return Attention(
        heads, cache, step.sequences, qkv, queries, step.bundle_starts, num_bundles, result, step.scratch
    )


@kernel(AttentionPass)
def run_attention(jobs: Pointer, _task: int, _worker: int) -> None:
    step, attender, qkv, result = jobs[0]
    count = list_queries(step.sequences, step.queries)
    num_bundles = _bundle(step, attender, step.queries, count)
    job = address_of(_attention(step, attender, step.queries, num_bundles, qkv, result))
    run_tasks(step.crew, attender.store_kernel, job, count)
    run_tasks(step.crew, attender.attend_kernel, job, num_bundles * attender.heads.num_kv_heads)


@kernel(StackPass)
def run_stack(jobs: Pointer, _task: int, _worker: int) -> None:
    step, tools, layers, num_layers, widest, hidden, rows, num_rows, result, selected, narrow, wide = jobs[0]
    crew, queries = step.crew, step.queries
    count = list_queries(step.sequences, queries)
    num_bundles = _bundle(step, layers[widest].attender, queries, count)
    for index in range(num_layers):
        dense, attender = layers[index]
        _normalize(tools, dense, hidden, count, dense.attention_norm, narrow, ASSIGN)
        _announce(crew, dense.output)
        _multiply(tools, narrow, count, dense.qkv, wide, ASSIGN)
        job = address_of(_attention(step, attender, queries, num_bundles, wide, narrow))
        run_tasks(crew, attender.store_kernel, job, count)

        if index == num_layers - 1 and num_rows >= 0:
            # All KV is stored, so only the tokens that were asked for go on.
            list_queries(step.sequences, queries)
            kept = select_queries(queries, count, rows, num_rows, selected)
            num_bundles = _bundle(step, attender, selected, kept)
            _gather(hidden, selected, kept, dense.qkv.inputs, result)
            queries, hidden, count = selected, result, num_rows

        job = address_of(_attention(step, attender, queries, num_bundles, wide, narrow))
        run_tasks(crew, attender.attend_kernel, job, num_bundles * attender.heads.num_kv_heads)
        _announce(crew, dense.gate_up)
        _add_update(tools, dense, narrow, count, dense.output, dense.attention_output_norm, wide, hidden)
        _normalize(tools, dense, hidden, count, dense.mlp_norm, narrow, ASSIGN)
        _announce(crew, dense.down)
        _multiply(tools, narrow, count, dense.gate_up, wide, dense.activation)
        _announce(crew, layers[(index + 1) % num_layers].dense.qkv)
        _add_update(tools, dense, wide, count, dense.down, dense.mlp_output_norm, narrow, hidden)


@inlined
def _announce(crew: Crew, weights: Weights) -> None:
    announce(crew, weights.data, weights.plane_stride)


@inlined
def _gather(hidden: Rows, queries: Queries, count: int, size: int, result: Rows) -> None:
    for index in range(count):
        source = hidden.data + queries[index].token * hidden.stride
        target = result.data + queries[index].row * result.stride
        for column in range(size):
            target[column] = source[column]


@inlined
def _add_update(
    tools: Tools,
    dense: Dense,
    x: Rows,
    count: int,
    weights: Weights,
    weight: Floats,
    spare: Rows,
    hidden: Rows,
) -> None:
    """hidden += x @ weights, through a norm if it has a `weight`."""
    if weight:
        _multiply(tools, x, count, weights, spare, ASSIGN)
        _normalize(tools, dense, spare, count, weight, hidden, ADD)
    else:
        _multiply(tools, x, count, weights, hidden, ADD)


@compiled
def _multiply(tools: Tools, x: Rows, count: int, weights: Weights, result: Rows, finish: int) -> None:
    if weights.round_kernel:
        rounding_job = Rounding(x, count, weights.inputs, tools.rounded)
        run_tasks(
            tools.crew, weights.round_kernel, address_of(rounding_job), rounding.count_tasks(rounding_job)
        )
        x = tools.rounded
    job = Multiplication(x, count, weights, result, finish)
    run_tasks(tools.crew, tools.multiply_kernel, address_of(job), matmul.count_tasks(job))


@inlined
def _normalize(
    tools: Tools, dense: Dense, x: Rows, count: int, weight: Floats, result: Rows, finish: int
) -> None:
    job = Normalization(x, count, dense.qkv.inputs, weight, dense.eps, result, finish)
    run_tasks(tools.crew, tools.norm_kernel, address_of(job), norm.count_tasks(job))
