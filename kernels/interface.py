"""What the engine asks of a kernel back end.

Index tensors are int32 and live on the back end's device. No operation waits for the device. On CPU,
and on a GPU in deterministic mode, a token's result never depends on the other tokens in its batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

Quantization = Literal["int8", "int4", "fp8"]  # "fp8" may round a product's inputs too
KVDtype = Literal["float32", "float16", "bfloat16", "int16", "int8", "fp8"]
Precision = Literal["float32", "float16", "bfloat16", "int16", "int8"]
Gate = Literal["silu", "gelu_tanh", "sigmoid", None]
# "clamped_swiglu" is gpt-oss's. With gate and up cut off at the limit, it gives
# gate * sigmoid(alpha * gate) * (up + 1). "geglu" gates with the exact GELU, and "relu2" is a ReLU's square.
PlainActivation = Literal["relu2", "relu", "gelu", "tanh"]  # these have no second part
Activation = Literal["silu", "gelu_tanh", "geglu", "clamped_swiglu", PlainActivation]
PLAIN_ACTIVATIONS = get_args(PlainActivation)
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
Matrix = Any  # a `Projection`, or what a back end has packed one into
Value = Any  # activations, a row for each token: a tensor, or what stands for one while a back end records


@dataclass(frozen=True)
class PoolSpec:
    """The shape of a KV page: the keys and values of `page_size` tokens in every layer of a pool."""

    num_layers: int
    num_kv_heads: int
    head_dim: int
    page_size: int  # a power of two from 16 to 256
    dtype: KVDtype  # the integers and fp8 have one scale per token and head; int16 is for CPUs
    latent: bool = False  # only keys are stored, as each value is a part of its key


@dataclass(frozen=True)
class KVPool:
    """Pages of KV, and the block table of each decoder slot.

    A page is one contiguous row of bytes, laid out as its back end likes, so it can be moved without
    being understood. Bytes never written may hold anything, NaN included. Sequences that have the same page
    at an index have the same KV up to there, so a back end may read it once for all of them.
    """

    spec: PoolSpec
    pages: Tensor  # uint8 [num_pages, page_bytes]
    block_tables: Tensor  # [num_slots, max_pages]; updated in place between steps


@dataclass(frozen=True)
class RecurrentSpec:
    """A causal convolution of each of `channels`, and unless there are no heads, a matrix state for each.

    With heads, the channels are the queries, the keys and the values. Runs of heads share a query and a key.
    """

    conv_width: int
    channels: int
    num_heads: int = 0
    num_key_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    delta_rule: bool = False  # a gated delta net, and not Mamba-2

    @property
    def input_width(self) -> int:
        """The channels, then each head's time step, then for the delta rule each head's learning rate."""
        return self.channels + self.num_heads * (1 + self.delta_rule)

    @property
    def channel_widths(self) -> list[int]:
        keys = self.num_key_heads * self.key_dim
        return [keys, keys, self.output_width] if self.num_heads else [self.channels]

    @property
    def output_width(self) -> int:
        return self.num_heads * self.value_dim or self.channels

    def pool_spec(self, num_layers: int) -> "StatePoolSpec":
        return StatePoolSpec(num_layers, self)


@dataclass(frozen=True)
class StatePoolSpec:
    """The shape of a state page: one sequence's state in every layer of a pool, in float32."""

    num_layers: int
    layer: RecurrentSpec


# The columns of a slot's row in a `StatePool`. From CHECKPOINTS on come any number of pairs (length, page).
STATE_PAGE, NUM_DRAFTS, FIRST_DRAFT, CHECKPOINTS = range(4)


