"""From MODEL, `--name` and `--set` on a command line to each model's name and settings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import parse_settings
from radixserve.handler.launch.archive import model_name
from radixserve.handler.torchserve.model_config import ARCHIVED_PATHS


def named_settings(
    models: Sequence[str], chosen_name: str | None, assignments: Sequence[str] | None
) -> dict[str, dict[str, Any]]:
    """A model is MODEL or NAME=MODEL. An assignment is KEY=VALUE for all, or NAME:KEY=VALUE for one."""
    sources = _name_each(models, chosen_name)
    shared = [f"colocated_models={len(sources)}"] if len(sources) > 1 else []
    own: dict[str, list[str]] = {name: [] for name in sources}
    for assignment in assignments or ():
        name, colon, _ = assignment.partition("=")[0].partition(":")
        if not colon:
            shared.append(assignment)
        elif name in own:
            own[name].append(assignment.removeprefix(f"{name}:"))
        else:
            raise StartupError(f"--set: no model is named {name!r}; the names are {', '.join(sources)}")
    return {name: model_settings(model, [*shared, *own[name]]) for name, model in sources.items()}


def _name_each(models: Sequence[str], chosen_name: str | None) -> dict[str, str]:
    sources: dict[str, str] = {}
    for argument in models:
        prefix, equals, rest = argument.partition("=")
        has_name = bool(equals) and "/" not in prefix and not os.path.isdir(argument)  # noqa: PTH112  (it never raises)
        if chosen_name is not None and (has_name or len(models) > 1):
            raise StartupError("--name is for a single MODEL: otherwise write each as NAME=MODEL")
        model = rest if has_name else argument
        name = model_name(model, prefix if has_name else chosen_name)
        if name in sources:
            raise StartupError(f"two models are named {name}: write each as NAME=MODEL")
        sources[name] = model
    return sources


def model_settings(model: str, assignments: Sequence[str] | None) -> dict[str, Any]:
    """The handler section for MODEL and the --set options, checked."""
    settings: dict[str, Any] = {"model": model}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or key.strip() == "model":
            raise StartupError(f"--set takes KEY=VALUE, for any setting but model, not {assignment!r}")
        settings[key.strip()] = value
    for key in (*ARCHIVED_PATHS, "offload.disk_path", "api_keys_file"):  # the worker runs in another folder
        path = os.path.expanduser(settings.get(key, ""))  # noqa: PTH111  (Path.expanduser raises on ~unknown)
        if path and (key != "speculative.model" or Path(path).exists()):  # else it is a hub id
            settings[key] = str(Path(path).absolute())
    template = parse_settings(settings).chat_template
    if template and os.path.isfile(template):  # noqa: PTH113  (Path.is_file raises on a long template)
        try:  # the worker runs in another folder, or on another machine
            settings["chat_template"] = Path(template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"setting chat_template: {error}") from None
    return settings
