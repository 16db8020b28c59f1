import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from radixserve.engine import SamplingParams
from radixserve.engine.kv_transfer.disk import DiskTier
from tests.engine.helpers import (
    drain,
    generate,
    gpu_style_platform,
    make_engine,
    random_prompt,
    run,
    submit,
    triton_platform,
)
from tests.tiny_models import save_tiny_model

PROMPT = random_prompt(200)
PARAMS = SamplingParams(max_tokens=8, seed=1, logprobs=2, ignore_eos=True)


def ask(engine, prompt=PROMPT, cache_salt=None, params=PARAMS):
    (completion,) = run(engine, [(prompt, params)], cache_salt)
    engine.connector.flush()
    return completion


def entries(folder):
    return sorted(folder.glob("v1/*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def expected(tiny_model):
    return ask(make_engine(tiny_model)).choices


@pytest.fixture
def on_disk(tiny_model, tmp_path):
    def start(model=tiny_model, platform=None, offload=(), **settings):
        return make_engine(
            model, platform, offload={"disk_path": tmp_path / "kv", **dict(offload)}, **settings
        )

    return start


@pytest.mark.parametrize("platform", [lambda: None, gpu_style_platform], ids=["plain", "overlapped"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mistral"])
def test_replies_are_identical_computed_from_the_host_and_from_disk(tmp_path, on_disk, model_type, platform):
    model = save_tiny_model(tmp_path / "model", model_type, head_dim=16, sliding_window=24)
    computed = ask(on_disk(model, platform()))

    restarted = on_disk(model, platform())
    from_disk = ask(restarted)
    assert (from_disk.choices, from_disk.usage.cached_tokens) == (computed.choices, 192)
    assert restarted.stats()["tiers"]["disk"]["hits"] > 0
    assert ask(restarted, cache_salt="other").usage.cached_tokens == 0

    small = make_engine(model, platform(), kv_cache_tokens=256, offload={"host_bytes": 2**20})
    ask(small)
    for seed in (1, 2):
        ask(small, random_prompt(240, seed))
    from_host = ask(small)
    assert (from_host.choices, from_host.usage.cached_tokens) == (computed.choices, 192)
    tiers = small.stats()["tiers"]
    assert min(tiers["host"]["hits"], tiers["host"]["bytes"], tiers["device"]["evictions"]) > 0


@pytest.mark.parametrize("tier", ["host_bytes", "disk_path"])
def test_restoring_past_a_window_leaves_the_pools_shared_pages_alone(tmp_path, tier):
    windows = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    model = save_tiny_model(tmp_path / "model", "qwen2", **windows)
    engine = make_engine(model, kv_cache_tokens=2048, offload={tier: tmp_path if "path" in tier else 10**8})
    long = random_prompt(300)
    expected = ask(engine, long).choices
    for round_ in range(3):
        for seed in range(24):
            for question in (7, 8):
                generate(engine, [*random_prompt(96, 1 + 24 * round_ + seed), question], max_tokens=4)
        completion = ask(engine, long)
        assert (completion.choices, completion.usage.cached_tokens) == (expected, 288)


def test_a_disk_cache_whose_folder_is_deleted_fills_again(tmp_path, on_disk, expected):
    engine = on_disk()
    ask(engine, random_prompt(50, seed=1))
    shutil.rmtree(tmp_path / "kv")
    ask(engine)
    disk = engine.stats()["tiers"]["disk"]
    assert disk["enabled"]
    assert disk["bytes"] == sum(path.stat().st_size for path in entries(tmp_path / "kv"))
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "kv").rglob("*"))
    restored = ask(on_disk())
    assert (restored.choices, restored.usage.cached_tokens) == (expected, 192)


def test_pages_of_the_triton_back_end_survive_too_and_stay_apart(on_disk, ordered_dots):
    ask(on_disk(kv_dtype="float32"), PROMPT[:20])
    computed, restored = (
        ask(on_disk(platform=triton_platform()), PROMPT[:20], params=replace(PARAMS, max_tokens=2))
        for _ in range(2)
    )
    assert (computed.usage.cached_tokens, restored.usage.cached_tokens) == (0, 16)
    assert restored.choices == computed.choices


def test_a_crowd_in_a_small_pool_with_small_tiers_gets_exact_replies(tiny_model, on_disk, monkeypatch):
    monkeypatch.setattr("radixserve.engine.kv_transfer.restorer._MAX_ROUND_BYTES", 3 * 4096)
    params = replace(PARAMS, max_tokens=40)
    jobs = [(random_prompt(100, i % 5) + random_prompt(9, i), params) for i in range(30)]
    expected = [each.choices for each in run(make_engine(tiny_model), jobs)]
    engine = on_disk(kv_cache_tokens=272, offload={"host_bytes": 20 * 4096, "disk_bytes": 60 * 4096})
    assert [each.choices for each in run(engine, jobs)] == expected
    engine.connector.flush()
    tiers = engine.stats()["tiers"]
    assert all(0 < tier["bytes"] <= tier["capacity_bytes"] and tier["evictions"] for tier in tiers.values())
    assert tiers["host"]["hits"] + tiers["disk"]["hits"] > 0


def test_a_burst_restores_once_while_other_streams_go_on(on_disk, monkeypatch):
    ask(on_disk())
    engine, may_read, load = on_disk(), threading.Event(), DiskTier._load
    monkeypatch.setattr(DiskTier, "_load", lambda *arguments: may_read.wait(30) and load(*arguments))
    waiting = dict(submit(engine, [*PROMPT, 5 + i], PARAMS) for i in range(4))
    neighbour, _ = submit(engine, [5, 6], PARAMS)
    assert {output.request_id for _ in range(8) for output in engine.step()} == {neighbour}
    may_read.set()
    drain(engine, waiting)
    assert engine.stats()["tiers"]["disk"]["hits"] == 12
    assert all(each.usage.cached_tokens >= 192 for each in waiting.values())


def test_restores_for_cancelled_requests_hold_nobody_up(on_disk):
    large, small, first = [random_prompt(480, seed) for seed in (1, 2)], random_prompt(40), on_disk()
    for prompt in (*large, small):
        ask(first, prompt)
    engine = on_disk(kv_cache_tokens=512)
    cancelled = [submit(engine, prompt, PARAMS)[0] for prompt in large]
    submit(engine, random_prompt(60, 9), replace(PARAMS, max_tokens=400))
    engine.step()
    for request_id in cancelled:
        engine.cancel(request_id)
    engine.connector.restorer._reader.submit(int).result()
    request_id, _ = submit(engine, small, PARAMS)
    engine.step()
    engine.connector.restorer._reader.submit(int).result()
    assert request_id in {output.request_id for output in engine.step()}


@pytest.mark.parametrize("fault", ["flipped bit", "truncated", "empty", "another block", "newer version"])
def test_a_bad_entry_is_a_miss_and_a_log_line(tmp_path, on_disk, expected, caplog, fault):
    ask(on_disk())
    files = entries(tmp_path / "kv")
    content = files[5].read_bytes()
    files[5].write_bytes(
        {
            "flipped bit": content[:999] + bytes([content[999] ^ 1]) + content[1000:],
            "truncated": content[:-1],
            "empty": b"",
            "another block": files[6].read_bytes(),
            "newer version": content[:8] + b"\2" + content[9:],
        }[fault]
    )
    completion = ask(on_disk())
    assert (completion.choices, completion.usage.cached_tokens) == (expected, 5 * 16)
    assert f"Ignoring the disk cache's entry {files[5]}" in caplog.text
    assert files[5].read_bytes() == content


def test_entries_are_bound_to_the_weights_and_settings_but_not_to_the_models_path(tmp_path, on_disk, caplog):
    ask(on_disk())
    originals = entries(tmp_path / "kv")
    assert ask(on_disk(save_tiny_model(tmp_path / "copy"))).usage.cached_tokens == 192
    for settings in ({"quantization": "int8"}, {"kv_dtype": "bfloat16"}, {"page_size": 32}):
        assert ask(on_disk(**settings)).usage.cached_tokens == 0

    folders = set((tmp_path / "kv" / "v1").iterdir())
    other = on_disk(save_tiny_model(tmp_path / "other", seed=1))
    (folder,) = set((tmp_path / "kv" / "v1").iterdir()) - folders
    for path in originals:
        (folder / path.name).write_bytes(path.read_bytes())
    assert ask(other).usage.cached_tokens == 0
    assert "its model fingerprint is wrong" in caplog.text


def test_two_servers_share_a_private_folder_and_its_limit(tmp_path, on_disk, expected):
    first, second = (on_disk(offload={"disk_bytes": 40 * 4176}) for _ in range(2))
    ask(first)
    shared = ask(second)
    assert (shared.choices, shared.usage.cached_tokens) == (expected, 192)
    for seed in range(1, 9):
        ask((first, second)[seed % 2], random_prompt(100, seed))
        ask(first)  # served from the device, which must keep it fresh on disk
        assert len(entries(tmp_path / "kv")) <= 40 * (1 + 2 / 16)
    assert ask(on_disk()).usage.cached_tokens == 192
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "kv").rglob("*"))


