"""A model's replies with their hidden states, kept on disk for later runs."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from radixserve.engine.runner.memory import available_host_bytes
from radixserve.engine.types.errors import StartupError

_SHARD_BYTES = 2**28
_SHARE_OF_ROOM = 0.4


@dataclass(frozen=True)
class RecordedReply:
    token_ids: Tensor  # the prompt, then the reply
    states: Tensor  # bfloat16, at every position but the last: the final state, then EAGLE-3's taps
    num_prompt_tokens: int


class ReplyStore:
    """Each shard stands alone and appears whole, so a run that is killed loses only its latest replies."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.replies: list[RecordedReply] = []
        self.seconds = 0.0  # that generating them took
        self._num_saved = 0
        self._saved_seconds = 0.0
        self._unsaved_bytes = 0
        for path in sorted(folder.glob("*.safetensors")):
            self._read_shard(path)
        stored = sum(reply.states.nbytes for reply in self.replies)
        room = min(available_host_bytes(), shutil.disk_usage(folder).free + stored)
        self._spare_bytes = room * _SHARE_OF_ROOM - stored

    @property
    def is_full(self) -> bool:
        return self._spare_bytes <= 0

    @property
    def num_tokens(self) -> int:
        return sum(len(reply.token_ids) - reply.num_prompt_tokens for reply in self.replies)

    def add(self, reply: RecordedReply) -> None:
        self.replies.append(reply)
        self._spare_bytes -= reply.states.nbytes
        self._unsaved_bytes += reply.states.nbytes
        if self._unsaved_bytes >= _SHARD_BYTES:
            self.save()

    def save(self) -> None:
        if not (new := self.replies[self._num_saved :]):
            return
        shard = {
            "token_ids": torch.cat([reply.token_ids for reply in new]),
            "states": torch.cat([reply.states for reply in new]),
            "lengths": torch.tensor([len(reply.token_ids) for reply in new]),
            "prompt_lengths": torch.tensor([reply.num_prompt_tokens for reply in new]),
            "seconds": torch.tensor(self.seconds - self._saved_seconds),
        }
        partial = self._folder / f"{self._num_saved:08}-{uuid4().hex[:8]}.partial"
        save_file(shard, partial)
        partial.rename(partial.with_suffix(".safetensors"))
        self._num_saved, self._saved_seconds, self._unsaved_bytes = len(self.replies), self.seconds, 0

    def _read_shard(self, path: Path) -> None:
        try:
            shard = load_file(path)
            token_ids = shard["token_ids"].split(shard["lengths"].tolist())
            states = shard["states"].split((shard["lengths"] - 1).tolist())
            self.replies += map(RecordedReply, token_ids, states, shard["prompt_lengths"].tolist())
            self.seconds += float(shard["seconds"])
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise StartupError(f"can't read {path}: {error}. Delete it to go on without it") from error
        self._num_saved, self._saved_seconds = len(self.replies), self.seconds
