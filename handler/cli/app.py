"""The `radixserve` command. Only commands that compute import torch, and only when they run."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from radixserve.engine.models import checkpoint
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import parse_settings
from radixserve.handler.cli.batch.command import batch
from radixserve.handler.cli.bench.command import bench
from radixserve.handler.cli.chat import TerminalChat
from radixserve.handler.cli.doctor import examine
from radixserve.handler.cli.model_options import model_settings, named_settings
from radixserve.handler.cli.train_drafter import train_drafter
from radixserve.handler.client import Client, ClientError
from radixserve.handler.gateway.server import GatewayServer, listen
from radixserve.handler.gateway.settings import GatewaySettings
from radixserve.handler.launch.archive import MODEL_VERSION, model_name, write_archive
from radixserve.handler.launch.front_end import HOST, NUM_PORTS, check_ports
from radixserve.handler.launch.serve import DRAIN_SECONDS, listen_beside, run_server
from radixserve.handler.torchserve.model_config import ARCHIVED_PATHS

app = typer.Typer(
    help="Serve an LLM through TorchServe, with OpenAI's and Anthropic's APIs.",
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
ScopedAssignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="[NAME:]KEY=VALUE", help="An engine setting, for one model or all. Can be repeated."
    ),
]
DrainSeconds = Annotated[float, typer.Option(min=0, help="How long open requests may go on after SIGTERM.")]
GatewayPort = Annotated[
    int | None, typer.Option("--gateway", min=1, max=65535, help="Serve every model as /v1 on this port.")
]
GatewayHost = Annotated[str | None, typer.Option(help="The gateway's address.", show_default=HOST)]


def _server_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise typer.BadParameter("it must look like http://HOST:PORT")


@app.command()
def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL", help="One or more Hugging Face ids, folders or GGUF files. NAME=MODEL names one."
        ),
    ],
    name: Name = None,
    port: Port = 8080,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Turn TorchServe's token auth off, on every port.")
    ] = False,
    assignments: ScopedAssignments = None,
    drain_seconds: DrainSeconds = DRAIN_SECONDS,
    gateway_port: GatewayPort = None,
    gateway_host: GatewayHost = None,
) -> None:
    """Run TorchServe with the models, in the foreground."""
    settings_by_name = named_settings(models, name, assignments)
    check_ports(port)
    listener = listen_beside(port, gateway_host, gateway_port)
    hub_ids = {}
    for served_name, settings in settings_by_name.items():
        model = settings["model"]
        path = checkpoint.local_name(model, settings.get("revision"))
        is_local = Path(model).expanduser().exists()
        if not is_local and served_name == model_name(model, None):
            hub_ids[served_name] = model
        if is_local or not settings.get("ray_address"):  # other nodes need a hub id
            settings["model"] = str(path)  # the worker reads the weights in place
            settings.pop("revision", None)
    run_server(
        settings_by_name,
        port,
        auth=not no_auth,
        on_ready=_announce,
        drain_seconds=drain_seconds,
        gateway_listener=listener,
        hub_ids=hub_ids,
    )


@app.command()
def gateway(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The gateway's own port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address that it listens on.")] = HOST,
    inference_url: Annotated[
        str, typer.Option(callback=_server_url, help="TorchServe's inference_address.")
    ] = GatewaySettings.inference_url,
    management_url: Annotated[
        str, typer.Option(callback=_server_url, help="TorchServe's management_address.")
    ] = GatewaySettings.management_url,
    key_file: Annotated[
        Path, typer.Option(help="TorchServe's keys, if its token auth is on.")
    ] = GatewaySettings.key_file,
    drain_seconds: DrainSeconds = DRAIN_SECONDS,
) -> None:
    """Give the models of a running TorchServe one /v1 address."""
    server = GatewayServer(listen(host, port), GatewaySettings(inference_url, management_url, key_file))
    print(
        "Listening. For OpenAI's and Anthropic's clients:\n"
        f"  export OPENAI_BASE_URL={server.base_url}\n"
        f"  export ANTHROPIC_BASE_URL={server.base_url.removesuffix('/v1')}",
        flush=True,
    )
    server.run(drain_seconds)


@app.command()
def archive(
    model: Model,
    name: Name = None,
    export_path: Annotated[Path, typer.Option(help="Where NAME.mar goes.")] = Path("model_store"),
    with_weights: Annotated[
        bool, typer.Option("--with-weights", help="Pack a hub model's weights, as a folder's always are.")
    ] = False,
    assignments: Assignments = None,
    version: Annotated[
        str | None,
        typer.Option(help="The model's version, for NAME-VERSION.mar.", show_default=MODEL_VERSION),
    ] = None,
) -> None:
    """Pack the model for a TorchServe of your own."""
    name, settings = model_name(model, name), model_settings(model, assignments)
    folder = checkpoint.locate(model, settings.get("revision"))
    files = _take_local_files(settings)
    if with_weights or Path(model).expanduser().exists():
        paths = checkpoint.archived_files(folder, parse_settings(settings).trust_remote_code)
        own = {str(path.relative_to(folder)): path for path in paths}
        if adapter := checkpoint.locate_adapter(model, settings.get("revision")):
            own = {f"{checkpoint.ARCHIVED_BASE}/{inner}": path for inner, path in own.items()}
            templates = filter(Path.exists, map(adapter.joinpath, checkpoint.ADAPTER_TEMPLATES))
            own |= {path.name: path for path in (*checkpoint.adapter_files(adapter), *templates)}
        files |= own
        settings["model"] = "."
        settings.pop("revision", None)
    if keys_file := settings.get("api_keys_file"):  # it may lie among the model's or the drafter's files
        files = {inner: path for inner, path in files.items() if path.resolve() != Path(keys_file).resolve()}
    print(write_archive(name, settings, files, export_path, version))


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
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]", help="Also check that one or more models, given as for serve, fit."
        ),
    ] = None,
    port: Port = 8080,
    assignments: ScopedAssignments = None,
) -> None:
    """Check that `radixserve serve` can start here with these options."""
    models = list(filter(None, models or ()))
    given = named_settings(models or ["none"], None, assignments)
    settings = {name: parse_settings(values) for name, values in given.items()}
    has_failed = False
    for finding in examine(settings, port, has_model=bool(models)):
        print(finding, flush=True)
        has_failed |= finding.verdict == "FAIL"
    raise typer.Exit(int(has_failed))


app.command()(batch)
app.command()(bench)
app.command()(train_drafter)


def _take_local_files(settings: dict[str, Any]) -> dict[str, Path]:
    """Point the settings at copies inside the archive, and list the files to put there."""
    files: dict[str, Path] = {}
    for key, inner_name in ARCHIVED_PATHS.items():
        if not (path := Path(settings.get(key, ""))).is_absolute():
            continue
        if not path.exists():
            raise StartupError(f"setting {key}: there is no {path}")
        settings[key] = inner_name
        if key == "lora.path":
            folders = [each.parent for each in path.glob(f"*/{checkpoint.ADAPTER_CONFIG}")]
            if not folders:
                raise StartupError(
                    f"setting {key}: {path} has no subfolder with an adapter, to put in the archive"
                )
            own = (each for folder in folders for each in checkpoint.adapter_files(folder))
            files |= {f"{inner_name}/{each.relative_to(path)}": each for each in own}
        elif path.is_dir():
            files |= {f"{inner_name}/{each.name}": each for each in path.iterdir() if each.is_file()}
        elif key == "speculative.model":  # a GGUF file, perhaps one part of several
            parts = checkpoint.archived_files(checkpoint.locate(str(path)), trust_remote_code=False)
            files |= {f"{inner_name}/{each.name}": each for each in parts}
        else:
            files[inner_name] = path
    return files


def _announce(base_urls: list[str], key: str | None) -> None:
    others = "".join(f"  # another model: {url}\n" for url in base_urls[1:])
    key = shlex.quote(key or "unused")
    print(
        "Ready. For `radixserve chat`, and for OpenAI's and Anthropic's clients:\n"
        f"  export OPENAI_BASE_URL={base_urls[0]}\n"
        f"  export OPENAI_API_KEY={key}\n"
        f"  export ANTHROPIC_BASE_URL={base_urls[0].removesuffix('/v1')}\n"  # its clients add that
        f"  export ANTHROPIC_API_KEY={key}\n{others}",
        end="",  # in one write even if unbuffered, or a line of the log could be glued to the key
        flush=True,
    )


def main() -> None:
    try:
        app()
    except (StartupError, ClientError) as error:
        sys.exit(f"radixserve: {error}")