@dataclass(frozen=True)
class StatePool:
    """Pages of recurrent state, and what each decoder slot does with them in this step.

    A sequence's new tokens are text, and then NUM_DRAFTS draft nodes. The text advances its own STATE_PAGE,
    which isn't read at position 0. The nodes change no page, and leave their inputs in `drafts`, from row
    FIRST_DRAFT on. If the text reaches the length of a checkpoint, the state there goes to its page too.
    Checkpoints are in ascending order, and those with a length outside the text are skipped.
    """

    spec: StatePoolSpec
    pages: Tensor  # uint8 [num_pages, page_bytes]
    block_tables: Tensor  # [num_slots, CHECKPOINTS + 2 * max_checkpoints]; updated in place between steps
    drafts: Tensor  # uint8 [the most nodes in a step, draft_bytes]


@dataclass(frozen=True)
class LayerCache:
    """Where one mixer keeps its KV or its state."""

    pool: Any  # a `KVPool` or a `StatePool`
    layer: int  # counted within the pool


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    # float32 [max_positions, rotary_dim]: cosines, then sines. Element i of a head turns with element
    # i + rotary_dim / 2, and elements from rotary_dim on stay as they are.
    rope: Tensor | None = None
    # A token at position p sees positions p - window + 1 to p. Block-table entries of pages that lie
    # wholly before the window of a sequence's first new token are stale and must not be read.
    window: int | None = None
    soft_cap: float | None = None  # scaled scores become soft_cap * tanh(score / soft_cap)
    # Multimodal RoPE. int32 [rotary_dim / 2]: the column of `Batch.rope_positions` that turns each pair.
    rope_axes: Tensor | None = None
    bidirectional: bool = False  # a token sees on to `Batch.last_visible`; its window starts as usual
    lookahead: int | None = None  # and no further than so many positions past its own
    # float32 [num_heads, 2 * max_positions - 1], on the device: added to the scaled score, by the key's
    # position less the query's, with 0 in the middle. It doesn't go with a soft cap or a tree.
    position_bias: Tensor | None = None
    gated: bool = False  # each element of the result is multiplied by the sigmoid of its gate
    shares_kv: bool = False  # it stores nothing, and is given the cache of an earlier layer with its window
    # Latent attention: the first `latent_dim` elements of a key are also its value, and are all that the
    # key's norm covers. RoPE turns the elements after them, of queries too.
    latent_dim: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def qkv_widths(self) -> tuple[int, int, int, int]:
        """Of the queries, keys, values and gates, which lie end to end in a token's row."""
        keys = 0 if self.shares_kv else self.num_kv_heads * self.head_dim
        gates = self.num_heads * self.value_dim if self.gated else 0
        return self.num_heads * self.head_dim, keys, 0 if self.latent_dim else keys, gates

    def pool_spec(self, num_layers: int, page_size: int, dtype: KVDtype) -> PoolSpec:
        return PoolSpec(num_layers, self.num_kv_heads, self.head_dim, page_size, dtype, self.latent_dim > 0)


MixerSpec = AttentionSpec | RecurrentSpec


