"""Find a model's files, by hub id or folder. The command line uses this too, so it imports no torch."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from radixserve.engine.models import hub
from radixserve.engine.models.families import find_family, generates
from radixserve.engine.models.families.vision import find_vision
from radixserve.engine.types.errors import StartupError

_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_SUPPORT_FILES = ("*.json", "*.jinja", "*.model", "merges.txt")
MODULES = "modules.json"  # of sentence-transformers
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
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
    """The folder of a supported model. A hub model is downloaded unless the local cache has all of it."""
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
        raise StartupError(f"{folder} lacks {missing[0]}: the weights must be in safetensors format")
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
    if (folder / _WEIGHTS).is_file() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    files = read_json(folder / _INDEX).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise StartupError(f"{folder / _INDEX} must have a weight_map from tensors to files")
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
