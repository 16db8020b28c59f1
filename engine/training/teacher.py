"""The target model, run on the engine's scheduler and kernels to give replies and their hidden states."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from radixserve.engine.models.checkpoint import weight_files
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.runner.platform import choose_platform
from radixserve.engine.scheduler.batch import Chunk, ScheduledRequests
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence as ScheduledSequence
from radixserve.engine.speculation.heads.eagle_network import default_taps
from radixserve.engine.speculation.heads.loading import require_decoder
from radixserve.engine.training.prompts import Prompt
from radixserve.engine.training.replies import RecordedReply
from radixserve.engine.types.errors import RequestError, StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import SamplingState
from radixserve.kernels.transfer import upload_indices

_CONTEXT_LENGTH = 2048
_REPLY_TOKENS = 192
# Near to greedy decoding, where drafts pay most, yet varied enough to answer one prompt many times.
_TEMPERATURE, _MIN_P = 0.6, 0.05
_CPU_SLOTS, _GPU_SLOTS = 48, 256
# Cached prefixes take their states from one of this many earlier sequences.
_NUM_DONORS = 1024


@dataclass(frozen=True)
class Target:
    """What training needs of the model once it is unloaded."""

    embeddings: Tensor  # float32 [vocab_size, hidden_size]
    head: Tensor  # the same
    num_layers: int


class _Recording(ScheduledSequence):
    def __init__(self, prompt_ids: list[int], max_length: int, seed: int, width: int) -> None:
        super().__init__(prompt_ids, max_length)
        self.seed = seed
        self.states = torch.empty(max_length - 1, width, dtype=torch.bfloat16)
        self.num_states = 0

    def to_reply(self) -> RecordedReply:
        states = self.states[: len(self.token_ids) - 1]
        return RecordedReply(torch.tensor(self.token_ids), states, self.num_prompt_tokens)


class Teacher:
    def __init__(self, settings: Settings, method: str) -> None:
        self._source = source = ModelSource(settings, max_context=_CONTEXT_LENGTH)
        self.context_length = source.context_length
        self._platform = choose_platform(settings, source.config)
        self.device = self._platform.backend.device
        self._model = require_decoder(source.load(self._platform.backend), method)
        self._settings = replace(
            settings, max_running=_CPU_SLOTS if self.device.type == "cpu" else _GPU_SLOTS
        )
        self._taps = sorted(set(default_taps(self._model.num_layers)))
        self._reply_tokens = min(_REPLY_TOKENS, source.context_length // 2)

    def digest(self) -> str:
        """Tells models apart by their config and by samples of their weights, wherever they are stored."""
        digest = hashlib.sha256((self._source.folder / "config.json").read_bytes())
        for path in weight_files(self._source.folder):
            with path.open("rb") as file:
                for sample in range(64):
                    file.seek(path.stat().st_size * sample // 64)
                    digest.update(file.read(4096))
        return digest.hexdigest()

    def target(self) -> Target:
        config, backend = self._model.config, self._model.backend
        embeddings = self._model.embed(upload_indices(range(config.vocab_size), self.device))
        identity = torch.eye(embeddings.shape[1], dtype=backend.dtype, device=self.device)
        head = self._model.logits(identity).T.contiguous()
        return Target(embeddings.float(), head, self._model.num_layers)

    def encode(self, prompt: Prompt) -> list[int]:
        """A prompt that leaves no room for a reply keeps its end."""
        tokenizer = self._source.tokenizer
        try:
            if isinstance(prompt, str):
                token_ids = tokenizer.encode(prompt)
            elif isinstance(prompt[0], int):
                token_ids = list(cast(Sequence[int], prompt))
                tokenizer.check_ids("prompt", token_ids)
            elif tokenizer.chat_template:
                token_ids = tokenizer.encode_data(tokenizer.render_chat(cast(Any, prompt)))
            else:
                token_ids = tokenizer.encode(
                    "".join(f"{each.get('content')}\n" for each in cast(Any, prompt))
                )
            if not token_ids:
                raise RequestError("prompt", "has no tokens")
        except RequestError as error:
            raise StartupError(f"can't use the prompt {str(prompt)[:80]!r}: {error}") from None
        return token_ids[self._reply_tokens - self.context_length :]

    def generate(
        self, prompts: Sequence[Prompt], first: int, go_on: Callable[[], bool]
    ) -> Iterator[RecordedReply]:
        """Answer the prompts from number `first` on, round and round. The last replies are cut short."""
        specs, length = self._model.mixer_specs, self.context_length
        store = KVStore(self._model.backend, specs, self._platform.kv_dtype, self._settings, length, 0.5)
        if store.capacity_tokens < length:
            raise StartupError(f"the KV cache holds {store.capacity_tokens} tokens; training needs {length}")
        self._model.bind(store.layer_caches, self._taps)
        forward = ForwardPass(self._model, store, self._platform.capture)
        scheduler: Scheduler[_Recording] = Scheduler(
            store.new_cache(), self._platform.max_batch_tokens, store.num_slots
        )
        sampling = _sampling_state(store.num_slots, self.device)
        width = (1 + len(self._taps)) * self._model.config.pretrained.hidden_size
        donors: deque[_Recording] = deque(maxlen=_NUM_DONORS)
        number = first
        while go_on():
            while len(scheduler.waiting) + len(scheduler.running) < store.num_slots:
                prompt_ids = self.encode(prompts[number % len(prompts)])
                scheduler.add(_Recording(prompt_ids, len(prompt_ids) + self._reply_tokens, number, width))
                number += 1
            step = scheduler.schedule()
            for recording in step.admitted:
                sampling.seed[recording.slot] = recording.seed
            hidden = forward.run(step, range(step.state.num_tokens))
            scheduler.advance(step)
            _record_states(step.chunks, hidden.to("cpu", torch.bfloat16), donors)
            donors.extendleft(step.admitted)
            for recording in self._sample(scheduler, step, hidden, sampling):
                scheduler.finish(recording)
                if recording.num_states == len(recording.token_ids) - 1:
                    yield recording.to_reply()
        yield from (each.to_reply() for each in scheduler.running if each.num_states == each.length - 1)

    def _sample(
        self,
        scheduler: Scheduler[_Recording],
        step: ScheduledRequests[_Recording],
        hidden: Tensor,
        sampling: SamplingState,
    ) -> list[_Recording]:
        """Append a token wherever one is due, and give the recordings that it ends."""
        recordings, rows, num_rows = [], [], 0
        for chunk in step.chunks:
            num_rows += chunk.num_tokens
            recordings += chunk.samplers
            rows += [num_rows - 1] * len(chunk.samplers)
        if not rows:
            return []
        token_ids = self._model.backend.sample(
            self._model.logits(hidden[upload_indices(rows, self.device)]),
            sampling,
            upload_indices([each.slot for each in recordings], self.device),
            upload_indices([len(each.token_ids) for each in recordings], self.device),
        )
        for recording, token_id in zip(recordings, token_ids.tolist(), strict=True):
            recording.token_ids.append(token_id)
            scheduler.record_tokens(recording)
        stops = self._model.config.eos_token_ids
        return [each for each in recordings if each.token_ids[-1] in stops or each.length == each.max_length]


def _record_states(chunks: Sequence[Chunk[_Recording]], hidden: Tensor, donors: Sequence[_Recording]) -> None:
    """A recording whose cached prefix no donor has is left short of states, and is dropped at its end."""
    for chunk, states in zip(chunks, hidden.split([chunk.num_tokens for chunk in chunks]), strict=True):
        recording, start = chunk.sequence, chunk.start
        if recording.num_states < start and recording.num_cached_tokens == start:
            prefix = recording.token_ids[:start]
            donor = next((d for d in donors if d.num_states >= start and d.token_ids[:start] == prefix), None)
            if donor:
                recording.states[:start], recording.num_states = donor.states[:start], start
        if recording.num_states >= start:
            recording.states[start : chunk.stop], recording.num_states = states, chunk.stop


def _sampling_state(num_slots: int, device: torch.device) -> SamplingState:
    def column(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full((num_slots,), value, dtype=dtype, device=device)

    return SamplingState(
        column(_TEMPERATURE), column(0, torch.int32), column(1.0), column(_MIN_P), column(0, torch.int64)
    )