@dataclass(frozen=True)
class TreeMask:
    """Draft trees, whose nodes are stored in index order but attend along their own path.

    In sequence s, position p of the history of token t is stored at index p if p < starts[s], and
    otherwise at starts[s] + paths[t, p - starts[s]]. A sequence without a tree has starts[s] = kv_lens[s].
    A node's result equals that of the same path computed as plain text.
    """

    starts: Tensor  # [num_sequences]
    paths: Tensor  # [num_tokens, max_depth]; a node's path ends with the node itself


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, laid end to end.

    The n new tokens of sequence s are stored at indices kv_lens[s] - n onwards of its block table.
    Padding is allowed: sequences with no tokens (and kv_lens 0), and tokens from query_starts[-1] on,
    which store nothing and whose results are unspecified. The integer fields only size launches, so a
    captured CUDA graph stays valid when the tensors' contents change within them.
    """

    positions: Tensor  # [num_tokens]
    query_starts: Tensor  # [num_sequences + 1]
    kv_lens: Tensor  # [num_sequences], new tokens included
    slots: Tensor  # [num_sequences], rows of the block tables
    num_generation: int  # this many sequences come first, with at most one token each and no tree
    max_kv_len: int  # an upper bound on kv_lens
    tree: TreeMask | None = None
    # [num_tokens, 3]: rows of the RoPE table, for layers with `rope_axes`. None stands for `positions`.
    rope_positions: Tensor | None = None
    # [num_tokens]: the last position that each token sees in `bidirectional` layers. That is its own, or
    # the last of its image, which must be stored by this batch's end. None stands for `positions`.
    # It comes with `rope_positions`, and has their stride.
    last_visible: Tensor | None = None
    adapters: Tensor | None = None  # [num_tokens]: the slot of each token's LoRA adapter, or -1


@dataclass(frozen=True)
class Projection:
    """A matrix [outputs, inputs] of any size, as the checkpoint stores it.

    A part is a tensor of bfloat16, float16 or float32, or else `Quantized`, and is then never rounded again.
    """

    parts: tuple[Any, ...]  # their outputs lie end to end
    bias: Tensor | None = None
    gate: Activation | None = None  # makes the result gate(first part) * second part, after the bias

    @classmethod
    def of(cls, weight: Any) -> "Projection":
        return weight if isinstance(weight, Projection) else cls((weight,))


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to a projection, before its gate, in float32.

    Output o gains up[o] @ (down[modules[o]] @ x): parts that a checkpoint stores apart are adapted apart.
    """

    down: Tensor  # [num_modules, rank, inputs]
    up: Tensor  # [outputs, rank]
    modules: Tensor  # [outputs]


class AdapterSlots(Protocol):
    """Room for some adapters' updates of one matrix."""

    def pack(self, update: LowRank | None) -> Any:
        """The slow part of loading one, which any thread may do."""

    def install(self, slot: int, packed: Any) -> None:
        """For the steps that are launched from now on."""


@dataclass(frozen=True)
class Adapted:
    """A packed matrix, to whose product `Operations.linear` adds the update of each token's adapter."""

    matrix: Matrix
    slots: Any  # `AdapterSlots`


@dataclass(frozen=True)
class HeadMatrices:
    """A matrix for each head, as latent attention absorbs into its queries and its results."""

    weight: Tensor  # [num_heads, outputs, inputs]; small, and so never quantized

    def pack(self, backend: "Backend", _: Quantization | None) -> Any:
        return backend.pack_heads(self.weight)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or with a bias LayerNorm, which first subtracts the row's mean."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class HeadNorms:
    """RMSNorm of each head, before RoPE. None leaves those heads as they are."""

    query: Tensor | None
    key: Tensor | None
    eps: float
    value: Tensor | None = None


@dataclass(frozen=True)
class Recurrence:
    """The weights of a recurrent mixer between its two projections.

    With heads, SiLU follows the convolution. A head's time step is t = softplus(input + step_bias), within
    `step_limits`. Its state S decays by exp(-decay_rate * t), takes in the token, and gives S query:
    - Mamba-2 adds t * value key^T to S, and skip * value to the result.
    - The delta rule scales keys to length 1 and queries to key_dim ** -0.5, and adds
      sigmoid(learning rate) * (value - S key) key^T to S.
    """

    spec: RecurrentSpec
    taps: Tensor  # [conv_width, channels]; the last is for the token itself
    conv_bias: Tensor | None = None
    decay_rate: Tensor | None = None  # [num_heads], like the next two
    step_bias: Tensor | None = None
    skip: Tensor | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True)
class SamplingState:
    """Each decoder slot's sampling settings, one row per slot."""

    temperature: Tensor  # float32; 0 picks the largest logit (the lowest id of equals), else >= 1e-5
    top_k: Tensor  # int32; 0 keeps every token
    top_p: Tensor  # float32; 1 keeps every token, and 0 only the likeliest
    min_p: Tensor  # float32; 0 keeps every token
    seed: Tensor  # int64


