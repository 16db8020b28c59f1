from radixserve.engine.cache.blocks import hash_blocks
from radixserve.engine.distributed.replicas.router import Demand, Router
from tests.engine.helpers import random_prompt

NAMES = ["a", "b"]


def demand(*parts):
    return Demand(hash_blocks(0, [token for part in parts for token in part], 16), 1)


def tell(router, name, change, blocks, tier="device"):
    events = [{"tier": tier, "change": change, "hash": block.hex()} for block in blocks]
    router.learn(name, {"reset": False, "events": events})


def place(router, request_id, wanted):
    name = router.choose(wanted, NAMES)
    router.claim(request_id, wanted, name)
    return name


def test_the_longest_prefix_wins_on_any_tier():
    router, wanted = Router(16), demand(random_prompt(640))
    tell(router, "a", "stored", wanted.hashes[:10])
    tell(router, "b", "stored", wanted.hashes[:20], tier="host")
    assert router.choose(wanted, NAMES) == "b"
    tell(router, "b", "removed", wanted.hashes[5:6], tier="host")
    assert router.choose(wanted, NAMES) == "a"


def test_a_burst_stays_together_until_load_outweighs_its_prefix():
    router, prefix = Router(16), random_prompt(640)
    names = [place(router, str(i), demand(prefix, random_prompt(16, seed=i + 1))) for i in range(40)]
    assert names[:5] == ["a"] * 5
    assert abs(names.count("a") - names.count("b")) <= 2


def test_new_prefixes_spread_though_they_open_alike_and_nothing_runs():
    router, opening, names = Router(16), random_prompt(32), []
    for index in range(10):
        wanted = demand(opening, random_prompt(640, seed=index + 1))
        names.append(place(router, "only", wanted))
        tell(router, names[-1], "stored", wanted.hashes)
        router.release("only", names[-1])
    assert names.count("a") == names.count("b")


def test_the_feed_has_a_block_while_any_replica_does():
    router, blocks = Router(16), demand(random_prompt(16)).hashes
    for name in NAMES:
        tell(router, name, "stored", blocks)
    router.forget("a")
    assert [event["hash"] for event in router.events.read()["events"]] == [blocks[0].hex()]
    router.learn("b", {"reset": True, "events": []})
    assert router.events.read()["events"] == []
