import asyncio
import gzip

from radixserve.handler.gateway.settings import GatewaySettings
from tests.handler.gateway.mock_torchserve import (
    MockTorchServe,
    call,
    gateway_before,
    in_event_loop,
    sending,
    silence,
    until,
)
from tests.handler.servers import ROOT


def body_of(size):
    return b'{"prompt":"%b"}' % (b"x" * (size - 13))


async def in_pieces(*pieces, then=None):
    for piece in pieces:
        yield piece
    if then:
        await then()


async def status_of(client, data, **headers):
    async with client.post("/v1/completions", data=data, headers=headers) as response:
        return response.status


def test_the_limit_on_a_body_is_torchserves():
    assert f"max_request_size={GatewaySettings.max_body_bytes}\n" in (ROOT / "config.properties").read_text()


@in_event_loop
async def test_a_body_is_limited_however_it_is_sent():
    async with gateway_before(MockTorchServe({"a": ["1.0"]}), max_body_bytes=200_000) as client:
        for size, status in [(200_000, 200), (200_001, 413)]:
            assert await status_of(client, body_of(size)) == status
            assert await status_of(client, in_pieces(body_of(size))) == status
            assert (
                await status_of(client, gzip.compress(body_of(size)), **{"Content-Encoding": "gzip"})
                == status
            )


@in_event_loop
async def test_large_bodies_share_a_budget_until_their_replies_end_and_small_ones_always_pass():
    torchserve = MockTorchServe({"a": ["1.0"]}, workers={"v1/slow": sending(b"data: 1\n\n", then=silence)})
    async with gateway_before(torchserve, max_total_body_bytes=1_000_000) as client:
        large = body_of(500_000 + 32 * 1024)
        held = [await client.post("/v1/slow", data=large) for _ in range(2)]
        assert [await status_of(client, data) for data in (large, in_pieces(large), body_of(30_000))] == [
            429,
            429,
            200,
        ]
        held.pop().close()
        await until(lambda: torchserve.num_open == 1)
        assert [await status_of(client, large) for _ in range(3)] == [200] * 3


@in_event_loop
async def test_an_upload_that_stalls_holds_only_what_it_has_sent_and_is_ended():
    settings = {"max_total_body_bytes": 1_000_000, "upload_seconds": 2}
    async with gateway_before(MockTorchServe({"a": ["1.0"]}), **settings) as client:
        stalled = status_of(client, in_pieces(b"{", then=silence), **{"Content-Length": "1000000"})
        assert await asyncio.gather(stalled, status_of(client, body_of(1_000_000))) == [408, 200]


@in_event_loop
async def test_open_requests_are_limited_and_a_full_gateway_is_still_healthy():
    torchserve = MockTorchServe({"a": ["1.0"]}, workers={"v1/slow": sending(b"data: 1\n\n", then=silence)})
    async with (
        gateway_before(torchserve, max_requests=1) as client,
        client.post("/v1/slow"),
    ):
        assert [(await call(client, path))[0] for path in ("/v1/stats", "/health")] == [429, 200]
