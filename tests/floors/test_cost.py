import random

import pytest
from models.checkpoints import published
from msgspec.structs import replace

from stallscope.floors.cost import (
    Step,
    active_parameters,
    distinct_experts,
    step_cost,
    step_floor,
)
from stallscope.floors.devices import find_device
from stallscope.run.model import Attention


@pytest.mark.parametrize(
    ("name", "context", "split", "kv_bytes"),
    [
        ("llama-3-8b", 1, 1, 128 * 1024),
        ("llama-3-8b", 1, 8, 128 * 1024),
        ("llama-3-8b", 1, 16, 256 * 1024),
        ("deepseek-v3", 1, 1, 61 * 576 * 2),
        ("deepseek-v3", 1, 8, 8 * 61 * 576 * 2),
        ("gpt-oss-20b", 100, 1, 24 * 100 * 2048),
        ("gpt-oss-20b", 1000, 1, 12 * (1000 + 128) * 2048),
    ],
)
def test_kv_bytes_follow_heads_windows_and_splits(name, context, split, kv_bytes):
    step = Step(context_tokens=context, tensor_parallel=split)
    assert step_cost(published(name), step).traffic.kv == kv_bytes


def test_a_token_uses_the_published_part_of_a_mixture():
    assert active_parameters(published("deepseek-v3")) + 129_280 * 7168 == 37_552_282_624
    traffic = step_cost(published("gpt-oss-20b"), Step()).traffic
    assert traffic.scales == 24 * 4 * 3 * 2880 * 2880 // 32
    assert traffic.weights == pytest.approx(3.71e9, rel=0.002)


def test_distinct_experts_are_those_of_random_routing():
    experts, draw = published("qwen3-30b-a3b").experts, random.Random(0)
    counts = [len({e for _ in range(16) for e in draw.sample(range(128), 8)}) for _ in range(500)]
    assert distinct_experts(experts, 16) == pytest.approx(sum(counts) / 500, rel=0.01)
    assert (distinct_experts(experts, 1), distinct_experts(experts, 10**6)) == (8, 128)


def test_only_a_tensor_split_shortens_a_step():
    model = published("qwen3-8b")
    alone, staged, split = (
        step_floor(step_cost(model, step), 1e12).seconds
        for step in (Step(), Step(pipeline_parallel=4), Step(tensor_parallel=4))
    )
    assert alone == staged == 4 * split == pytest.approx(0.015137, rel=1e-4)


@pytest.mark.parametrize(
    ("step", "bound"),
    [
        (Step(sequences=64), "memory-bandwidth"),
        (Step(sequences=512), "compute"),
        (Step(sequences=512, context_tokens=4096), "memory-bandwidth"),
        (Step(sequences=0, prefill_tokens=2048), "compute"),
    ],
)
def test_the_bound_follows_the_step(step, bound):
    device, cost = find_device("H100 SXM"), step_cost(published("qwen3-8b"), step)
    assert step_floor(cost, device.bytes_per_s, device.flops_per_s).bound == bound


def test_a_prompt_goes_through_the_output_layer_once():
    cost = step_cost(published("qwen3-8b"), Step(sequences=0, prefill_tokens=100))
    assert cost.operations.dense == 2 * (100 * 6_946_075_648 + 151_936 * 4096)


@pytest.mark.parametrize(
    ("window", "chunked", "seen"),
    [(None, False, lambda n: n), (8, False, lambda n: min(n, 8)), (8, True, lambda n: n % 8 or 8)],
)
def test_a_prefill_attends_as_its_tokens_would_one_by_one(window, chunked, seen):
    head = Attention(layers=1, heads=1, kv_heads=1, key_width=1, value_width=1)
    attention = replace(head, window_tokens=window, chunked=chunked)
    model = replace(published("gpt2"), attention=(attention,))
    cost = step_cost(model, Step(sequences=0, prefilled_tokens=5, prefill_tokens=30))
    assert cost.operations.attention == 4 * sum(map(seen, range(6, 36)))


def test_latent_attention_decodes_on_the_cached_vector():
    cost = step_cost(published("deepseek-v3"), Step(context_tokens=1))
    assert cost.operations.attention == 2 * 61 * 128 * (576 + 512)


@pytest.mark.parametrize(
    ("name", "gbs"),
    [
        ("NVIDIA H100 80GB HBM3", 3350),
        ("NVIDIA H100 PCIe", 2039),
        ("NVIDIA H200", 4800),
        ("NVIDIA B200", 8000),
        ("Tesla V100-DGXS-32GB", 900),
        ("NVIDIA A100-SXM4-40GB", 1555),
        ("NVIDIA A100 80GB PCIe", 1935),
        ("AMD Instinct MI300X", 5300),
        ("NVIDIA RTX 6000 Ada Generation", 960),
        ("NVIDIA GeForce RTX 3090", 936),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA B300 SXM6 AC", 7700),
        ("NVIDIA GB300", 8000),
        ("NVIDIA GB10", 273),
        ("NVIDIA H20-3e", 4800),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 1597),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 1792),
        ("AMD Instinct MI350X", 8000),
        ("NVIDIA H100", None),
        ("NVIDIA A100", None),
        ("AMD Radeon Graphics", None),
        ("", None),
    ],
)
def test_devices_are_found_by_their_whole_names(name, gbs):
    device = find_device(name)
    assert (device and device.bytes_per_s / 1e9) == gbs