# The columns of `LogitEdits.settings`. The first two say whether the slot's rows of the tables are in use.
HAS_MARKS, HAS_BIAS, REPETITION, FREQUENCY, PRESENCE, MIN_LENGTH = range(6)
# A token's mark is the sum of these, with an OCCURRENCE for each time that it is in the reply.
IN_PROMPT, ENDS_REPLY, BANNED, OCCURRENCE = 1, 2, 4, 8
# Finite, so that a grammar which allows nothing but banned tokens still gets one of them.
BAN = -1e30


@dataclass(frozen=True)
class LogitEdits:
    """Each decoder slot's penalties, biases and bans, in the order in which they apply.

    The repetition penalty divides the positive logits, and multiplies the others, of the tokens in the prompt
    or the reply. Those in the reply then lose count * frequency + presence. After the bias, BAN is added for
    a banned token, and for one that ends the reply at a position below the minimum length.
    """

    settings: Tensor  # float64 [num_slots, 6]
    marks: Tensor  # int32 [num_slots, vocabulary]
    bias: Tensor  # float32 [num_slots, vocabulary]


@dataclass(frozen=True)
class EditedRows:
    """The places at which tokens are drawn, one for each row of the logits."""

    slots: Tensor
    positions: Tensor
    drafted: Tensor | None = None  # [num_rows, depth], padded with -1: tokens that count as in the reply too
    masks: Tensor | None = None  # int32 [num_masks, words]: a bit for each allowed token, the lowest first
    mask_rows: Tensor | None = None  # each row's mask, or -1


class Operations(Protocol):
    """What blocks are written in, for one call of a `LayerStack`. They run at once, or are recorded."""

    def linear(self, x: Value, matrix: Matrix) -> Value: ...

    def normalize(self, x: Value, norm: Norm) -> Value: ...

    def normalize_hidden(self, hidden: Value, norm: Norm) -> Value:
        """As the hidden state from here on, which may be overwritten."""

    def linear_heads(self, x: Value, matrices: Any) -> Value:
        """Each head of x times its own of the `HeadMatrices`. Elements past the inputs follow unchanged."""

    def join(self, first: Value, second: Value) -> Value:
        """Each token's two rows, end to end."""

    def attend(
        self,
        qkv: Value,
        spec: AttentionSpec,
        cache: LayerCache,
        norms: HeadNorms | None,
        sinks: Tensor | None = None,
    ) -> Value:
        """As `Backend.attend`. `sinks` [num_heads] are scores, as they stand, of a position of value zero."""

    def recur(self, x: Value, recurrence: Recurrence, cache: LayerCache) -> Value:
        """Token by token, so that a state has the same bits however its tokens were chunked or batched."""

    def columns(self, x: Value, start: int, stop: int) -> Value:
        """A part of each row, which is not copied."""

    def gate(self, x: Value, gates: Value, activation: Gate) -> Value:
        """x * activation(gates), where a token has a gate for each element, or one for all."""

    def norm_groups(self, x: Value, norm: Norm, size: int) -> Value:
        """RMSNorm of each run of `size` elements. The weight is as long as a whole row."""

    def experts(self, x: Value, packed: Any, shared: Value | None, routed_by: Value | None = None) -> Value:
        """`shared`, plus the weighted results of each token's experts. No other expert is read.

        The router reads `routed_by`, or else x.
        """

    def add(self, x: Value, other: Value) -> Value:
        """x may be overwritten."""

    def select(self, x: Value) -> Value:
        """The rows that the call asked for. Later attention takes in every token, and gives only these."""

    def add_and_norm(
        self, hidden: Value, update: Value, scale: float, update_norm: Norm | None, next_norm: Norm | None
    ) -> tuple[Value, Value]:
        """hidden + scale * update_norm(update), and next_norm of that. No earlier value may be used again."""

    def call(self, function: Callable[[Tensor], Tensor], x: Value) -> Value:
        """Hand the latest result to a function that keeps its shape, such as a sum over ranks."""


