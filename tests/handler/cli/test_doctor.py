import json
import shutil
import socket
import subprocess
import sysconfig
from dataclasses import replace

import pytest
import torch
import transformers

from radixserve.engine.core.engine import Engine
from radixserve.engine.runner.memory import HostMemory
from radixserve.engine.runner.platform import choose_platform
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import parse_settings
from radixserve.handler.cli import doctor
from radixserve.handler.cli.doctor_device import examine_compiler, examine_device
from radixserve.handler.cli.doctor_memory import _FRONT_END_BYTES
from radixserve.handler.cli.model_size import ModelSize
from radixserve.kernels.cpu import float12
from radixserve.kernels.cpu.backend import CpuBackend
from tests.handler.servers import BIN, STARTUP_SECONDS, free_ports
from tests.tiny_models import save_tiny_model

GIB = 2**30


def settings_of(model, **values):
    return parse_settings({"model": str(model), "device": "cpu", **values})


def about(subject, findings):
    return next(finding for finding in findings if finding.subject == subject)


def on_host(subject, **values):
    return about(subject, doctor.examine_host([settings_of("none", **values)], free_ports()))


def on_device(subject, model, **values):
    return about(subject, examine_device({"m": settings_of(model, **values)}, has_model=True))


def test_it_goes_on_after_a_failure_and_then_exits_with_1(tiny_model):
    port = free_ports()
    with socket.create_server(("127.0.0.1", port + 2)):
        command = [BIN / "radixserve", "doctor", tiny_model, "--port", str(port), "--set", "device=cpu"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=STARTUP_SECONDS)
    verdicts = {line.split()[1]: line.split()[0] for line in result.stdout.splitlines()}
    assert verdicts == dict.fromkeys(["Java", "Model", "Device", "Memory", "Total", "Kernels"], "ok") | {
        "Ports": "FAIL"
    }
    assert f"port {port + 2}" in result.stdout
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("script", "verdict", "words"),
    [
        ("echo 'java version \"1.8.0_402\"' >&2", "FAIL", "is version 8"),
        ("echo 'Unable to locate a Java Runtime'; exit 1", "FAIL", "Unable to locate"),
        ("echo 'openjdk version \"21\" 2023-09-19' >&2", "ok", "version 21"),
    ],
)
def test_java_is_the_one_that_torchserve_would_run(tmp_path, monkeypatch, script, verdict, words):
    java = tmp_path / "bin/java"
    java.parent.mkdir()
    java.write_text(f"#!/bin/sh\n{script}\n")
    java.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    finding = on_host("Java")
    assert (finding.verdict, "JAVA_HOME" in finding.fix) == (verdict, verdict == "FAIL")
    assert words in finding.text


def test_replicas_need_ray(monkeypatch):
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    assert "`ray` extra" in on_host("Ray", replicas=2).fix


def test_a_bad_key_is_found_and_not_shown(monkeypatch):
    monkeypatch.setenv("RADIXSERVE_API_KEYS", "team:hunter2")
    finding = on_host("Keys")
    assert finding.verdict == "FAIL"
    assert "hunter2" not in str(finding)


def test_sizes_agree_with_a_loaded_engine(tiny_model):
    settings = settings_of(tiny_model, kv_cache_tokens=4096)
    size, stats = ModelSize(settings), Engine(settings).stats()
    platform = choose_platform(settings, size.config)
    assert size.weight_bytes(platform) == pytest.approx(stats["weight_bytes"], rel=0.01)
    assert size.kv_layout(platform).num_bytes(4096) == stats["kv"]["total_pages"] * stats["kv"]["page_bytes"]
    halved = ModelSize(replace(settings, tensor_parallel=2))
    assert halved.kv_layout(platform).num_bytes(4096) == size.kv_layout(platform).num_bytes(4096) / 2
    assert 0.5 < halved.weight_bytes(platform) / size.weight_bytes(platform) < 1


@pytest.mark.parametrize(
    ("available", "values", "verdict", "advice"),
    [
        (2 * GIB, {}, "ok", ""),
        (0.7 * GIB, {}, "FAIL", "quantization=int8"),
        (0.7 * GIB, {"quantization": "int4", "max_model_len": 512}, "ok", ""),
        (2 * GIB, {"replicas": 2, "prefill_replicas": 1}, "FAIL", "fewer replicas"),
        (2 * GIB, {"kv_cache_tokens": 100_000}, "FAIL", "lower kv_cache_tokens"),
        (0.9 * GIB, {}, "warn", "lower max_model_len"),
        (0.9 * GIB, {"max_model_len": 8192}, "FAIL", "lower max_model_len"),
    ],
)
def test_whether_a_model_fits(real_model, monkeypatch, available, values, verdict, advice):
    """It has 257 MiB of weights in 16 bits, and 180 MiB of KV for each context."""
    monkeypatch.setattr(float12, "CPU_FEATURES", set())
    monkeypatch.setattr(HostMemory, "read", lambda: HostMemory(int(available) + _FRONT_END_BYTES))
    finding = on_device("Memory", real_model, **values)
    assert finding.verdict == verdict
    assert advice in finding.fix


