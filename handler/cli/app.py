"""The `radixserve` command. Only commands that compute import torch, and only when they run."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from radixserve.engine.models import checkpoint
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import parse_settings
from radixserve.handler.cli.bench.command import bench
from radixserve.handler.cli.chat import TerminalChat
from radixserve.handler.cli.doctor import examine
from radixserve.handler.cli.train_drafter import train_drafter
from radixserve.handler.client import Client, ClientError
from radixserve.handler.launch.archive import model_name, write_archive
from radixserve.handler.launch.front_end import NUM_PORTS, check_ports
from radixserve.handler.launch.serve import DRAIN_SECONDS, run_server
from radixserve.handler.torchserve.model_config import ARCHIVED_PATHS

app = typer.Typer(
    help="Serve an LLM through TorchServe, with an OpenAI-style API.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or a folder.")]
Name = Annotated[str | None, typer.Option(help="The model's name in the URL.", show_default="from MODEL")]
Port = Annotated[
    int,
    typer.Option(min=1, max=65536 - NUM_PORTS, help="The API's port. TorchServe takes the next four too."),
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An engine setting. Can be repeated.")
]


@app.command()
def serve(
    model: Model,
    name: Name = None,
    port: Port = 8080,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Turn TorchServe's token auth off, on every port.")
    ] = False,
    assignments: Assignments = None,
    drain_seconds: Annotated[
        float, typer.Option(min=0, help="How long open requests may go on after SIGTERM.")
    ] = DRAIN_SECONDS,
) -> None:
    """Run TorchServe with the model, in the foreground."""
    name, settings = model_name(model, name), _settings(model, assignments)
    check_ports(port)
    folder = checkpoint.locate(model)
    if Path(model).expanduser().is_dir() or not settings.get("ray_address"):  # other nodes need a hub id
        settings["model"] = str(folder.absolute())  # the worker reads the weights in place
    run_server(name, settings, port, auth=not no_auth, on_ready=_announce, drain_seconds=drain_seconds)


@app.command()
def archive(
    model: Model,
    name: Name = None,
    export_path: Annotated[Path, typer.Option(help="Where NAME.mar goes.")] = Path("model_store"),
    with_weights: Annotated[
        bool, typer.Option("--with-weights", help="Pack a hub model's weights, as a folder's always are.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Pack the model for a TorchServe of your own."""
    name, settings = model_name(model, name), _settings(model, assignments)
    folder = checkpoint.locate(model)
    files = _take_local_files(settings)
    if with_weights or Path(model).expanduser().is_dir():
        paths = checkpoint.model_files(folder, parse_settings(settings).trust_remote_code)
        files |= {str(path.relative_to(folder)): path for path in paths}
        settings["model"] = "."
    if keys_file := settings.get("api_keys_file"):  # it may lie among the model's or the drafter's files
        files = {inner: path for inner, path in files.items() if path.resolve() != Path(keys_file).resolve()}
    print(write_archive(name, settings, files, export_path))


@app.command()
def chat(
    base_url: Annotated[
        str, typer.Argument(envvar="OPENAI_BASE_URL", help="As printed by `radixserve serve`.")
    ],
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", help="The server's key.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, show_default="the model's")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.")] = None,
) -> None:
    """Chat with a running server."""
    TerminalChat(
        Client(base_url, api_key), system, {"temperature": temperature, "max_tokens": max_tokens}
    ).run()


@app.command()
def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Also check that this model fits.")
    ] = None,
    port: Port = 8080,
    assignments: Assignments = None,
) -> None:
    """Check that `radixserve serve` can start here with these options."""
    settings = parse_settings(_settings(model or "none", assignments))
    has_failed = False
    for finding in examine(settings, port, has_model=bool(model)):
        print(finding, flush=True)
        has_failed |= finding.verdict == "FAIL"
    raise typer.Exit(int(has_failed))


app.command()(bench)
app.command()(train_drafter)


def _settings(model: str, assignments: list[str] | None) -> dict[str, Any]:
    """The handler section for MODEL and the --set options, checked."""
    settings: dict[str, Any] = {"model": model}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or key.strip() == "model":
            raise StartupError(f"--set takes KEY=VALUE, for any setting but model, not {assignment!r}")
        settings[key.strip()] = value
    for key in (*ARCHIVED_PATHS, "offload.disk_path", "api_keys_file"):  # the worker runs in another folder
        path = os.path.expanduser(settings.get(key, ""))  # noqa: PTH111  (Path.expanduser raises on ~unknown)
        if path and (key != "speculative.model" or Path(path).is_dir()):  # else it is a hub id
            settings[key] = str(Path(path).absolute())
    template = parse_settings(settings).chat_template
    if template and os.path.isfile(template):  # noqa: PTH113  (Path.is_file raises on a long template)
        try:  # the worker runs in another folder, or on another machine
            settings["chat_template"] = Path(template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"setting chat_template: {error}") from None
    return settings


def _take_local_files(settings: dict[str, Any]) -> dict[str, Path]:
    """Point the settings at copies inside the archive, and list the files to put there."""
    files: dict[str, Path] = {}
    for key, inner_name in ARCHIVED_PATHS.items():
        if not (path := Path(settings.get(key, ""))).is_absolute():
            continue
        if not path.exists():
            raise StartupError(f"setting {key}: there is no {path}")
        settings[key] = inner_name
        if path.is_dir():
            files |= {f"{inner_name}/{each.name}": each for each in path.iterdir() if each.is_file()}
        else:
            files[inner_name] = path
    return files


def _announce(base_url: str, key: str | None) -> None:
    print(
        "Ready. For `radixserve chat` and OpenAI clients:\n"
        f"  export OPENAI_BASE_URL={base_url}\n"
        f"  export OPENAI_API_KEY={shlex.quote(key or 'unused')}\n",
        end="",  # in one write even if unbuffered, or a line of the log could be glued to the key
        flush=True,
    )


def main() -> None:
    try:
        app()
    except (StartupError, ClientError) as error:
        sys.exit(f"radixserve: {error}")
