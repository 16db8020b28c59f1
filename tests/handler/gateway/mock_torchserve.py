"""A TorchServe on loopback with the real one's routes, keys and errors, and a gateway before it."""

import asyncio
import functools
import json
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from aiohttp import web

from radixserve.handler.gateway.routes import Gateway
from radixserve.handler.gateway.server import listen
from radixserve.handler.gateway.settings import GatewaySettings

INFERENCE_KEY, MANAGEMENT_KEY = "infer-key", "manage-key"
AUTHORIZED = {"Authorization": f"Bearer {INFERENCE_KEY}"}


def in_event_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 60))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def refusal(status, kind, message=""):
    return web.json_response({"code": status, "type": kind, "message": message}, status=status)


@dataclass
class MockTorchServe:
    versions: dict  # of each model, the default first
    has_token_auth: bool = True
    ordinary: tuple = ()  # models that aren't radixserve's
    workers: dict = field(default_factory=dict)  # by path, or by name and path: answers in the worker's place
    seen: list = field(default_factory=list)  # the inference requests
    num_open: int = 0

    def lets_in(self, request, key):
        return not self.has_token_auth or request.headers.get("Authorization") == f"Bearer {key}"

    async def predict(self, request):
        self.seen.append(request)
        body = await request.read()
        if not self.lets_in(request, INFERENCE_KEY):
            return refusal(400, "InvalidKeyException")
        name, path = request.match_info["name"], request.headers["x-radixserve-path"]
        versions = self.versions.get(name, [None])
        version = request.match_info.get("version", versions[0])
        if not version or version not in versions:
            return refusal(404, "ModelNotFoundException")
        if worker := self.workers.get((name, path)) or self.workers.get(path):
            self.num_open += 1
            try:
                return await worker(request)
            finally:
                self.num_open -= 1
        if path == "health":
            return web.json_response({"draining": False})
        if path == f"v1/models/{name}":
            return web.json_response({"id": name, "max_model_len": 99})
        return web.json_response({"reached": f"{name}:{version}/{path}", "body_bytes": len(body)})

    async def list_models(self, request):
        if not self.lets_in(request, MANAGEMENT_KEY):
            return refusal(400, "InvalidKeyException")
        first, names = int(request.query["next_page_token"]), sorted([*self.versions, *self.ordinary])
        page = {
            "models": [{"modelName": name, "modelUrl": f"{name}.mar"} for name in names[first : first + 2]]
        }
        return web.json_response(
            page | ({"nextPageToken": str(first + 2)} if first + 2 <= len(names) else {})
        )

    async def describe(self, request):
        return web.json_response([{"continuousBatching": request.match_info["name"] not in self.ordinary}])


@asynccontextmanager
async def listening(app):
    listener = listen("127.0.0.1", 0)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def gateway_before(torchserve, **settings):
    """Gives a client of the gateway, which sends the inference key unless told otherwise."""
    inference, management = web.Application(client_max_size=2**26), web.Application()
    inference.router.add_post("/predictions/{name}", torchserve.predict)
    inference.router.add_post("/predictions/{name}/{version}", torchserve.predict)
    management.router.add_get("/models", torchserve.list_models)
    management.router.add_get("/models/{name}", torchserve.describe)
    with tempfile.TemporaryDirectory() as folder:
        key_file = Path(folder, "key_file.json")
        if torchserve.has_token_auth:
            keys = {"inference": {"key": INFERENCE_KEY}, "management": {"key": MANAGEMENT_KEY}}
            key_file.write_text(json.dumps(keys))
        async with listening(inference) as inference_url, listening(management) as management_url:
            places = {"inference_url": inference_url, "management_url": management_url, "key_file": key_file}
            async with (
                listening(Gateway(GatewaySettings(**places | settings)).app) as url,
                aiohttp.ClientSession(url, headers=AUTHORIZED) as client,
            ):
                yield client


async def call(client, path, body=None, **options):
    async with client.request("GET" if body is None else "POST", path, json=body, **options) as response:
        return response.status, await response.json()


def sending(*pieces, content_type="text/event-stream", then=None):
    """A worker whose status is 200 from the start. `then` may go on with the request and the response."""

    async def worker(request):
        response = web.StreamResponse(headers={"Content-Type": content_type, "x-request-id": "id-1"})
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.01)
        if then:
            await then(request, response)
        return response

    return worker


async def silence(*_):
    await asyncio.Event().wait()
