"""Find a model's files, by hub id or folder. The command line uses this too, so it imports no torch."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from radixserve.engine.models import hub
from radixserve.engine.models.families import find_family, generates
from radixserve.engine.models.families.vision import find_vision
from radixserve.engine.models.gguf import folder as gguf
from radixserve.engine.types.errors import StartupError

_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_SUPPORT_FILES = ("*.json", "*.jinja", "*.model", "merges.txt")
MODULES = "modules.json"  # of sentence-transformers
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLE, _PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_TEMPLATES = ("chat_template.jinja", "tokenizer_config.json")
ARCHIVED_BASE = "base"  # the subfolder of an archived adapter that holds its base model
_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "vocab.txt",
    "spiece.model",
)
# What transformers asks for by name, for a hub that doesn't list its files.
_USUAL_FILES = (
    *(*_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("generation_config.json", "chat_template.jinja", "chat_template.json", _INDEX),
    *("preprocessor_config.json", "processor_config.json", _TOOL_TEMPLATE),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)


def locate(model: str, revision: str | None = None) -> Path:
    """The folder of a supported model, or of an adapter's base.

    A hub model is downloaded unless the local cache has all of it.
    """
    if adapter := locate_adapter(model, revision):
        return _locate_base(adapter)
    return _locate_whole(model, revision)


def local_name(model: str, revision: str | None) -> Path:
    """A path that means the same model. All that it needs is checked, and downloaded."""
    folder = locate(model, revision)
    return (locate_adapter(model, revision) or gguf.find_file(model, revision) or folder).absolute()


def holds_model(path: Path) -> bool:
    return path.is_file() or any(
        next(path.glob(each), None) for each in ("config.json", ADAPTER_CONFIG, "*.gguf")
    )


def locate_adapter(model: str, revision: str | None = None) -> Path | None:
    """The folder of a model that is only a PEFT adapter."""
    path = Path(model).expanduser()
    if path.exists() or model.startswith(("/", ".", "~")) or ":" in model or path.suffix == ".gguf":
        is_adapter = (path / ADAPTER_CONFIG).exists() and not (path / "config.json").exists()
        return hub.local_folder(model, revision) if is_adapter else None
    if hub.cached_folder(model, revision) or not hub.lacks(model, "config.json", revision):
        return None

    def choose(names: list[str]) -> list[str]:
        if ADAPTER_CONFIG not in names or not (
            weights := [name for name in ADAPTER_WEIGHTS if name in names]
        ):
            advice = f": name one of its GGUF files, as in {model}:Q4_K_M" * any(
                n.endswith(".gguf") for n in names
            )
            raise StartupError(f"model {model!r} has no config.json on the hub{advice}")
        return [ADAPTER_CONFIG, weights[0], *(name for name in ADAPTER_TEMPLATES if name in names)]

    return hub.fetch_chosen(model, revision, choose).parent


def _locate_base(adapter: Path) -> Path:
    if (adapter / ARCHIVED_BASE / "config.json").exists():
        return _checked(adapter / ARCHIVED_BASE)
    config = read_json(adapter / ADAPTER_CONFIG)
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise StartupError(
            f"{adapter / ADAPTER_CONFIG} names no base model: serve that one, and set lora.path"
        )
    try:
        return _locate_whole(base, None if Path(base).exists() else config.get("revision"))
    except StartupError as error:
        raise StartupError(f"the base of the adapter in {adapter}: {error}") from None


def _locate_whole(model: str, revision: str | None) -> Path:
    if path := gguf.find_file(model, revision):
        return _checked(gguf.as_folder(path))
    if folder := hub.local_folder(model, revision):
        return _checked(folder)
    with suppress(StartupError):
        if (folder := hub.cached_folder(model, revision)) and _reads_prompts(_checked(folder)):
            is_known = not _only_pools(folder) or hub.is_cached(model, MODULES, revision)
            if is_known and all((folder / name).exists() for name in _module_files(folder)):
                return folder

    repository = fetch_config(model, revision)
    repository.fetch(_USUAL_FILES, _SUPPORT_FILES)
    if _only_pools(repository.folder):
        repository.look_for(MODULES)
    repository.fetch([_WEIGHTS, MODULES])
    if not any((repository.folder / name).exists() for name in (_WEIGHTS, _INDEX)):
        repository.fetch([_PICKLE, _PICKLE_INDEX])
    repository.fetch(_module_files(repository.folder))
    repository.fetch(_weight_names(repository.folder))
    return _checked(repository.folder)


def fetch_config(model: str, revision: str | None) -> hub.Repository:
    """Refuse what can't be served, before gigabytes of weights. Its own code is stored, but not run."""
    repository = hub.Repository(model, revision)
    config = read_json(repository.folder / "config.json")
    if find_family(config) is None and isinstance(classes := config.get("auto_map"), dict):
        repository.fetch((f"{str(each).rpartition('.')[0]}.py" for each in classes.values()), ["*.py"])
    return repository


