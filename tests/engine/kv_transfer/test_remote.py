import pytest

from radixserve.engine import SamplingParams
from radixserve.engine.distributed.replicas.routed_request import RoutedRequest
from radixserve.engine.kv_transfer.remote import KVTransfer
from radixserve.engine.types.data import TokenData
from tests.engine.helpers import generate, make_engine, random_prompt
from tests.engine.speculation.heads import formats
from tests.tiny_models import save_tiny_model

PROMPT = random_prompt(200)
SAMPLING = {"temperature": 1, "seed": 2, "logprobs": 1}


class End:
    def __init__(self, model, **settings):
        self.engine = make_engine(model, kv_cache_tokens=1024, prefill_replicas=1, **settings)
        self.transfer = KVTransfer(self.engine.scheduler.cache, self.engine.connector)

    def head(self, prompt=PROMPT):
        request = self.engine.prepare("r", [TokenData(prompt)], SamplingParams())
        return RoutedRequest(request, 16).cut_head(self.engine.builder)

    def ship(self, wanted):
        generate(self.engine, self.head().prompt_ids, max_tokens=0)
        return self.transfer.pack(self.head(), wanted)()

    def missing(self):
        return self.transfer.find_missing(self.head())

    def take(self, payload):
        self.transfer.inbox.hold("r", self.transfer.unpack(self.head(), payload))
        return generate(self.engine, PROMPT, **SAMPLING)


def assert_hands_over(model, num_pools=1, num_unusable=0, **settings):
    sender, receiver = End(model, **settings), End(model, **settings)
    generate(receiver.engine, PROMPT[:70], max_tokens=0)
    payload = sender.ship(receiver.missing())
    assert len(payload) == (12 - 4 - num_unusable) * num_pools
    reply = receiver.take(payload)
    assert reply.usage.cached_tokens >= 192 - 17 * num_unusable
    assert reply.choices == generate(sender.engine, PROMPT, "afresh", **SAMPLING).choices
    assert receiver.missing()[: 1 - num_unusable] == []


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
    receiver.engine.connector.flush()
    assert receiver.missing() == []


def test_a_payload_is_checked_page_by_page(tiny_model, tmp_path):
    sender, receiver = End(tiny_model), End(tiny_model)
    payload = sender.ship(receiver.missing())
    first, second, *_ = payload
    unpack = receiver.transfer.unpack
    with pytest.raises(ValueError, match="checksum"):
        unpack(receiver.head(), payload | {first: payload[first][:-1] + bytes([payload[first][-1] ^ 1])})
    with pytest.raises(ValueError, match="block hash"):
        unpack(receiver.head(), payload | {first: payload[second], second: payload[first]})
    with pytest.raises(ValueError, match="no part of the prompt"):
        unpack(receiver.head(random_prompt(200, seed=1)), payload)
    for other in (End(tiny_model, kv_dtype="bfloat16"), End(save_tiny_model(tmp_path, seed=1))):
        with pytest.raises(ValueError, match="fingerprint"):
            other.transfer.unpack(other.head(), payload)


def test_a_payload_with_a_gap_is_used_as_far_as_it_goes(tiny_model):
    sender, receiver = End(tiny_model), End(tiny_model)
    missing = receiver.missing()
    reply = receiver.take(sender.ship(missing[:3] + missing[4:]))
    assert reply.usage.cached_tokens == 48
    assert reply.choices == generate(sender.engine, PROMPT, "afresh", **SAMPLING).choices


def test_a_long_prompt_moves_in_rounds(tiny_model, monkeypatch):
    monkeypatch.setattr("radixserve.engine.kv_transfer.restorer._MAX_ROUND_BYTES", 3 * 4096)
    assert_hands_over(tiny_model)