class LayerStack(Protocol):
    """Consecutive layers, bound to their caches and fused as far as the back end can."""

    def __call__(
        self, hidden: Tensor, batch: Batch, rows: Tensor | None = None, normed: Tensor | None = None
    ) -> Tensor:
        """Run `hidden` [num_tokens, hidden_size] through the layers, which may overwrite it.

        Every token's KV is stored. The result holds the tokens that `rows` names (in any order, perhaps
        repeated or none), or all of them. `normed`, if given, is the first mixer's input.
        """


Fusable = Callable[[Operations, Value, Value | None], Value]  # of a `LayerStack`'s hidden and normed


@dataclass(frozen=True)
class GreedyLogits:
    """The logits of a few rows. Only each row's largest and its equals are exact: the others are lower."""

    compute: Callable[[Tensor], Tensor]
    max_rows: int  # for which it is faster than the whole head


class Backend(Protocol):
    """The kernels of one kind of device."""

    device: torch.device
    dtype: torch.dtype  # of activations
    precision: Precision  # what the inputs of products are rounded to

    def pack_matrix(self, weight: Projection | Tensor, quantization: Quantization | None = None) -> Matrix:
        """Copy a matrix to the device. A tensor stands for a projection of one part, and is rounded least."""

    def adapter_slots(self, matrix: Matrix, modules: Tensor, count: int, max_rank: int) -> AdapterSlots:
        """For a packed matrix whose updates all have these `LowRank.modules`."""

    def pack_heads(self, weight: Tensor) -> Any:
        """Copy the weight of `HeadMatrices` to the device."""

    def pack_experts(self, stored: Any, quantization: Quantization | None = None) -> Any:
        """Copy `Experts` to the device."""

    def fuse(self, function: Fusable) -> LayerStack:
        """Run a function on this back end's operations."""

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """Rows of a matrix, so that tied embeddings are stored once."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x @ matrix.T, with the bias or gate of its `Projection`, in the activations' dtype."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x @ matrix.T, as contiguous float32."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalize each row, and scale it by a float32 weight on the device."""

    def page_bytes(self, spec: PoolSpec | StatePoolSpec) -> int:
        """The size of one row of a pool's `pages`."""

    def draft_bytes(self, spec: StatePoolSpec) -> int:
        """The size of one row of `StatePool.drafts`."""

    def accept_drafts(self, pool: StatePool, pages: Tensor, rows: Tensor) -> None:
        """Advance each page in place by its `rows` of `pool.drafts`, which are padded with -1 at the end."""

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch) -> Tensor:
        """Apply RoPE, store the new keys and values, and attend causally to the KV as stored.

        `qkv` is [num_tokens, sum(spec.qkv_widths)] and may be overwritten. The result is
        [num_tokens, num_heads * value_dim].
        """

    def copy_pages(self, pool: KVPool | StatePool, sources: Tensor, targets: Tensor) -> None:
        """Copy whole pages, as if one after another: a page may be a target and later a source."""

    def move_tokens(self, pool: KVPool, slots: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Copy tokens' KV between indices of their slots' block tables, reading all before writing any."""

    def edit_logits(self, logits: Tensor, edits: LogitEdits, rows: EditedRows) -> None:
        """Apply the edits in place to contiguous logits, and then make those that a mask forbids -inf."""

    def sample(self, logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
        """Draw one token id (int32) per row of float32 `logits`, which may hold -inf and are left intact.

        Temperature applies first, then top_k, then top_p over what top_k kept, then min_p. Tokens that
        tie with the last one kept are kept too. The draw is the Gumbel-max over the kept tokens, with
        noise that depends only on the slot's seed, the row's position and the token id. Even a row of
        NaN gives an id inside the vocabulary.
        """
