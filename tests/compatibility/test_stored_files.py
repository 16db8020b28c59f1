"""Drafters and disk caches that release 0.1.0 wrote still open. Its archive is in test_server.py."""

import shutil

import pytest

from radixserve.engine import LLM
from tests.compatibility import released
from tests.compatibility.released import RELEASE, recorded

# Sums differ in their last bits between processors, and rounding to 8 or 16 bits magnifies that.
# Pages whose layers are swapped move a logprob by 0.5 or more.
LOGPROB_TOLERANCE = 0.05


@pytest.fixture(scope="module")
def plain_replies(llama):
    return released.drafted_replies(LLM(llama, device="cpu"))


@pytest.mark.parametrize(("method", "expected"), recorded("drafters").items(), ids=recorded("drafters"))
def test_a_drafter_drafts_as_it_did(llama, plain_replies, method, expected):
    replies = released.drafted_replies(
        LLM(llama, device="cpu", speculative=released.drafter_settings(method))
    )
    assert [reply["token_ids"] for reply in replies] == [reply["token_ids"] for reply in plain_replies]
    assert replies == expected


@pytest.mark.parametrize(("name", "case"), recorded("disk-caches").items(), ids=recorded("disk-caches"))
def test_a_disk_cache_is_restored(llama, tmp_path, name, case):
    cache = shutil.copytree(RELEASE / "disk-caches" / name, tmp_path / "cache")
    model = llama if case["model"] == "llama" else RELEASE / case["model"]
    reply = released.scored_reply(LLM(model, device="cpu", **released.cache_settings(case, cache)))
    logprobs = pytest.approx(case["reply"]["logprobs"], abs=LOGPROB_TOLERANCE)
    assert reply == case["reply"] | {"logprobs": logprobs}
