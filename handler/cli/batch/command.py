"""The `batch` command. Every other command imports this module too, so it loads the rest only to run."""

from pathlib import Path
from typing import Annotated

import typer

from radixserve.handler.cli.batch.errors import BatchError
from radixserve.handler.client import Client, ClientError

_SHOWN_FAILURES = 10


def batch(
    requests_path: Annotated[
        Path, typer.Argument(metavar="REQUESTS", help="An OpenAI batch file, in JSONL.")
    ],
    results_path: Annotated[
        Path, typer.Argument(metavar="RESULTS", help="Where the results go. A second run resumes from it.")
    ],
    base_url: Annotated[
        str, typer.Option(envvar="OPENAI_BASE_URL", help="As printed by `radixserve serve`.")
    ],
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", help="The server's key.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests that are open at once.")] = 64,
) -> None:
    """Run an OpenAI batch file on a running server."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from radixserve.handler.cli.batch.lines import read_lines
    from radixserve.handler.cli.batch.results import open_results
    from radixserve.handler.cli.batch.runner import RETRIES, send_all

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    num_failed = 0
    try:
        lines = read_lines(requests_path)
        client = Client(base_url, api_key, retries=RETRIES, num_threads=concurrency)
        client.get("models")  # a wrong URL or key would otherwise fail every line
        with (
            open_results(results_path, lines) as results,
            Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        ):
            pending = [line for line in lines if line not in results]
            task = progress.add_task("", total=len(lines), completed=len(lines) - len(pending))
            for line, response, failure in send_all(client, pending, concurrency):
                results.add(line, response, failure)
                progress.advance(task)
                num_failed += failure is not None
                if failure and num_failed <= _SHOWN_FAILURES:
                    console.print(failure.message)
            results.put_in_order()
    except (BatchError, ClientError) as error:
        console.print(f"error: {error}", style="red")
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        console.print("Interrupted. The same command resumes from here.")
        raise typer.Exit(130) from None
    resumed = f" ({num_kept:,} in an earlier run)" if (num_kept := len(lines) - len(pending)) else ""
    console.print(
        f"{len(lines) - num_failed:,} succeeded{resumed} and {num_failed:,} failed: see {results_path}"
    )
    raise typer.Exit(int(num_failed > 0))
