"""What the tests share with the scripts that recorded release 0.1.0. It uses only the public API."""

import json
import shutil
import zipfile
from contextlib import contextmanager
from pathlib import Path

from radixserve.engine import SamplingParams
from tests.handler.servers import STARTUP_SECONDS, plain_torchserve, wait_for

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


@contextmanager
def serving_archive(folder):
    (folder / "model_store").mkdir()
    shutil.copy(ARCHIVE, folder / "model_store")
    with plain_torchserve(folder, ARCHIVE.name) as reach:
        server, log = reach(ARCHIVE.stem), folder / "log"

        def has_failed():
            return "Load model failed" in log.read_text()

        # TorchServe would hold every request while it starts one failing worker after another.
        wait_for(lambda: has_failed() or "radixserve_" in server.metrics_text(), STARTUP_SECONDS)
        assert not has_failed(), log.read_text()
        yield server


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


def drafter_settings(method):
    """An adaptive drafter goes by the clock, so its counts would vary."""
    return {"method": method, "model": str(RELEASE / "drafters" / method), "adaptive": False}


def cache_settings(case, disk_path):
    settings = {**case["settings"], "offload.disk_path": str(disk_path)}
    if method := settings.get("speculative.method"):
        settings["speculative.model"] = str(RELEASE / "drafters" / method)
    return settings