def model_files(folder: Path, trust_remote_code: bool = False) -> list[Path]:
    """Those that release 0.1.0 read from a model's folder. The disk cache's fingerprint covers them."""
    patterns = (*_SUPPORT_FILES, "*.py") if trust_remote_code else _SUPPORT_FILES
    support = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(support) + weight_files(folder)


def archived_files(folder: Path, trust_remote_code: bool) -> list[Path]:
    """Every file that the engine reads from a model's folder."""
    further = (folder / name for name in ("vocab.txt", _TOOL_TEMPLATE, *_module_files(folder)))
    return [*model_files(folder, trust_remote_code), *filter(Path.exists, further)]


def adapter_files(folder: Path) -> list[Path]:
    weights = [folder / name for name in ADAPTER_WEIGHTS]
    return [folder / ADAPTER_CONFIG, next(filter(Path.exists, weights), weights[0])]


def adapter_template(folder: Path) -> str | None:
    """The chat template that was saved with an adapter, or the name of its file."""
    own, config = (folder / name for name in ADAPTER_TEMPLATES)
    if own.exists():
        return str(own)
    template = read_json(config).get("chat_template") if config.exists() else None
    return template if isinstance(template, str) else None


def module_folders(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each of sentence-transformers' modules, in order."""
    try:
        modules = [
            (each["type"].rpartition(".")[2], each["path"])
            for each in json.loads((folder / MODULES).read_bytes())
        ]
        if outside := [path for _, path in modules if not re.fullmatch(r"[\w-]*", path)]:
            raise ValueError(f"{outside[0]!r} is not the name of a subfolder")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"can't read {folder / MODULES}: {error!r}") from error
    return [(kind, folder / path) for kind, path in modules]


def weight_files(folder: Path) -> list[Path]:
    paths = [folder / name for name in _weight_names(folder)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise StartupError(
            f"{folder} lacks {missing[0]}: the weights must be safetensors, GGUF or pytorch_model.bin"
        )
    return paths


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def _weight_names(folder: Path) -> list[str]:
    """As in transformers, a single file wins over an index, which an earlier save may have left behind."""
    names = (_WEIGHTS, _INDEX, gguf.INDEX, _PICKLE, _PICKLE_INDEX)
    if not (name := next((name for name in names if (folder / name).is_file()), _WEIGHTS)).endswith(".json"):
        return [name]
    if name == gguf.INDEX:
        return sorted({entry[0] for entry in read_json(folder / name)["tensors"].values()})
    files = read_json(folder / name).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise StartupError(f"{folder / name} must have a weight_map from tensors to files")
    return sorted(set(files.values()))


def _module_files(folder: Path) -> list[str]:
    """Those that lie in subfolders. A model that generates is served even if they can't be read."""
    needed = {"Pooling": ["config.json"], "Dense": ["config.json", _WEIGHTS]}
    with suppress(StartupError):
        return [
            f"{path.name}/{name}" for kind, path in module_folders(folder) for name in needed.get(kind, ())
        ]
    return []


def _only_pools(folder: Path) -> bool:
    return not generates(read_json(folder / "config.json"))


def _reads_prompts(folder: Path) -> bool:
    takes_images = find_vision(read_json(folder / "config.json"))
    has_processor = not takes_images or any(folder.glob("*processor_config.json"))
    return has_processor and any((folder / name).exists() for name in _VOCABULARIES)


def _checked(folder: Path) -> Path:
    find_family(read_json(folder / "config.json"))
    weight_files(folder)
    return folder
