import pytest

from radixserve.engine import SamplingParams
from radixserve.engine.distributed.replicas.handover import Handover
from radixserve.engine.distributed.replicas.ticket import Ticket
from radixserve.engine.types.data import TokenData
from tests.engine.helpers import generate, make_engine, random_prompt
from tests.engine.speculation.heads import formats
from tests.tiny_models import save_tiny_model

PROMPT = random_prompt(200)
SAMPLING = {"temperature": 1, "seed": 2, "logprobs": 1}


class End:
    def __init__(self, model, **settings):
        self.engine = make_engine(model, kv_cache_tokens=1024, **settings)
        self.handover = Handover(self.engine)

    def head(self, prompt=PROMPT):
        request = self.engine.prepare("r", [TokenData(prompt)], SamplingParams())
        return Ticket(request, 16).cut_head(self.engine.builder)

    def ship(self, wanted):
        generate(self.engine, self.head().prompt_ids, max_tokens=0)
        return self.handover.pack(self.head(), wanted)()

    def lacking(self):
        return self.handover.name_lacking(self.head())

    def take(self, shipment):
        self.handover.inbox.hold("r", self.handover.unpack(self.head(), shipment))
        return generate(self.engine, PROMPT, **SAMPLING)


def assert_hands_over(model, num_pools=1, num_unusable=0, **settings):
    sender, receiver = End(model, **settings), End(model, **settings)
    generate(receiver.engine, PROMPT[:70], max_tokens=0)
    shipment = sender.ship(receiver.lacking())
    assert len(shipment) == (12 - 4 - num_unusable) * num_pools
    reply = receiver.take(shipment)
    assert reply.usage.cached_tokens >= 192 - 17 * num_unusable
    assert reply.choices == generate(sender.engine, PROMPT, "afresh", **SAMPLING).choices
    assert receiver.lacking()[: 1 - num_unusable] == []


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
def test_only_the_lacking_blocks_move_and_the_reply_is_the_same(tiny_model, kv_dtype):
    assert_hands_over(tiny_model, kv_dtype=kv_dtype)


@pytest.mark.parametrize(("model_type", "num_pools"), [("mistral", 1), ("gemma2", 2)])
def test_with_sliding_windows(tmp_path, model_type, num_pools):
    assert_hands_over(save_tiny_model(tmp_path, model_type, head_dim=16, sliding_window=24), num_pools)


def test_with_eagle_whose_last_block_depends_on_the_next_token(tiny_model, tmp_path):
    formats.save(tmp_path, *formats.eagle1())
    assert_hands_over(tiny_model, 2, num_unusable=1, speculative={"method": "eagle", "model": tmp_path})


def test_blocks_in_the_receivers_own_tier_are_not_asked_for(tiny_model):
    receiver = End(tiny_model, offload={"host_bytes": 2**24})
    for prompt in (PROMPT, random_prompt(1000, seed=1)):
        generate(receiver.engine, prompt)
    receiver.engine.offloader.flush()
    assert receiver.lacking() == []


def test_a_shipment_is_checked_page_by_page(tiny_model, tmp_path):
    sender, receiver = End(tiny_model), End(tiny_model)
    shipment = sender.ship(receiver.lacking())
    first, second, *_ = shipment
    unpack = receiver.handover.unpack
    with pytest.raises(ValueError, match="checksum"):
        unpack(receiver.head(), shipment | {first: shipment[first][:-1] + bytes([shipment[first][-1] ^ 1])})
    with pytest.raises(ValueError, match="block hash"):
        unpack(receiver.head(), shipment | {first: shipment[second], second: shipment[first]})
    with pytest.raises(ValueError, match="no part of the prompt"):
        unpack(receiver.head(random_prompt(200, seed=1)), shipment)
    for other in (End(tiny_model, kv_dtype="bfloat16"), End(save_tiny_model(tmp_path, seed=1))):
        with pytest.raises(ValueError, match="fingerprint"):
            other.handover.unpack(other.head(), shipment)


def test_a_shipment_with_a_gap_is_used_as_far_as_it_goes(tiny_model):
    sender, receiver = End(tiny_model), End(tiny_model)
    lacking = receiver.lacking()
    reply = receiver.take(sender.ship(lacking[:3] + lacking[4:]))
    assert reply.usage.cached_tokens == 48
    assert reply.choices == generate(sender.engine, PROMPT, "afresh", **SAMPLING).choices


def test_a_long_prompt_moves_in_rounds(tiny_model, monkeypatch):
    monkeypatch.setattr("radixserve.engine.kv_transfer.restorer._MAX_ROUND_BYTES", 3 * 4096)
    assert_hands_over(tiny_model)
