"""The `bench` command. Every other command imports this module too, so it loads the rest only to run."""

from pathlib import Path
from typing import Annotated

import typer

from radixserve.handler.cli.bench.errors import BenchError

_SERVER = "Servers (give an option once for all, or once for each URL)"
_LOAD = "Load"
_OUTPUT = "Output"


def bench(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="[LABEL=]URL", help="Base URLs. The first is compared with the rest."),
    ],
    workload: Annotated[
        list[str] | None,
        typer.Option(
            "--workload",
            "-w",
            help="single, batch, prefix, prefill, agent or embeddings; repeatable. "
            "Default: the first four, unless --prompts is given.",
            rich_help_panel=_LOAD,
        ),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A JSONL file of your own prompts.", rich_help_panel=_LOAD)
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help="For lines of --prompts that set none. Default: 128.", rich_help_panel=_LOAD
        ),
    ] = None,
    ignore_eos: Annotated[
        bool,
        typer.Option(
            "--ignore-eos", help="Make replies to --prompts run to max_tokens.", rich_help_panel=_LOAD
        ),
    ] = False,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1, help="Clients. Default: the workload's, or 1 for --prompts.", rich_help_panel=_LOAD
        ),
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="Requests per second, in place of clients.", rich_help_panel=_LOAD)
    ] = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=1, help="Runs on each server. Default: 3, or 1 with --prompts.", rich_help_panel=_LOAD
        ),
    ] = None,
    text_prompts: Annotated[
        bool,
        typer.Option(
            "--text-prompts", help="Send random words in place of token ids.", rich_help_panel=_LOAD
        ),
    ] = False,
    vocabulary_size: Annotated[
        int, typer.Option(min=2, help="Random token ids stay below this.", rich_help_panel=_LOAD)
    ] = 32000,
    timeout: Annotated[
        float, typer.Option(help="Seconds of silence after which a request fails.", rich_help_panel=_LOAD)
    ] = 600,
    model: Annotated[
        list[str] | None, typer.Option(help="Default: the one that /models lists.", rich_help_panel=_SERVER)
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help="Default: OPENAI_API_KEY, for the first URL only.", rich_help_panel=_SERVER),
    ] = None,
    extra_body: Annotated[
        list[str] | None,
        typer.Option(
            help="A JSON object to merge into requests; null removes a field.", rich_help_panel=_SERVER
        ),
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write every run's figures here.", rich_help_panel=_OUTPUT)
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Draw a .png, .svg or .pdf here.", rich_help_panel=_OUTPUT)
    ] = None,
) -> None:
    """Measure the throughput and latency of OpenAI-style servers, side by side."""
    from rich.console import Console

    from radixserve.handler.cli.bench import metrics, options, report, runner, workloads
    from radixserve.handler.cli.bench.prompts import read_prompts

    notes = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        options.check_outputs(json_path, plot_path, prompts)
        options.check_timing(concurrency, rate, timeout)
        vocabulary = workloads.Vocabulary(vocabulary_size, text_prompts)
        servers = options.parse_servers(
            urls, model or (), api_key or (), extra_body or (), vocabulary, timeout
        )
        names = workload or ([] if prompts else list(workloads.STANDARD_WORKLOADS))
        chosen = options.find_workloads(names, rate)
        rounds = rounds or (1 if prompts else 3)
        if prompts:
            requests, unused_keys = read_prompts(prompts, max_tokens or 128, ignore_eos)
            chosen.append(workloads.FixedWorkload("prompts", requests))
            if unused_keys:
                notes.print(f"note: these keys of {prompts} are not sent: {unused_keys}")
            if rounds > 1:
                notes.print(
                    "note: rounds after the first repeat the prompts, so they may hit a server's cache"
                )
        elif max_tokens:
            raise BenchError("--max-tokens is for --prompts: the standard workloads have fixed lengths")
        servers = [runner.check_server(server, chosen[0]) for server in servers]
    except BenchError as error:
        notes.print(f"error: {error}", style="red")
        raise typer.Exit(2) from None

    pace = workloads.Pace(concurrency, rate)
    runs: list[metrics.Run] = []
    interrupted = False
    try:
        for run in runner.alternate(servers, chosen, pace, rounds, notes):
            runs.append(run)
    except KeyboardInterrupt:
        interrupted = True
        notes.print(f"Interrupted after {len(runs)} complete runs.")

    summaries = metrics.summarize(runs)
    failures = [report.describe_failures(summary) for summary in summaries if summary.failed_rounds]
    if summaries:
        Console().print(report.make_table(summaries))
    for failure in failures:
        notes.print(f"error: {failure}", style="red")
    if json_path and summaries:
        report.write_json(json_path, servers, pace, summaries, runs)
    if plot_path and summaries:
        from radixserve.handler.cli.bench.plot import write_plot

        write_plot(plot_path, summaries)
    if interrupted or failures:
        raise typer.Exit(130 if interrupted else 1)
