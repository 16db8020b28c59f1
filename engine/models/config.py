"""A model's shape and defaults, read from its config files."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from radixserve.engine.models.checkpoint import read_json
from radixserve.engine.models.families import find_family
from radixserve.engine.models.families.base import Family
from radixserve.engine.models.rope import exact_context_length, scaled_context_length
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec, MixerSpec, RecurrentSpec

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_DEFAULT_CONTEXT = 2048  # for a config that states none


@dataclass(frozen=True)
class ModelConfig:
    family: Family | None  # None for a model that runs on transformers' code
    pretrained: Any  # transformers' config of the language model, which fills in each family's defaults
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    multimodal: Any = None  # the whole checkpoint's config, if it holds more than the language model
    stored_dtype: torch.dtype | None = None  # of the tensors themselves, which configs often get wrong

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
        return cls(family, pretrained, merged, defaults, None if whole is pretrained else whole)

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


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else token_ids or []
