"""The archive that release 0.1.0 wrote is served, with that release's routes, fields and metrics."""

from tests.compatibility.released import DRAFTED_PROMPTS, WARM_PROMPT, recorded


def complete(server, prompt, **fields):
    status, reply = server.call("completions", {"prompt": prompt, "temperature": 0, **fields})
    assert status == 200, reply
    return reply


def test_the_archives_model_and_drafter_reply_as_they_did(server):
    expected = recorded("drafters")["eagle"][0]
    reply = complete(server, DRAFTED_PROMPTS[0], max_tokens=len(expected["token_ids"]), ignore_eos=True)
    _, text = server.call("detokenize", {"tokens": expected["token_ids"], "skip_special_tokens": True})
    assert reply["choices"][0]["text"] == text["prompt"]
    drafts = reply["usage"]["completion_tokens_details"]
    assert drafts["accepted_prediction_tokens"] == expected["accepted"]
    assert drafts["rejected_prediction_tokens"] == expected["rejected"]


def test_the_archives_warm_prompt_is_cached(server):
    usage = complete(server, WARM_PROMPT, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 2 > 0
