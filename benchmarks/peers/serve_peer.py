"""Put a peer engine behind a minimal streaming /v1/completions on loopback, for benchmarks.

Prompts are token ids, decoding is greedy and end-of-sequence is ignored. The wrapper does no
tokenizing or detokenizing, which favours the peer. It runs in the peers' own environment
(requirements.txt).
"""

import argparse
import asyncio
import io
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

Inbox = queue.Queue[tuple[list[int], int, Callable[[list[int] | None], object]]]


def run_engine(engine: Any, inbox: Inbox) -> None:
    """Take the server down with a failed engine, so that no client waits on it for ever."""
    try:
        while True:
            while not engine.is_busy() or not inbox.empty():
                engine.add(*inbox.get())
            engine.step()
    except Exception:
        traceback.print_exc()
        os._exit(1)


def make_app(model_name: str, engine: Any, inbox: Inbox) -> web.Application:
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

    async def score(request: web.Request) -> web.Response:
        """Token ids in, and a .npy file of logits out. Only for an idle engine."""
        np.save(file := io.BytesIO(), engine.score(await request.json()))
        return web.Response(body=file.getvalue())

    app = web.Application()
    app.add_routes(
        [
            web.get("/v1/models", list_models),
            web.post("/v1/completions", complete),
            web.post("/v1/score", score),
        ]
    )
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("port", type=int)
    engines = parser.add_subparsers(dest="engine", required=True)
    engines.add_parser("openvino").add_argument("--cache-gigabytes", type=int, default=1)
    llama = engines.add_parser("llama")
    llama.add_argument("--clients", type=int, default=1)
    llama.add_argument("--context", type=int, default=4096, help="the tokens that each client has room for")
    llama.add_argument("--flash-attention", action="store_true")
    llama.add_argument(
        "--unified-kv", action="store_true", help="one buffer, in which clients share a prefix"
    )
    options = parser.parse_args()
    # Each brings a threading runtime of its own, so only one is imported.
    if options.engine == "llama":
        from llama_engine import LlamaEngine as Engine
    else:
        from openvino_engine import OpenvinoEngine as Engine
    engine, inbox = Engine(options), Inbox()
    threading.Thread(target=run_engine, args=(engine, inbox), daemon=True).start()
    web.run_app(make_app(options.model.stem, engine, inbox), host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
