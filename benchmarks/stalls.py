"""How long one request can stall another's stream, field by field, beyond the model's own time.

The service runs in this process, driven as TorchServe drives it, so that forward passes can be timed.
"""

import argparse
import gc
import json
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from measuring import print_table, start_engine
from stall_cases import Case, all_cases, text
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    MistralConfig,
    PreTrainedTokenizerFast,
)

from radixserve.engine.core.engine import Engine
from radixserve.handler.api.core.transport import HttpRequest
from radixserve.handler.api.server.background import THREAD_NAME
from radixserve.handler.api.server.service import Service
from radixserve.handler.torchserve.adapter import GIL_SWITCH_SECONDS
from radixserve.handler.torchserve.startup import starting

TARGET_SECONDS = 0.2
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls %}{{ call | tojson }}{% endfor %}"
    "{% endfor %}assistant:"
)
BYSTANDER = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True, "stream": True, "logprobs": 0}


def save_tiny_model(folder: Path, context: int) -> None:
    """It takes images, and its attention has a window, so that a whole context is quick to fill."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["</s>", "<image>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text(40)], trainer)
    backend.add_tokens([f"[{index}]" for index in range(1024 - backend.get_vocab_size())])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    decoder = MistralConfig(
        vocab_size=1024,
        max_position_embeddings=context,
        sliding_window=64,
        num_key_value_heads=1,
        eos_token_id=0,
        **sizes,
    )
    vision = CLIPVisionConfig(image_size=32, patch_size=16, **sizes)
    config = LlavaConfig(
        vision_config=vision, text_config=decoder, image_token_index=1, vision_feature_layer=-1
    )
    LlavaForConditionalGeneration(config).save_pretrained(folder)
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    LlavaProcessor(pixels, tokenizer, chat_template=TEMPLATE).save_pretrained(folder)


class Stage:
    """A service with a stream that runs beside each request."""

    def __init__(self, engine: Engine) -> None:
        self._service = Service(engine, "tiny", lambda outputs: None)
        self._model_seconds = 0.0
        run = engine.runner.forward.run

        def timed_run(*arguments: Any, **options: Any) -> Any:
            started = time.thread_time()  # not the wall's, which would excuse waiting for the GIL
            hidden = run(*arguments, **options)
            self._model_seconds += time.thread_time() - started
            return hidden

        engine.runner.forward.run = timed_run

    def measure(self, route: str, body: bytes, max_seconds: float) -> tuple[float, str]:
        """The longest gap in a bystander's stream, and how the request ended."""
        service, bystander = self._service, self._open("completions", json.dumps(BYSTANDER).encode())
        while not self._take(bystander):
            service.advance()
        last_heard, longest = self._clock(), 0.0
        give_up = time.monotonic() + max_seconds
        request, ending, is_open = self._open(route, body), "", True
        while is_open:
            if ending:  # one more round, to see what its end costs
                service.close(request)
                is_open = False
            service.advance()
            if is_open:
                self._take(request)
                if (reply := service.reply(request)) and reply.is_delivered:
                    ending = str(reply.status)
                elif time.monotonic() > give_up:
                    ending = "left"
            if self._take(bystander) or not is_open:
                longest, last_heard = max(longest, self._clock() - last_heard), self._clock()
        service.close(bystander)
        for thread in threading.enumerate():
            if thread.name == THREAD_NAME:  # a turn of its preparation, which would disturb the next case
                thread.join()
        return longest, ending

    def _clock(self) -> float:
        return time.monotonic() - self._model_seconds

    def _open(self, route: str, body: bytes) -> str:
        self._service.open(request_id := uuid.uuid4().hex, HttpRequest(route, "application/json", body))
        return request_id

    def _take(self, request_id: str) -> bytes:
        reply = self._service.reply(request_id)
        return reply.take_piece() if reply and reply.has_unsent else b""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="Run the cases whose route, fields or unit hold one of these."
    )
    parser.add_argument("--context", type=int, default=131_072)
    parser.add_argument(
        "--seconds", type=float, default=8, help="After this long, a request's client leaves."
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, starting():
        save_tiny_model(Path(folder), options.context)
        stage = Stage(start_engine(folder, device="cpu", kv_cache_tokens=4 * options.context))
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    stalls: list[float] = []

    def row(case: Case) -> list[str]:
        cells = [f"/{case.route}", case.fields, case.unit]
        for size in (case.usual_times_ten, case.limit):
            body = json.dumps(case.body(size), separators=(",", ":")).encode()
            stall, ending = stage.measure(case.route, body, options.seconds)
            stalls.append(stall)
            cells += [f"{size:,}", f"{stall:.2f}" + ("" if ending == "200" else f" ({ending})")]
        return cells

    cases = [
        case
        for case in all_cases(options.context)
        if any(word in " ".join(case[:3]) for word in options.only or [""])
    ]
    header = ["Route", "Fields", "Size in", "Ten times the usual", "Stall, s", "The limit", "Stall, s"]
    for _ in range(2):  # kernels compile on their first use
        stage.measure(
            "completions", json.dumps({"prompt": text(4000), "top_p": 0.5, "logprobs": 1}).encode(), 600
        )
    rows = map(row, cases)
    print_table("A bystander's longest wait, less forward passes", header, rows)
    num_over = sum(stall > TARGET_SECONDS for stall in stalls)
    print(
        f"\nThe longest is {max(stalls):.2f} s, and {num_over} of {len(stalls)} are over {TARGET_SECONDS} s."
    )
    gc.unfreeze()  # or libraries report their objects as leaked


if __name__ == "__main__":
    main()
