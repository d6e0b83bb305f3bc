"""A model gets a speed only where it fits."""

import json
from pathlib import Path

import pytest
from models.checkpoints import CONFIGS, write_model

from stallscope import roofline
from stallscope.observe import bandwidth, capacity
from support import stallscope, stallscope_json, warns

LARGE = json.loads(Path(__file__).with_name("large.json").read_text())
# Of qwen3-8b: two bytes a parameter, and 36 layers of 8 keys and values of 128.
WEIGHT_BYTES, TOKEN_BYTES = 2 * 8_190_735_360, 2 * 36 * 8 * 2 * 128


@pytest.mark.parametrize("name", LARGE)
def test_the_split_and_the_devices_that_are_offered_do_fit(name):
    folder = write_model(LARGE[name])
    result = roofline(folder, device="H100 SXM")
    assert result.memory.fits == (name in ("glm-4.7-flash", "qwen3-32b-awq"))
    assert (result.floor_ms is None) == (result.max_tokens_per_s is None) != result.memory.fits
    if others := result.memory.would_fit:
        tensor, stages = others.split
        assert roofline(
            folder, device="H100 SXM", tensor_parallel=tensor, pipeline_parallel=stages
        ).floor_ms
        assert all(roofline(folder, device=device).floor_ms for device in others.devices)


def test_the_cache_counts_and_the_largest_batch_and_context_are_named():
    result = roofline(write_model(CONFIGS["qwen3-8b"]), device="L4", batch=16, context=8192)
    memory, tokens = result.memory, (0.9 * 24 * 2**30 - WEIGHT_BYTES) / TOKEN_BYTES
    assert (memory.weight_bytes, memory.cache_bytes) == (WEIGHT_BYTES, 16 * 8192 * TOKEN_BYTES)
    assert (memory.fits, memory.would_fit.split) == (False, (2, 1))
    assert (memory.would_fit.batch, memory.would_fit.context_tokens) == (
        tokens // 8192,
        tokens // 16,
    )


def test_each_device_of_a_split_holds_its_share_but_all_of_a_latent_cache():
    def held(name, **split):
        return roofline(
            write_model(CONFIGS[name], folder=name), device="T4", context=99, **split
        ).memory

    assert held("qwen3-8b", tensor_parallel=2, pipeline_parallel=2).weight_bytes == WEIGHT_BYTES / 4
    assert held("qwen3-8b", tensor_parallel=16).cache_bytes == 99 * TOKEN_BYTES / 8
    assert held("deepseek-v3", tensor_parallel=8).cache_bytes == held("deepseek-v3").cache_bytes


def test_a_tight_or_unknown_fit_is_said():
    folder = write_model(CONFIGS["qwen3-8b"])
    assert warns(roofline(folder, device="T4"), "fills 95%")
    assert warns(roofline(folder, bandwidth_gbs=100), "was not checked")
    assert roofline(folder, bandwidth_gbs=100, memory_gib=12).memory.would_fit.weight_bits == 8
    assert roofline(folder, device="T4", dtype="float32").memory.weight_bytes == 2 * WEIGHT_BYTES


def test_the_hosts_memory_is_a_limit_too(monkeypatch):
    monkeypatch.setattr(bandwidth, "measure_cpu", lambda: ("this host", 1e10))
    config = LARGE["kimi-k2.5"]
    result = roofline(write_model(config), device="cpu", batch=10**6, context=10**6)
    assert (result.floor_ms, result.memory.capacity_bytes) == (None, capacity.host_bytes())


def test_the_command_gives_no_speed_anywhere():
    command = "roofline", write_model(LARGE["llama-4-scout"]), "--device", "H100"
    assert stallscope_json(*command, "--out", "o")["max_tokens_per_s"] is None
    for text in (stallscope(*command).stdout, Path("o/report.html").read_text()):
        assert "does not fit" in text and "--tensor-parallel 4" in text and "tokens/s" not in text