def test_a_full_or_unwritable_disk_turns_the_tier_off(tmp_path, on_disk, expected, caplog, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    engine = on_disk()
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.replace", full)
        assert ask(engine).choices == ask(engine).choices == expected
    assert not engine.stats()["tiers"]["disk"]["enabled"]
    assert caplog.text.count("turned off: [Errno 28]") == 1
    assert not any(path.suffix in (".kv", ".partial") for path in (tmp_path / "kv").glob("v1/*/*"))

    (tmp_path / "file").touch()
    assert ask(on_disk(offload={"disk_path": tmp_path / "file" / "kv"})).choices == expected
    assert "Not a directory" in caplog.text


def test_a_process_killed_in_the_middle_of_a_write_leaves_a_usable_cache(
    tiny_model, tmp_path, on_disk, expected
):
    program = f"""
import itertools, os, signal
from radixserve.engine import LLM, SamplingParams

class Dying:
    writes = itertools.count()
    def __init__(self, descriptor, mode): self.descriptor = descriptor
    def __enter__(self): return self
    def __exit__(self, *_): os.close(self.descriptor)
    def write(self, data):
        if next(self.writes) == 2 * 7 + 1:
            os.write(self.descriptor, data[:1000])
            os.kill(os.getpid(), signal.SIGKILL)
        os.write(self.descriptor, data)

llm = LLM({tiny_model!r}, device="cpu", offload={{"disk_path": {str(tmp_path / "kv")!r}}})
os.fdopen = Dying
llm.generate({PROMPT}, SamplingParams(max_tokens=1), progress=False)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGKILL
    (partial,) = (tmp_path / "kv").glob("v1/*/*.partial")
    os.utime(partial, (0, 0))
    completion = ask(on_disk())
    assert (completion.choices, completion.usage.cached_tokens) == (expected, 7 * 16)
    assert not partial.exists()


def test_a_reader_of_the_event_log_knows_what_each_tier_holds(tmp_path, on_disk):
    engine = on_disk(kv_cache_tokens=128, offload={"host_bytes": 6 * 4096, "disk_bytes": 20 * 4176})
    held, cursor = set(), None
    for seed in range(6):
        ask(engine, random_prompt(100, seed))
        page = json.loads(json.dumps(engine.cache_events(cursor)))
        assert page["reset"] == (cursor is None)
        cursor = page["cursor"]
        for event in page["events"]:
            (held.add if event["change"] == "stored" else held.remove)((event["tier"], event["hash"]))
        by_tier = {
            tier: {block for where, block in held if where == tier} for tier in ("device", "host", "disk")
        }
        assert by_tier["device"] == {block.hex() for block in engine.scheduler.cache.index.holders}
        assert by_tier["disk"] == {path.name[:32] for path in entries(tmp_path / "kv")}
    assert len(by_tier["host"]) == 6


def test_blocks_are_written_without_a_further_step_even_for_a_cancelled_request(tmp_path, on_disk):
    engine = on_disk(max_batch_tokens=64)
    request_id, _ = submit(engine, PROMPT, PARAMS)
    engine.step()
    engine.cancel(request_id)
    engine.connector.tiers[0].flush()
    assert len(entries(tmp_path / "kv")) == 4
    assert generate(on_disk(), PROMPT).usage.cached_tokens == 64
