"""The `train-drafter` command."""

import math
import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from radixserve.engine.training.budget import Deadline
from radixserve.engine.training.prompts import Prompt
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import parse_settings
from radixserve.handler.cli.bench.errors import BenchError

if TYPE_CHECKING:
    from radixserve.engine.training.run import Report

_START_AND_EXIT_SECONDS = 3.0  # of the interpreter, which the command can't time
_LOG_INTERVAL_SECONDS = 15


class Method(StrEnum):
    MEDUSA = "medusa"
    REDRAFTER = "redrafter"
    EAGLE = "eagle"


def train_drafter(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or a folder.")],
    method: Annotated[Method, typer.Option(help="The kind of head. eagle trains EAGLE-3.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the head goes. Name it again to resume.")],
    minutes: Annotated[float, typer.Option(help="The length of this run, loading and saving included.")] = 30,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Prompts as JSONL.", show_default="built in")
    ] = None,
    replies: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where generated replies are kept.", show_default="in --out"),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Train a speculative head on the model's own replies."""
    if not 0 < minutes < math.inf:
        raise StartupError(f"--minutes must be a positive number, not {minutes}")
    deadline = Deadline.after(60 * minutes - _START_AND_EXIT_SECONDS)
    settings = parse_settings({"model": model, "device": device})
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    prompts = _read_prompts(data, console) if data else None

    # torch's threads otherwise spin between operations: many times slower beside any other busy process.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from radixserve.engine.training.run import Job, train_head

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        try:
            job = Job(settings, method.value, out, prompts, replies)
            report = train_head(job, deadline, _Display(bar, deadline).show)
        except OSError as error:
            raise StartupError(f"can't use {error.filename or out}: {error.strerror or error}") from None
    print(_describe(report))
    assignments = ["--set", f"speculative.method={method}", "--set", f"speculative.model={out.resolve()}"]
    print(f"To use it: {shlex.join(['radixserve', 'serve', model, *assignments])}")


class _Display:
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, bar: Progress, deadline: Deadline) -> None:
        self._bar = bar
        self._deadline = deadline
        self._task = bar.add_task("", total=deadline.end - deadline.start)
        self._logged = ("", 0.0)

    def show(self, stage: str, detail: str = "") -> None:
        text, elapsed = f"{stage}: {detail}" if detail else stage, self._deadline.elapsed
        self._bar.update(self._task, description=text, completed=elapsed)
        if self._bar.disable and (
            stage != self._logged[0] or elapsed > self._logged[1] + _LOG_INTERVAL_SECONDS
        ):
            self._bar.console.print(f"{elapsed:5.0f} s  {text}")
            self._logged = (stage, elapsed)


def _read_prompts(path: Path, console: Console) -> list[Prompt]:
    from radixserve.handler.cli.bench.prompts import read_prompts  # the other commands needn't load msgspec

    try:
        requests, unused_keys = read_prompts(path, max_tokens=1, ignore_eos=False)
    except BenchError as error:
        raise StartupError(f"--data: {error}") from None
    if unused_keys:
        console.print(f"note: these keys of {path} are not used: {unused_keys}")
    return [request.messages or request.prompt or "" for request in requests]


def _describe(report: "Report") -> str:
    totals = (
        f"In all: {report.num_reply_tokens:,} tokens of replies in {report.generating_seconds / 60:.1f} min, "
        f"and {report.num_steps:,} training steps in {report.training_seconds / 60:.1f} min."
    )
    if not (measured := report.acceptance):
        return f"{totals}\nNo time was left to measure acceptance."
    return (
        f"{totals}\nOn {measured.num_prompts} held-out prompts, greedy, "
        f"with drafts of {measured.max_nodes} tokens: "
        f"{measured.tokens_per_step:.2f} tokens per step, and a draft accepted in {measured.hit_rate:.0%} "
        f"of {len(measured.step_tokens):,} steps."
    )
