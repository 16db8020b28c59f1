"""Present a GGUF file as a model's folder, since that is what everything else reads.

The folder is made once, in the Hugging Face cache. It holds the config and the tokenizer, links to the file's
parts, and an index of their tensors, so later starts skip the slow reading of the vocabulary.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from radixserve.engine.models import hub
from radixserve.engine.models.gguf.config import Metadata, check_architecture, model_config
from radixserve.engine.types.errors import StartupError

INDEX, INDEX_VERSION = "model.gguf.index.json", 1
ROPE_TABLES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def find_file(model: str, revision: str | None) -> Path | None:
    """The GGUF file that `model` names: by its path, by a folder with nothing else, or as `repo:Q4_K_M`."""
    path = Path(model).expanduser()
    if path.is_file() or (path.suffix == ".gguf" and not path.is_dir() and ":" not in model):
        if revision:
            raise StartupError(f"setting revision: applies to a hub id, and {model!r} is a file")
        return path.absolute()
    if path.is_dir():
        return None if (path / "config.json").exists() else _only_model(model, path.glob("*.gguf"))
    repository, colon, tag = model.partition(":")
    if not colon or model.startswith(("/", ".", "~")):
        return None
    is_tagged = re.compile(
        rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE
    )

    def choose(names: Iterable[str]) -> list[str]:
        names = [name for name in names if name.endswith(".gguf") and "mmproj" not in name]
        if first := _only_model(model, map(Path, filter(is_tagged.search, names))):
            return list(map(str, _parts(first)))
        raise StartupError(
            f"model {repository!r} has no GGUF file for {tag}; it has: {', '.join(names) or 'none'}"
        )

    return hub.fetch_chosen(repository, revision, choose)


def as_folder(path: Path) -> Path:
    from huggingface_hub import constants

    try:
        parts = [part.resolve(strict=True) for part in _parts(path)]
        marks = [(str(part), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
        sources = [source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))]
        digest = hashlib.sha256(repr([marks, sources]).encode()).hexdigest()[:24]
        folder = Path(constants.HF_ASSETS_CACHE, "radixserve", "gguf", digest)
        if not folder.exists():
            _write_folder(folder, _describe(path, parts), parts)
    except OSError as error:
        raise StartupError(f"can't load {path}: {error}") from error
    return folder


def _only_model(model: str, paths: Iterable[Path]) -> Path | None:
    found = sorted({_parts(path)[0] for path in paths if "mmproj" not in path.name})
    if len(found) > 1:
        raise StartupError(f"model {model!r} may mean {' or '.join(path.name for path in found)}: name one")
    return found[0] if found else None


def _parts(path: Path) -> list[Path]:
    if not (match := _PART.search(path.name)):
        return [path]
    stem, count = path.name[: match.start()], int(match[1])
    return [
        path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, max(count, 1) + 1)
    ]


def _link_name(index: int) -> str:
    return f"model-{index + 1:05}.gguf"


def _describe(path: Path, parts: list[Path]) -> dict[str, Any]:
    """The folder's files, as text or as JSON values."""
    from radixserve.engine.models.gguf.tokenizer import ending_ids, tokenizer_files

    (fields, *_), tensors = zip(*map(_read, parts), strict=True)
    index = {
        each.name: [
            _link_name(number),
            int(each.data_offset),
            int(each.n_bytes),
            each.tensor_type.name,
            each.shape.tolist()[::-1],
        ]
        for number, own in enumerate(tensors)
        for each in own
    }

    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}

    try:
        if fields.get("general.type", "model") != "model":
            raise StartupError(f"its type is {fields['general.type']!r}, and not a model")
        check_architecture(architecture := fields["general.architecture"])
        tables = {
            each.name: each.data.tolist() for own in tensors for each in own if each.name in ROPE_TABLES
        }
        shapes, vocabulary = {name: entry[-1] for name, entry in index.items()}, under("tokenizer.")
        config = model_config(architecture, Metadata(under(f"{architecture}."), shapes, tables))
        token_ids = {"bos_token_id": vocabulary.get("ggml.bos_token_id"), "pad_token_id": None}
        token_ids["eos_token_id"] = ending_ids(vocabulary)
        sampling = {name: fields.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        return tokenizer_files(architecture, vocabulary) | {
            "config.json": config | token_ids,
            "generation_config.json": {name: value for name, value in sampling.items() if value is not None},
            INDEX: {"version": INDEX_VERSION, "architecture": architecture, "tensors": index},
        }
    except StartupError as error:
        raise StartupError(f"unsupported model {path}: {error}") from None
    except Exception as error:  # of a key that is missing or has another type, and those of `tokenizers`
        raise StartupError(f"can't read {path}: its metadata is damaged: {error!r:.200}") from error


def _read(path: Path) -> tuple[dict[str, Any], list[Any]]:
    from gguf import GGUFReader

    try:
        reader = GGUFReader(path)
        if reader.byte_order != "I":
            raise ValueError("its byte order is not this machine's")
        return {key: field.contents() for key, field in reader.fields.items()}, reader.tensors
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise StartupError(
            f"can't read {path}: it is cut short, damaged or no GGUF file: {error!s:.200}"
        ) from error


def _write_folder(folder: Path, files: dict[str, Any], parts: list[Path]) -> None:
    """It appears whole, even when several processes start together."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "model")
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        for index, part in enumerate(parts):
            (draft / _link_name(index)).symlink_to(part)
        with suppress(OSError):  # another has been quicker
            draft.rename(folder)
