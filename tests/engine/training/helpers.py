"""Train heads on a tiny model, by a clock that doesn't depend on the machine's speed."""

import functools
import itertools
from unittest import mock

from safetensors.torch import load_file, save_file

from radixserve.engine.training import budget
from radixserve.engine.training.run import Job, train_head
from radixserve.engine.types.settings import Settings
from tests.tiny_models import save_tiny_model

METHODS = ["medusa", "redrafter", "eagle"]


def counting_clock():
    """A second passes whenever the time is read, which is about once a step."""
    return mock.patch.object(budget, "monotonic", itertools.count().__next__)


def train(model, method, folder, seconds, progress=lambda *_: None, **options):
    """Returns the report, and the time that was left."""
    with counting_clock():
        deadline = budget.Deadline.after(seconds)
        job = Job(Settings(str(model), device="cpu"), method, folder, **options)
        return train_head(job, deadline, progress), deadline.remaining


def predictable_model(tmp_path_factory):
    return _predictable_model(tmp_path_factory.getbasetemp() / "predictable")


@functools.cache
def _predictable_model(folder):
    """With attention turned down, a token depends mostly on the one before, which a head learns quickly."""
    save_tiny_model(folder, max_position_embeddings=256)
    tensors = load_file(folder / "model.safetensors")
    gains = {"o_proj": 0.02, "down_proj": 0.05, "lm_head": 4}
    scaled = {name: tensor * gains.get(name.split(".")[-2], 1) for name, tensor in tensors.items()}
    save_file(scaled, folder / "model.safetensors")
    return folder


@functools.cache
def trained_head(model, method):
    """The head's folder and its report. All methods share their replies."""
    folder = model / method
    prompts = [[3 + number, 100 + number, 7] for number in range(60)]
    report, _ = train(model, method, folder, 100, prompts=prompts, replies_folder=model / "replies")
    return folder, report
