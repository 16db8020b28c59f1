"""Our two entries in transformers' attention interface: one describes a model's layers, one runs them."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from radixserve.engine.types.errors import StartupError
from radixserve.kernels.interface import AttentionSpec

_PROBING, _SERVING = "radixserve_probe", "radixserve"
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_FEATURES = {"s_aux": "sinks", "sinks": "sinks", "position_bias": "a position bias", "alibi": "ALiBi"}

# Not every model hands extra arguments down to its layers, so a call's state travels beside it.
_attend: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("attend")
_probe: ContextVar["_Probe"] = ContextVar("probe")


@dataclass(frozen=True)
class _Probe:
    context_length: int
    specs: list[AttentionSpec]


@dataclass(frozen=True)
class _MaskShape:
    """Stands in for a mask. A model that computes with its mask trips over this, and is refused."""

    window: int | None


def describe_layers(model: Any, token_ids: Tensor, context_length: int) -> list[AttentionSpec]:
    """Run a model once to see what it asks of attention, call by call, and ready it for `run_with`."""
    probe = _Probe(context_length, [])
    reset = _probe.set(probe)
    try:
        model.config._attn_implementation = _PROBING
        model(token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False)
    except (AttributeError, TypeError) as error:
        if probe.specs or _MaskShape.__name__ not in str(error):
            raise
    finally:
        _probe.reset(reset)
    if not probe.specs:
        bypasses = "it computes attention or its mask outside transformers' attention interface"
        raise StartupError(f"unsupported model: {bypasses}, as is usual with ALiBi and older code")
    model.config._attn_implementation = _SERVING
    return probe.specs


def run_with(attend: Callable[[Tensor], Tensor], forward: Callable[..., Any], **inputs: Any) -> Any:
    """`attend` is called for each layer in turn, with `qkv` as `Backend.attend` takes it."""
    reset = _attend.set(attend)
    try:
        return forward(**inputs)
    finally:
        _attend.reset(reset)


def _serve(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    num_heads, num_tokens, head_dim = query.shape[1:]
    qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1).flatten(1)
    return _attend.get()(qkv).view(1, num_tokens, num_heads, head_dim).to(value.dtype), None


def _describe(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            raise StartupError(f"unsupported model: its attention uses {_FEATURES.get(name, name)}")
    if key.shape[-1] != value.shape[-1]:
        sizes = f"{key.shape[-1]} and {value.shape[-1]}"
        raise StartupError(f"unsupported model: its key and value heads differ in size ({sizes})")
    if options.get("is_causal") is False or getattr(module, "is_causal", True) is False:
        raise StartupError("unsupported model: its attention is not causal")
    if isinstance(attention_mask, Tensor):
        raise StartupError("unsupported model: it builds an attention mask of its own")
    spec = AttentionSpec(
        num_heads=query.shape[1],
        num_kv_heads=key.shape[1],
        head_dim=query.shape[-1],
        scale=float(options.get("scaling") or query.shape[-1] ** -0.5),
        window=attention_mask.window if attention_mask else options.get("sliding_window"),
        soft_cap=options.get("softcap"),
    )
    _probe.get().specs.append(spec)
    return torch.zeros_like(query).transpose(1, 2).contiguous(), None


def _describe_mask(mask_function: Callable[..., Tensor], device: torch.device, **_: Any) -> _MaskShape:
    """Read the window off the mask's rule at the far end of the context, which no short text would reach."""
    length = _probe.get().context_length
    keys = torch.arange(length, device=device)[None]
    queries = torch.tensor([[0], [length // 2], [length - 2], [length - 1]], device=device)
    visible = mask_function(keys.new_zeros(()), keys.new_zeros(()), queries, keys)
    window = int(visible[-1].sum())
    if not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
        raise StartupError("unsupported model: its attention is neither fully causal nor a sliding window")
    return _MaskShape(window if window < length else None)


# With no mask function under its name, serving gets no mask built.
AttentionInterface.register(_SERVING, _serve)
AttentionInterface.register(_PROBING, _describe)
AttentionMaskInterface.register(_PROBING, _describe_mask)
