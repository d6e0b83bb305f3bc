"""A model gets a speed only where it fits."""

import json
from pathlib import Path

import pytest
from models.checkpoints import CONFIGS, write_model
from report.test_agreement import Parsed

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
    for text in (stallscope(*command).stdout, Parsed(Path("o/report.html").read_text()).text):
        assert "does not fit" in text and "--tensor-parallel 4" in text and "tokens/s" not in text


@pytest.mark.parametrize(
    ("name", "devices"), [("qwen3-32b-awq", 1), ("llama-4-scout", 4), ("kimi-k2.5", 32)]
)
def test_the_least_devices_do_not_depend_on_the_split_that_is_given(name, devices):
    folder = write_model(LARGE[name])
    alone = stallscope_json("roofline", folder, "--device", "H100")
    assert (alone["fits"], alone["least_devices"]) == (devices == 1, devices)
    assert (alone["kv_room"]["bytes"] > 0) == (alone["realistic_ms"] is not None) == alone["fits"]
    split = roofline(folder, device="H100", tensor_parallel=8, pipeline_parallel=5)
    assert (split.fits, split.least_devices) == (True, devices)


def test_the_room_for_the_cache_is_what_the_weights_and_the_engine_leave():
    folder = write_model(CONFIGS["qwen3-8b"])
    left = int(0.9 * 80 * 2**30) - WEIGHT_BYTES
    room = roofline(folder, device="H100", batch=3, context=8192).kv_room
    assert (room.bytes, room.tokens) == (left, left // TOKEN_BYTES)
    assert room.sequences == room.tokens // 8192
    assert roofline(folder, device="H100").kv_room.sequences is None
    tight, unknown = roofline(folder, device="T4"), roofline(folder, bandwidth_gbs=100)
    assert (tight.fits, tight.least_devices, tight.kv_room.tokens) == (True, 1, 0)
    assert (unknown.fits, unknown.least_devices, unknown.kv_room) == (None, None, None)


@pytest.mark.parametrize("name", ["gemma-3-4b", "qwen3-next-80b"])
def test_windows_and_states_count_in_the_sequences_that_have_room(name):
    folder = write_model(CONFIGS[name])
    one = roofline(folder, device="H200", tensor_parallel=2, context=20_000)
    assert one.kv_room.sequences == one.kv_room.bytes // one.memory.cache_bytes > 0
