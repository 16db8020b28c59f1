"""One run of `train-drafter`: generate replies, train, save and measure, all within a deadline."""

import gc
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import torch

from radixserve.engine.core.engine import Engine
from radixserve.engine.speculation.heads.checkpoint import FORMAT_VERSION
from radixserve.engine.training.acceptance import REPLY_TOKENS, Acceptance, measure_acceptance
from radixserve.engine.training.budget import Deadline, Laps
from radixserve.engine.training.examples import count_roots
from radixserve.engine.training.prompts import Prompt, choose_prompts
from radixserve.engine.training.replies import ReplyStore
from radixserve.engine.training.teacher import Target, Teacher
from radixserve.engine.training.trainer import Trainer, read_history
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings, SpeculativeSettings
from radixserve.kernels.cpu.cores import usable_cores

_GENERATING_SHARE = 0.5  # of the time of all runs together
_MEASURING_SHARE, _MAX_MEASURING_SECONDS = 0.08, 45
_SAVING_INTERVAL_SECONDS = 300
_WIDTH_PER_THREAD = 72  # of the hidden size: narrow products aren't worth sharing out further
_CPU_NODES, _GPU_NODES = 3, 15  # the drafts that are measured: about what each kind of device verifies free


class Progress(Protocol):
    def __call__(self, stage: str, detail: str = "") -> None: ...


@dataclass(frozen=True)
class Job:
    settings: Settings
    method: Literal["medusa", "redrafter", "eagle"]
    folder: Path
    prompts: Sequence[Prompt] | None = None  # None for the built-in ones
    replies_folder: Path | None = None

    @property
    def state_path(self) -> Path:
        return self.folder / "training" / "state.safetensors"


@dataclass(frozen=True)
class Report:
    """The totals cover earlier runs too."""

    num_reply_tokens: int
    generating_seconds: float
    num_steps: int
    training_seconds: float
    acceptance: Acceptance | None


def train_head(job: Job, deadline: Deadline, progress: Progress) -> Report:
    history = read_history(job.state_path)
    _check_folder(job, history)
    prompts, held_out = choose_prompts(job.prompts)

    progress("Loading the model")
    loading = deadline.leaving(0)
    teacher = Teacher(job.settings, job.method)
    # Measuring loads the model again. Saving, with its product over the vocabulary, takes no longer.
    measuring_seconds = min(_MEASURING_SHARE * deadline.remaining, _MAX_MEASURING_SECONDS)
    work = deadline.leaving(2 * loading.elapsed + measuring_seconds)
    identity = {"method": job.method, "model": teacher.digest(), "format": str(FORMAT_VERSION)}
    if history and history.get("model") != identity["model"]:
        raise StartupError(f"--out {job.folder} holds a head for another model: choose another folder")
    for prompt in job.prompts or ():
        teacher.encode(prompt)  # a bad one must not wait until its turn to end the run
    held_out_ids = [teacher.encode(prompt) for prompt in held_out]

    name = hashlib.sha256(repr((identity["model"], FORMAT_VERSION, prompts)).encode()).hexdigest()[:16]
    store = ReplyStore((job.replies_folder or job.state_path.parent / "replies") / name)
    trained_seconds = float(history.get("seconds", 0))
    due = _GENERATING_SHARE * (store.seconds + trained_seconds + work.remaining) - store.seconds
    _generate(teacher, prompts, store, work.leaving(max(work.remaining - due, work.remaining / 4)), progress)
    if work.remaining <= 0 or not any(map(count_roots, store.replies)):
        raise StartupError(
            f"--minutes is too short: {deadline.elapsed:.0f} s went by before training could start"
        )

    target, context_length = teacher.target(), teacher.context_length
    del teacher
    _release_memory()
    num_steps, trained_seconds = _train(job, target, store, identity, trained_seconds, work, progress)
    max_nodes = _CPU_NODES if target.head.is_cpu else _GPU_NODES
    del target
    _release_memory()

    progress("Measuring acceptance")
    acceptance = (
        _measure(job, held_out_ids, context_length, max_nodes, deadline) if deadline.remaining > 0 else None
    )
    return Report(store.num_tokens, store.seconds, num_steps, trained_seconds, acceptance)


def _check_folder(job: Job, history: dict[str, str]) -> None:
    if history and (history.get("method"), history.get("format")) != (job.method, str(FORMAT_VERSION)):
        held = f"a head for {history.get('method')}, in format {history.get('format')}"
        raise StartupError(f"--out {job.folder} holds {held}: choose another folder")
    if not history and any(next(job.folder.glob(each), None) for each in ("config.json", "*.safetensors")):
        raise StartupError(f"--out {job.folder} holds a model that can't be resumed: choose another folder")
    job.state_path.parent.mkdir(parents=True, exist_ok=True)


def _generate(
    teacher: Teacher, prompts: Sequence[Prompt], store: ReplyStore, deadline: Deadline, progress: Progress
) -> None:
    if deadline.remaining <= 0 or store.is_full:
        return
    progress("Generating replies")
    laps, earlier_seconds = Laps(deadline), store.seconds

    def go_on() -> bool:
        store.seconds = earlier_seconds + laps.elapsed
        progress("Generating replies", f"{len(store.replies):,} finished")
        return laps.has_time() and not store.is_full

    try:
        for reply in teacher.generate(prompts, len(store.replies), go_on):
            store.add(reply)
    finally:
        store.save()


def _train(
    job: Job,
    target: Target,
    store: ReplyStore,
    identity: dict[str, str],
    earlier_seconds: float,
    deadline: Deadline,
    progress: Progress,
) -> tuple[int, float]:
    """Returns the steps and seconds of all training so far. What was learnt is saved even after Ctrl-C."""
    progress("Training")
    deadline = deadline.leaving(0)
    with _torch_threads(min(usable_cores(), 1 + target.head.shape[1] // _WIDTH_PER_THREAD)):
        trainer = Trainer(job.method, target, store.replies, job.state_path)
        laps, saved_at, agreement = Laps(deadline), 0.0, None

        def save() -> float:
            seconds = earlier_seconds + deadline.elapsed
            trainer.save_state(identity | {"seconds": str(seconds)})
            trainer.save_head(job.folder, job.settings.model)
            return seconds

        try:
            while laps.has_time():
                latest = trainer.step()
                agreement = latest if agreement is None else 0.9 * agreement + 0.1 * latest
                progress("Training", f"step {trainer.num_steps:,}, first guess right {agreement:.0%}")
                if laps.elapsed > saved_at + _SAVING_INTERVAL_SECONDS:
                    saved_at = save() - earlier_seconds
        except KeyboardInterrupt:
            save()
            raise
        return trainer.num_steps, save()


def _measure(
    job: Job, prompts: Sequence[Sequence[int]], context_length: int, max_nodes: int, deadline: Deadline
) -> Acceptance | None:
    speculative = SpeculativeSettings(
        job.method, str(job.folder.resolve()), adaptive=False, max_nodes=max_nodes
    )
    length = min(max(map(len, prompts)) + REPLY_TOKENS, context_length)
    settings = replace(job.settings, speculative=speculative, max_model_len=length, max_running=len(prompts))
    return measure_acceptance(Engine(settings), prompts, Laps(deadline).has_time)


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    """The CPU back end keeps torch to one thread, but none of its kernels run during training."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
