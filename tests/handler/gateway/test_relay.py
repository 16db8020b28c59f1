import asyncio
import json

import aiohttp
import pytest

from tests.handler.gateway.mock_torchserve import (
    MockTorchServe,
    call,
    gateway_before,
    in_event_loop,
    sending,
    silence,
    until,
)

MIB = 2**20
EVENT = b'data: {"text": "x"}\n\n'
FAILURE = b'{"error": {"message": "too late", "code": "deadline_exceeded"}, "status": 408}'


def with_workers(**workers):
    return MockTorchServe({"a": ["1.0"]}, workers={f"v1/{path}": each for path, each in workers.items()})


async def flood(_, response):
    for _ in range(1024):
        await response.write(b"data: %b\n\n" % (b"x" * 2**16))
    await silence()


async def die(request, _):
    request.transport.close()


async def die_as_torchserve_can(request, _):
    request.transport.write(b"HTTP/1.1 500 Internal Server Error\r\ncontent-length: 2\r\n\r\n{}")
    await silence()


@pytest.mark.parametrize(
    "worker",
    [
        sending(FAILURE[:9], FAILURE[9:], content_type="application/json"),
        sending(b"data: " + FAILURE[:9], FAILURE[9:] + b"\n\ndata: [DONE]\n\n"),
        sending(b"event: error\ndata: %b\n\n" % FAILURE),
    ],
)
@in_event_loop
async def test_a_late_failure_gets_its_real_status(worker):
    async with gateway_before(with_workers(go=worker)) as client, client.post("/v1/go") as response:
        assert (response.status, await response.json()) == (408, json.loads(FAILURE))
        assert (response.headers["X-Should-Retry"], response.headers["X-Request-Id"]) == ("false", "id-1")


@pytest.mark.parametrize(
    ("pieces", "content_type"),
    [
        ([EVENT, b"data: %b\n\n" % FAILURE], "text/event-stream"),
        ([b'{"status": "completed", "error": null}'], "application/json"),
        ([b'{"text": "', b"x" * 3 * MIB, b'"}'], "application/json"),
    ],
)
@in_event_loop
async def test_any_other_reply_arrives_as_it_was_sent(pieces, content_type):
    worker = sending(*pieces, content_type=content_type)
    async with gateway_before(with_workers(go=worker)) as client, client.post("/v1/go") as response:
        assert (response.status, response.content_type) == (200, content_type)
        assert await response.read() == b"".join(pieces)


@pytest.mark.parametrize("death", [die, die_as_torchserve_can])
@in_event_loop
async def test_a_lost_worker_is_an_error_however_far_the_reply_had_come(death):
    torchserve = with_workers(
        queued=sending(then=death),
        streaming=sending(EVENT, then=death),
        long=sending(b"1" * MIB, content_type="application/json", then=death),
    )
    async with gateway_before(torchserve) as client:
        status, body = await call(client, "/v1/queued")
        assert (status, body["error"]["code"]) == (503, "engine_failure")
        async with client.get("/v1/streaming") as response:
            last_event = (await response.read()).removeprefix(EVENT + b"event: error\ndata: ")
        assert json.loads(last_event)["error"]["code"] == "engine_failure"
        with pytest.raises(aiohttp.ClientError):
            await call(client, "/v1/long", {})


@pytest.mark.parametrize("pieces", [[], [EVENT]], ids=["queued", "streaming"])
@in_event_loop
async def test_a_disconnect_is_passed_on(pieces):
    torchserve = with_workers(go=sending(*pieces, then=silence))
    async with gateway_before(torchserve) as client:
        asking = asyncio.ensure_future(client.post("/v1/go"))
        await until(lambda: torchserve.num_open)
        if pieces:
            response = await asking
            assert await response.content.readexactly(len(EVENT)) == EVENT
            response.close()
        asking.cancel()
        await until(lambda: not torchserve.num_open)


@in_event_loop
async def test_a_reader_that_has_stopped_is_dropped(caplog):
    torchserve = with_workers(flood=sending(then=flood))
    async with gateway_before(torchserve, stall_seconds=2) as client, client.post("/v1/flood") as response:
        await until(lambda: not torchserve.num_open)
        with pytest.raises(aiohttp.ClientError):
            await response.read()
    assert "read nothing for 2 s" in caplog.text


@in_event_loop
async def test_those_furthest_behind_are_dropped_and_a_bystander_loses_nothing(caplog):
    is_over = asyncio.Event()

    async def trickle(_, response):
        while not is_over.is_set():
            await response.write(EVENT)
            await asyncio.sleep(0.001)
        await response.write(b"end")

    torchserve = with_workers(flood=sending(then=flood), go=sending(EVENT, then=trickle))
    async with gateway_before(torchserve, max_backlog_bytes=4 * MIB, stall_seconds=600) as client:
        reading = asyncio.create_task((await client.post("/v1/go")).read())
        stuck = [await client.post("/v1/flood") for _ in range(12)]
        await until(lambda: torchserve.num_open == 1)
        is_over.set()
        assert (await reading).replace(EVENT, b"") == b"end"
    assert caplog.text.count("bytes behind") == len(stuck)
