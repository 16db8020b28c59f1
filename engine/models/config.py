"""A model's shape and defaults, read from its config files."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from radixserve.engine.models.checkpoint import MODULES, read_json
from radixserve.engine.models.families import CLASSIFIER_HEAD, architecture_of, find_family, generates
from radixserve.engine.models.families.base import Family
from radixserve.engine.models.families.encoders import EncoderDecoderFamily, EncoderFamily
from radixserve.engine.models.pooling_config import PoolingConfig, classifier_pooling, embedder_pooling
from radixserve.engine.models.rope import exact_context_length, scaled_context_length
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import OffloadSettings, Settings
from radixserve.engine.types.tasks import Task
from radixserve.kernels.interface import AttentionSpec, MixerSpec, RecurrentSpec

logger = logging.getLogger(__name__)

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_LARGEST_BUDGET = 4096  # of a step, by default
_LARGEST_PAGE = 256
_DEFAULT_CONTEXT = 2048  # for a config that states none


@dataclass(frozen=True)
class ModelConfig:
    family: Family | None  # None for a model that runs on transformers' code
    pretrained: Any  # transformers' config of the language model, which fills in each family's defaults
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    multimodal: Any = None  # the whole checkpoint's config, if it holds more than the language model
    stored_dtype: torch.dtype | None = None  # of the tensors themselves, which configs often get wrong
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json
    generates: bool = True
    pooling: PoolingConfig | None = None

    @classmethod
    def read(cls, folder: Path, trust_remote_code: bool = False) -> "ModelConfig":
        written = read_json(folder / "config.json")
        family_name = find_family(written)
        is_foreign = written["model_type"] not in CONFIG_MAPPING
        if is_foreign and not (trust_remote_code and "auto_map" in written):
            advice = (
                "set trust_remote_code to run its own code" if "auto_map" in written else "try a newer one"
            )
            raise StartupError(
                f"unsupported model type {written['model_type']!r}: transformers lacks it; {advice}"
            )
        try:
            whole = AutoConfig.from_pretrained(folder, trust_remote_code=is_foreign)
        except Exception as error:
            raise StartupError(f"can't use {folder / 'config.json'}: {error}") from error
        pretrained = whole.get_text_config()
        pretrained.allow_global_per_layer_attribute_access = True  # transformers' code loads its own copy
        path = folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        eos_ids = [getattr(each, "eos_token_id", None) for each in (whole, pretrained)]
        merged = frozenset(i for each in (*eos_ids, generation.get("eos_token_id")) for i in _as_list(each))
        defaults = {name: generation[name] for name in _SAMPLING_DEFAULTS if generation.get(name) is not None}
        family = resolve_name(family_name)(pretrained) if family_name else None
        if isinstance(family, EncoderDecoderFamily) and not path.exists():
            generation = written  # where older checkpoints keep it
        pooling = _read_pooling(folder, written, family) if family and whole is pretrained else None
        multimodal = None if whole is pretrained else whole
        return cls(
            family, pretrained, merged, defaults, multimodal, None, generation, generates(written), pooling
        )

    @property
    def tasks(self) -> frozenset[Task]:
        tasks: set[Task] = {"generate"} if self.generates else set()
        if self.pretrained.model_type == "whisper" and self.family:
            tasks = {"transcribe"}
        elif self.generates and not self.has_encoder:
            tasks.add("chat")
        if self.pooling:
            tasks.add("classify" if self.pooling.labels else "embed")
            tasks.update(["rerank"] if len(self.pooling.labels) == 1 else [])
        return frozenset(tasks)

    @property
    def has_encoder(self) -> bool:
        return isinstance(self.family, EncoderFamily)

    @property
    def is_encoder_only(self) -> bool:
        return self.has_encoder and not self.generates

    def adapt(self, settings: Settings) -> Settings:
        """An encoder's pages only hold one layer's keys and values during a step."""
        if not self.is_encoder_only:
            return settings
        num_tokens = (settings.max_batch_tokens or _LARGEST_BUDGET) + self.context_length(
            settings.max_model_len
        )
        room = settings.kv_cache_tokens or 2 * (num_tokens + settings.max_running * settings.page_size)
        return replace(settings, prefix_cache=False, offload=OffloadSettings(), kv_cache_tokens=room)

    @property
    def vocab_size(self) -> int:
        return int(self.pretrained.vocab_size)

    @property
    def dtype(self) -> torch.dtype:
        return self.stored_dtype or (self.multimodal or self.pretrained).dtype or torch.float32

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        """How the checkpoint's matrices are stored, if not as plain floats."""
        found = (getattr(each, "quantization_config", None) for each in (self.multimodal, self.pretrained))
        return next(filter(None, found), None)

    @property
    def input_width(self) -> int:
        """Of what the layers take for a token of text: its embedding, and any per-layer ones."""
        per_layer_size = self.family.per_layer_size if self.family else 0
        return int(self.pretrained.hidden_size + self.pretrained.num_hidden_layers * per_layer_size)

    @property
    def is_hybrid(self) -> bool:
        """Whether some of its layers are recurrent."""
        specs = self.mixer_specs(1, torch.device("cpu")) if self.family else ()
        return any(isinstance(spec, RecurrentSpec) for spec in specs)

    @property
    def has_own_code(self) -> bool:
        """Whether the modelling code comes with the checkpoint. transformers' own wins where there is any."""
        return not type(self.pretrained).__module__.startswith("transformers.")

    @property
    def ties_embeddings(self) -> bool:
        return any(getattr(each, "tie_word_embeddings", False) for each in (self.multimodal, self.pretrained))

    def check_settings(self, settings: Settings) -> None:
        """Refuse those that this model can't follow."""
        model, size = self.pretrained, settings.tensor_parallel
        if self.family is None and (size > 1 or settings.quantization != "none"):
            raise StartupError(
                f"setting {'tensor_parallel' if size > 1 else 'quantization'}: needs the built-in decoder, "
                f"but {model.model_type} runs on transformers' modelling code"
            )
        if self.has_encoder or not self.generates:
            _refuse_for_decoders_only(settings, model.model_type, self.generates)
        if size > 1:
            specs = self.mixer_specs(1, torch.device("cpu"))
            counts = sorted({spec.num_kv_heads for spec in specs if isinstance(spec, AttentionSpec)})
            heads, kv_heads = model.num_attention_heads, " or ".join(map(str, counts))
            recurrent = {spec for spec in specs if isinstance(spec, RecurrentSpec)}
            split = [heads, *(spec.num_heads or spec.channels for spec in recurrent)]
            counts += [spec.num_key_heads for spec in recurrent if spec.num_heads]
            sizes = [
                n
                for n in range(1, heads + 1)
                if not (any(k % n for k in split) or any(k % n and n % k for k in counts))
            ]
            if size not in sizes:
                raise StartupError(
                    f"setting tensor_parallel: {size} doesn't divide this model's {heads} attention heads "
                    f"and {kv_heads} KV heads{', and its recurrent layers' if recurrent else ''}; "
                    f"the sizes that do are {', '.join(map(str, sizes))}"
                )

    def context_length(self, requested: int | None) -> int:
        """With an encoder and a decoder, `requested` is for each, and a sequence holds both."""
        default = self.pooling.max_length if self.pooling and not self.generates else None
        if not isinstance(family := self.family, EncoderFamily):
            length = self._decoder_context(requested)
            return min(length, requested or default or length)
        if requested is not None and requested > family.max_positions:
            raise StartupError(
                f"setting max_model_len: the model's limit is {family.max_positions}, not {requested}"
            )
        if isinstance(family, EncoderDecoderFamily):
            source, target = family.limits(requested)
            return -(-source // _LARGEST_PAGE) * _LARGEST_PAGE + target
        return requested or min(default or family.max_positions, family.max_positions)

    def longest_chunk(self, requested: int | None) -> int:
        """The most tokens of one sequence that `forward` takes."""
        if isinstance(self.family, EncoderDecoderFamily):
            return self.family.limits(requested)[1]
        return self.context_length(requested)

    def _decoder_context(self, requested: int | None) -> int:
        limit = getattr(self.pretrained, "max_position_embeddings", None) or requested or _DEFAULT_CONTEXT
        # Qwen's recipe for YaRN leaves max_position_embeddings as it was. Linear scaling may or may not.
        limit = max(limit, scaled_context_length(self.pretrained, "yarn"))
        exact = exact_context_length(self.pretrained) or limit
        if self.family is None:
            limit = exact  # transformers would choose the frequencies by the longest text in each batch
        limit = max(limit, scaled_context_length(self.pretrained, "linear"))
        reason = ""
        if self.family and self.family.context_limit and self.family.context_limit[0] < limit:
            limit, key = self.family.context_limit
            reason = f", as its {key} isn't followed"
        if requested is not None and requested > limit:
            raise StartupError(
                f"setting max_model_len: the model's limit is {limit}, not {requested}{reason}"
            )
        return int(requested or min(exact, limit))

    def mixer_specs(self, context_length: int, device: torch.device) -> list[MixerSpec]:
        assert self.family is not None
        return self.family.mixer_specs(context_length, device)


def _read_pooling(folder: Path, written: dict[str, Any], family: Family) -> PoolingConfig | None:
    is_encoder = isinstance(family, EncoderFamily)
    if architecture_of(written).endswith(CLASSIFIER_HEAD):
        return classifier_pooling(folder, family.config, getattr(family, "classifier_pooling", "lasttoken"))
    if not generates(written):
        return embedder_pooling(folder, "mean" if is_encoder else "lasttoken")
    try:
        return (
            embedder_pooling(folder, "lasttoken") if (folder / MODULES).exists() and not is_encoder else None
        )
    except StartupError as error:
        logger.warning("The model will generate, but not embed: %s", error)
        return None


def _refuse_for_decoders_only(settings: Settings, model_type: str, generates: bool) -> None:
    in_use = {
        "tensor_parallel": settings.tensor_parallel > 1,
        "prefill_replicas": settings.prefill_replicas > 0,
        "speculative.method": settings.speculative.method != "none",
        "pinning.warm_prompts": settings.pinning.warm_prompts is not None,
    }
    if name := next((name for name, is_used in in_use.items() if is_used), None):
        kind = "has an encoder" if generates else "doesn't generate"
        raise StartupError(f"setting {name}: needs a causal language model, but this {model_type} {kind}")


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else token_ids or []
