"""Drafters and disk caches that release 0.1.0 wrote still open. Its archive is in test_server.py."""

import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from radixserve.engine import LLM, StartupError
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
    if method == "eagle":  # which tree is searched isn't stored, but a misread head would be accepted less
        assert sum(reply["accepted"] for reply in replies) >= sum(reply["accepted"] for reply in expected)
    else:
        assert replies == expected


@pytest.mark.parametrize("method", recorded("drafters"))
def test_every_tensor_of_a_drafter_is_read(llama, tmp_path, method):
    """A small tensor hardly changes the drafts, but a loader that passed over it would miss a wrong shape."""
    head = shutil.copytree(RELEASE / "drafters" / method, tmp_path / "head")
    (stored,) = (RELEASE / "drafters" / method).glob("*.safetensors")
    tensors = load_file(stored)
    for name in tensors.keys() - {"d2t", "t2d"}:  # they map nothing where a head has the whole vocabulary
        save_file(tensors | {name: tensors[name][1:].clone()}, head / stored.name)
        with pytest.raises(StartupError, match=re.escape(name)):
            LLM(llama, device="cpu", speculative={"method": method, "model": str(head)})


@pytest.mark.parametrize(("name", "case"), recorded("disk-caches").items(), ids=recorded("disk-caches"))
def test_a_disk_cache_is_restored(llama, tmp_path, name, case):
    cache = shutil.copytree(RELEASE / "disk-caches" / name, tmp_path / "cache")
    model = llama if case["model"] == "llama" else RELEASE / case["model"]
    reply = released.scored_reply(LLM(model, device="cpu", **released.cache_settings(case, cache)))
    logprobs = pytest.approx(case["reply"]["logprobs"], abs=LOGPROB_TOLERANCE)
    assert reply == case["reply"] | {"logprobs": logprobs}
