"""Put a peer engine behind a minimal streaming /v1/completions on loopback, for benchmarks.

Prompts are token ids, decoding is greedy and end-of-sequence is ignored. The wrapper does no
tokenizing or detokenizing, which favours the peer. It runs in the peers' own environment
(requirements.txt).
"""

import argparse
import asyncio
import itertools
import json
import os
import queue
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import web

THREADS = len(os.sched_getaffinity(0))
Emit = Callable[[list[int] | None], object]  # new token ids, or None at the end
Inbox = queue.Queue[tuple[list[int], int, Emit]]


def run_openvino(options: argparse.Namespace, inbox: Inbox) -> None:
    os.environ["CI"] = "true"  # turns OpenVINO's telemetry off
    import openvino
    import openvino_genai as genai

    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = options.cache_gigabytes
    scheduling.enable_prefix_caching = True
    scheduling.max_num_batched_tokens = 512
    properties = {"INFERENCE_NUM_THREADS": THREADS}
    pipeline = genai.ContinuousBatchingPipeline(str(options.model), scheduling, "CPU", properties)
    request_ids = itertools.count()
    live: list[tuple[Any, Emit]] = []
    while True:
        while not live or not inbox.empty():
            prompt, count, emit = inbox.get()
            config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
            tensor = openvino.Tensor(np.array([prompt], dtype=np.int64))
            live.append((pipeline.add_request(next(request_ids), tensor, config), emit))
        pipeline.step()
        for handle, emit in live[:]:
            while handle.can_read():
                for output in handle.read().values():
                    if output.generated_ids:
                        emit(list(output.generated_ids))
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                emit(None)
                live.remove((handle, emit))


def run_llama(options: argparse.Namespace, inbox: Inbox) -> None:
    """One request at a time: this package does not batch, so use it for one-client workloads."""
    from llama_cpp import Llama

    engine = Llama(
        str(options.model),
        n_ctx=4096,
        n_threads=THREADS,
        n_threads_batch=THREADS,
        flash_attn=True,
        verbose=False,
    )
    while True:
        prompt, count, emit = inbox.get()
        for token in itertools.islice(engine.generate(prompt, temp=0), count):
            emit([token])
        emit(None)


ENGINES = {"openvino": run_openvino, "llama": run_llama}


def run_engine(options: argparse.Namespace, inbox: Inbox) -> None:
    """Take the server down with a failed engine, so that no client waits on it for ever."""
    try:
        ENGINES[options.engine](options, inbox)
    except Exception:
        traceback.print_exc()
        os._exit(1)


def make_app(model_name: str, inbox: Inbox) -> web.Application:
    async def list_models(request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": model_name, "object": "model"}]})

    async def complete(request: web.Request) -> web.StreamResponse:
        body, loop = await request.json(), asyncio.get_running_loop()
        prompt = body["prompt"]
        if not isinstance(prompt, list):
            raise web.HTTPBadRequest(text="prompt must be a list of token ids")
        outbox: asyncio.Queue[list[int] | None] = asyncio.Queue()
        inbox.put((prompt, body["max_tokens"], lambda ids: loop.call_soon_threadsafe(outbox.put_nowait, ids)))
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)

        async def send(event: dict[str, Any]) -> None:
            await reply.write(f"data: {json.dumps(event)}\n\n".encode())

        count = 0
        while (token_ids := await outbox.get()) is not None:
            count += len(token_ids)
            await send({"choices": [{"index": 0, "text": "".join(f" {token}" for token in token_ids)}]})
        await send({"choices": [], "usage": {"prompt_tokens": len(prompt), "completion_tokens": count}})
        await reply.write(b"data: [DONE]\n\n")
        return reply

    app = web.Application()
    app.add_routes([web.get("/v1/models", list_models), web.post("/v1/completions", complete)])
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("port", type=int)
    parser.add_argument("--cache-gigabytes", type=int, default=1, help="the size of OpenVINO's KV cache")
    options = parser.parse_args()
    inbox: Inbox = queue.Queue()
    threading.Thread(target=run_engine, args=(options, inbox), daemon=True).start()
    web.run_app(make_app(options.model.stem, inbox), host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
