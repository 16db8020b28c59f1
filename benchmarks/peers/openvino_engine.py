"""OpenVINO GenAI's own continuous batching."""

import argparse
import itertools
import os
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

os.environ["CI"] = "true"  # turns OpenVINO's telemetry off

import numpy as np
import openvino
import openvino_genai as genai

PROPERTIES = {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}

Emit = Callable[[list[int] | None], object]  # new token ids, or None at the end


class OpenvinoEngine:
    def __init__(self, options: argparse.Namespace) -> None:
        self._model: Path = options.model
        scheduling = genai.SchedulerConfig()
        scheduling.cache_size = options.cache_gigabytes
        scheduling.enable_prefix_caching = True
        scheduling.max_num_batched_tokens = 512
        self._pipeline = genai.ContinuousBatchingPipeline(str(self._model), scheduling, "CPU", PROPERTIES)
        self._request_ids = itertools.count()
        self._live: list[tuple[Any, Emit]] = []

    def is_busy(self) -> bool:
        return bool(self._live)

    def add(self, prompt: list[int], count: int, emit: Emit) -> None:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
        tensor = openvino.Tensor(np.array([prompt], dtype=np.int64))
        self._live.append((self._pipeline.add_request(next(self._request_ids), tensor, config), emit))

    def step(self) -> None:
        self._pipeline.step()
        for handle, emit in self._live[:]:
            while handle.can_read():
                for output in handle.read().values():
                    if output.generated_ids:
                        emit(list(output.generated_ids))
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                emit(None)
                self._live.remove((handle, emit))

    def score(self, tokens: list[int]) -> np.ndarray:
        """The logits at every position. Tokens go one at a time, as a single pass reads no KV cache."""
        request, logits = self._graph.create_infer_request(), []
        for position, token in enumerate(tokens):
            inputs = {
                "input_ids": np.array([[token]]),
                "attention_mask": np.ones((1, position + 1), dtype=np.int64),
                "position_ids": np.array([[position]]),
                "beam_idx": np.zeros(1, dtype=np.int32),
            }
            logits.append(request.infer(inputs)[0][0, 0])
        return np.stack(logits)

    @cached_property
    def _graph(self) -> Any:
        """The pipeline gives no logits, but can save the graph that it makes of a GGUF file."""
        with tempfile.TemporaryDirectory() as folder:
            link = Path(folder, self._model.name)
            link.symlink_to(self._model.resolve())
            genai.LLMPipeline(str(link), "CPU", enable_save_ov_model=True)
            return openvino.compile_model(next(Path(folder).rglob("openvino_model.xml")), "CPU", PROPERTIES)
