"""What the tests share with the scripts that recorded release 0.1.0. It uses only the public API."""

import json
import zipfile
from pathlib import Path

from radixserve.engine import SamplingParams

RELEASE = Path(__file__).with_name("0.1.0")
ARCHIVE = RELEASE / "tiny.mar"

PROMPT = "The quick brown fox jumps over the lazy dog, and rests."  # three pages and a half
WARM_PROMPT = "A prompt that travels inside the archive."
DRAFTED_PROMPTS = [PROMPT, "user: Why is the sky blue?", "1, 2, 3"]


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text("utf-8"))


def unpack_llama(folder):
    """The archive holds the only copy of the Llama."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    return folder


def greedy(llm, prompt, **params):
    params = SamplingParams(temperature=0, ignore_eos=True, **params)
    (completion,) = llm.generate(prompt, params, progress=False)
    assert completion.error is None
    return completion


def scored_reply(llm):
    completion = greedy(llm, PROMPT, max_tokens=6, logprobs=0)
    return {
        "cached_tokens": completion.usage.cached_tokens,
        "token_ids": completion.token_ids,
        "logprobs": [entry.logprob for entry in completion.choices[0].logprobs],
    }


def drafted_replies(llm):
    return [
        {
            "token_ids": completion.token_ids,
            "accepted": completion.usage.accepted_draft_tokens,
            "rejected": completion.usage.rejected_draft_tokens,
        }
        for completion in (greedy(llm, prompt, max_tokens=24) for prompt in DRAFTED_PROMPTS)
    ]


def drafter_settings(method, folder=None):
    """An adaptive drafter goes by the clock, so its counts would vary."""
    return {"method": method, "model": str(folder or RELEASE / "drafters" / method), "adaptive": False}


def cache_settings(case, disk_path):
    settings = {**case["settings"], "offload.disk_path": str(disk_path)}
    if method := settings.get("speculative.method"):
        settings["speculative.model"] = str(RELEASE / "drafters" / method)
    return settings
