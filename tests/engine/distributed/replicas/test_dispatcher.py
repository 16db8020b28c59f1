"""The paths that real processes reach only by a race."""

import pytest

from radixserve.engine import SamplingParams
from radixserve.engine.distributed.replicas.dispatcher import Dispatcher
from radixserve.engine.distributed.replicas.messages import (
    Cancel,
    Generate,
    MissingBlocks,
    Prefill,
    Prefilled,
    QueryMissingBlocks,
)
from radixserve.engine.distributed.replicas.router import Router
from radixserve.engine.types.data import TokenData
from radixserve.engine.types.outputs import ChoiceDelta, RequestStreamOutput
from tests.engine.helpers import make_engine, random_prompt


class RecordingLink:
    def __init__(self, name):
        self.name, self.prefills, self.ready, self.orders = name, name == "prefill", True, []

    def order(self, order):
        self.orders.append(order)

    def kinds(self):
        return [type(order) for order in self.orders]


@pytest.fixture(scope="module")
def engine(tiny_model):
    return make_engine(tiny_model, kv_cache_tokens=512)


@pytest.fixture
def prefilling(engine):
    """A dispatcher whose one request has reached the prefilling replica."""
    links = [RecordingLink(name) for name in ("first", "second", "prefill")]
    dispatcher = Dispatcher(links, Router(16), engine.builder, engine.stats()["kv"])
    dispatcher.open(engine.prepare("r", [TokenData(random_prompt(200))], SamplingParams()))
    dispatcher.place_waiting()
    dispatcher.take(links[0], MissingBlocks("r", dispatcher.requests["r"].demand.hashes))
    assert [link.kinds() for link in links] == [[QueryMissingBlocks], [], [Prefill]]
    return dispatcher, *links


def lose(dispatcher, link):
    link.ready = None
    errors = dispatcher.recover_from(link)
    dispatcher.place_waiting()
    return errors


def test_the_head_ends_on_a_page_before_the_last_token(prefilling):
    dispatcher, *_, prefiller = prefilling
    assert prefiller.orders[0].request.prompt_ids == dispatcher.requests["r"].request.prompt_ids[:192]


def test_the_decoder_reads_the_prompt_if_the_prefiller_dies(prefilling):
    dispatcher, first, _, prefiller = prefilling
    assert lose(dispatcher, prefiller) == []
    assert first.orders[-1] == Generate(dispatcher.requests["r"].request, None)


def test_a_payload_for_a_dead_decoder_is_not_passed_on(prefilling):
    dispatcher, first, second, prefiller = prefilling
    lose(dispatcher, first)
    dispatcher.take(prefiller, Prefilled("r", "stale"))
    assert (second.kinds(), prefiller.kinds()) == ([QueryMissingBlocks], [Prefill, Cancel])


def test_cancelling_reaches_both_replicas(prefilling):
    dispatcher, first, _, prefiller = prefilling
    dispatcher.cancel("r")
    assert first.orders[-1] == prefiller.orders[-1] == Cancel("r")
    assert dispatcher.take(prefiller, Prefilled("r", "late")) is None


def test_a_request_waits_for_a_restart_but_cannot_kill_replicas_for_ever(prefilling):
    dispatcher, first, second, _ = prefilling
    assert lose(dispatcher, first) == lose(dispatcher, second) == []
    assert dispatcher.requests["r"].decoder is None
    first.ready = True
    dispatcher.place_waiting()
    (error,) = lose(dispatcher, first)
    assert "3 replicas in a row died" in error.error
    assert not dispatcher.requests


@pytest.mark.parametrize("first_ends", ["with a token", "cancelled"])
def test_a_burst_waits_for_the_payload_of_its_prefix(prefilling, engine, first_ends):
    dispatcher, first, _, prefiller = prefilling
    dispatcher.open(engine.prepare("twin", [TokenData(random_prompt(200))], SamplingParams()))
    dispatcher.place_waiting()
    dispatcher.take(first, MissingBlocks("twin", dispatcher.requests["twin"].demand.hashes))
    assert (first.kinds(), prefiller.kinds()) == ([QueryMissingBlocks] * 2, [Prefill])
    if first_ends == "cancelled":
        dispatcher.cancel("r")
    else:
        dispatcher.take(prefiller, Prefilled("r", "payload"))
        dispatcher.take(first, RequestStreamOutput("r", [ChoiceDelta(0, [5])]))
    assert first.orders.count(QueryMissingBlocks(dispatcher.requests["twin"].head)) == 2


def test_a_request_waits_for_a_payload_only_once(prefilling, engine):
    dispatcher, first, _, prefiller = prefilling
    hashes = dispatcher.requests["r"].demand.hashes
    for name in "ab":
        dispatcher.open(engine.prepare(name, [TokenData(random_prompt(200))], SamplingParams()))
        dispatcher.place_waiting()
        dispatcher.take(first, MissingBlocks(name, hashes))
    dispatcher.cancel("r")
    for name in "ab":
        dispatcher.take(first, MissingBlocks(name, hashes))
    assert prefiller.kinds() == [Prefill, Cancel, Prefill, Prefill]
