"""How a checkpoint turns states into one vector: its sentence-transformers files, or its classifier."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from radixserve.engine.models.checkpoint import MODULES, module_folders, read_json
from radixserve.engine.types.errors import StartupError

# By their keys in older files, in the order in which their vectors are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# Of a module's config. With another value, sentence-transformers would compute something else.
_FOLLOWED: dict[str, object] = {
    "transformer_task": "feature-extraction",
    "processing_kwargs": {},
    "query_length": None,
    "document_length": None,
    "use_residual": False,
    "module_input_name": "sentence_embedding",
}


@dataclass(frozen=True)
class PoolingConfig:
    modes: tuple[str, ...]
    includes_prompt: bool = True
    dense_folders: tuple[Path, ...] = ()
    normalizes: bool = False
    max_length: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    labels: tuple[str, ...] = ()  # of a classifier
    probabilities: Literal["softmax", "sigmoid", None] = None  # of its logits
    scores_are_logits: bool = False  # when it reranks

    def vector_size(self, hidden_size: int) -> int:
        if self.dense_folders:
            return int(read_json(self.dense_folders[-1] / "config.json")["out_features"])
        return len(self.labels) or len(self.modes) * hidden_size

    def rows(self, length: int, prompt_length: int) -> range:
        """The positions whose states make a text's vector."""
        first = 0 if self.includes_prompt else min(prompt_length, length - 1)
        if self.modes == ("lasttoken",):
            return range(length - 1, length)
        return range(first, first + 1 if self.modes == ("cls",) else length)


def classifier_pooling(folder: Path, config: Any, mode: str) -> PoolingConfig:
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    is_multi_label = len(labels) == 1 or config.problem_type == "multi_label_classification"
    general = _optional(folder / "config_sentence_transformers.json")
    named = (
        general.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if (activation := str(named or "Sigmoid").rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise StartupError(f"unsupported model: its scores' activation is {named}, not Sigmoid or Identity")
    return PoolingConfig(
        (mode,),
        labels=labels,
        probabilities=None
        if config.problem_type == "regression"
        else "sigmoid"
        if is_multi_label
        else "softmax",
        scores_are_logits=activation == "Identity",
    )


def embedder_pooling(folder: Path, default_mode: str) -> PoolingConfig:
    if not (folder / MODULES).exists():
        return PoolingConfig((default_mode,))
    modules = module_folders(folder)
    kinds = [kind for kind, _ in modules]
    normalizes = kinds[-1:] == ["Normalize"]
    dense = modules[2 : len(modules) - normalizes]
    if (
        kinds[:2] != ["Transformer", "Pooling"]
        or modules[0][1] != folder
        or any(kind != "Dense" for kind, _ in dense)
    ):
        raise StartupError(
            f"unsupported model: its modules are {', '.join(kinds)}, and only a Transformer in the model's "
            "own folder, Pooling, any Dense and a last Normalize are followed"
        )
    pooling, own = read_module(modules[1][1] / "config.json"), folder / "sentence_bert_config.json"
    modes = pooling.get("pooling_mode") or [
        mode for key, mode in _MODES.items() if pooling.get(f"pooling_mode_{key}")
    ]
    modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
    if unknown := [mode for mode in modes if mode not in _MODES.values()]:
        raise StartupError(f"unsupported model: its pooling mode is {unknown[0]!r}")
    transformer = read_module(own) if own.exists() else {}
    config = PoolingConfig(
        modes,
        pooling.get("include_prompt", True),
        tuple(path for _, path in dense),
        normalizes,
        transformer.get("max_seq_length"),
        transformer.get("do_lower_case", False),
    )
    general = _optional(folder / "config_sentence_transformers.json")
    prompts, default = general.get("prompts") or {}, general.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise StartupError(f"the model's default_prompt_name is {default!r}, which its prompts lack")
    return replace(config, prompts=prompts, default_prompt=default)


def read_module(path: Path) -> dict[str, Any]:
    config = read_json(path)
    for key, followed in _FOLLOWED.items():
        if (config.get(key) or followed) != followed:
            raise StartupError(f"unsupported model: {path} sets {key} to {config[key]!r}")
    return config


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