@pytest.mark.parametrize(
    ("features", "dtype", "mebibytes"),
    [({"avx512bw"}, "int16", 192), ({"avx512bw"}, "float32", 257), ({"avx2"}, "int16", 257)],
)
def test_weights_count_at_the_width_that_they_are_held_in(
    real_model, monkeypatch, features, dtype, mebibytes
):
    monkeypatch.setattr(float12, "CPU_FEATURES", features)
    size = ModelSize(settings_of(real_model, dtype=dtype))
    platform = choose_platform(size.settings, size.config)
    assert size.weight_bytes(platform) / 2**20 == pytest.approx(mebibytes, abs=1)


def test_converting_weights_in_transformers_counts_toward_the_peak(tiny_model, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=512)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path)
    settings = settings_of(tmp_path)
    size = ModelSize(settings)
    platform = choose_platform(settings, size.config)
    assert size.loading_bytes(platform) == size.weight_bytes(platform) / 2
    assert ModelSize(settings_of(tiny_model)).loading_bytes(platform) == 0


@pytest.mark.parametrize(
    ("features", "dtype", "named"),
    [
        ({"avx2"}, "int16", "AVX2"),
        ({"avx2", "avx512f", "avx512vnni"}, "float32", "AVX-512"),
        ({"avx2", "avx512f", "avx512vnni"}, "int16", "AVX-512 VNNI"),
    ],
)
def test_the_instructions_in_use_are_named(features, dtype, named, monkeypatch):
    monkeypatch.setattr("radixserve.kernels.cpu.compiler.CPU_FEATURES", {"fma", "f16c", *features})
    finding = next(examine_device({"m": settings_of("none", dtype=dtype)}, has_model=False))
    assert finding.text == f"the CPU, multiplying in {dtype} with {named}"


def test_int8_products_pass_in_a_wide_layer_of_many_experts(tmp_path):
    heads = {"hidden_size": 1536, "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
    experts = {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 32}
    model = save_tiny_model(tmp_path, "glm4_moe", **heads, **experts, n_group=1, topk_group=1)
    assert on_device("Kernels", model, dtype="int8", quantization="int8").verdict == "ok"


def test_unusable_models_and_devices_are_findings(tiny_model, tmp_path):
    assert "no such folder" in on_device("Model", tmp_path / "absent").text
    assert "sizes that do are 1, 2" in on_device("Model", tiny_model, tensor_parallel=3).text
    assert on_device("Device", tiny_model, device=f"cuda:{torch.cuda.device_count()}").verdict == "FAIL"
    folder = shutil.copytree(tiny_model, tmp_path / "cut")
    (folder / "model.safetensors").write_text(json.dumps("not weights"))
    assert "can't read" in on_device("Model", folder).text


def test_the_front_door_of_a_cluster_needs_no_device_of_its_own(tiny_model):
    settings = settings_of(tiny_model, ray_address="head:6379", device="cuda", dtype="bfloat16")
    assert [each.verdict for each in examine_device({"m": settings}, has_model=True)] == ["ok", "warn"]
    with pytest.raises(StartupError, match="Ray assigns"):
        settings_of(tiny_model, replicas=2, device="cuda:0")


def test_a_wrong_kernel_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr(CpuBackend, "normalize", lambda _, x, *__: x)
    finding = on_device("Kernels", tiny_model)
    assert (finding.verdict, "RMSNorm" in finding.text) == ("FAIL", True)


def test_several_models_get_equal_caches_and_their_sum_is_judged(real_model, monkeypatch):
    def examine(available, **values):
        monkeypatch.setattr(HostMemory, "read", lambda: HostMemory(int(available)))
        models = dict.fromkeys("abc", settings_of(real_model, colocated_models=3, **values))
        findings = list(examine_device(models, has_model=True))
        return [each for each in findings if each.subject == "Memory"], about("Total", findings)

    each, total = examine(10 * GIB)
    assert [finding.text.partition(": ")[0] for finding in each] == ["a", "b", "c"]
    assert len({finding.text.partition(": ")[2] for finding in each}) == 1
    assert (total.verdict, float(total.text.split()[0])) == ("ok", pytest.approx(7, abs=0.2))
    each, total = examine(10 * GIB, kv_cache_tokens=150_000)  # 3.2 GiB each
    assert [finding.verdict for finding in (*each, total)] == ["ok", "ok", "FAIL", "FAIL"]


def test_a_gpu_needs_a_c_compiler_and_the_headers_of_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    assert "no gcc or clang" in examine_compiler().text
    (tmp_path / "clang").touch(0o755)
    assert "Python.h" in examine_compiler().text
    (tmp_path / "Python.h").touch()
    assert examine_compiler()[:3] == ("ok", "Compiler", str(tmp_path / "clang"))
    monkeypatch.setenv("CC", "icx")
    assert "no icx" in examine_compiler().text
