"""`stallscope roofline`, and its Python API."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from models.checkpoints import CONFIGS, TINY, write_model

from stallscope import InputError, roofline
from support import stallscope, stallscope_json


def test_json_has_the_contracts_keys():
    options = ("--bandwidth-gbs", 1000, "--batch", 8, "--context", 1000, "--out", "o", "--no-html")
    result = stallscope_json("roofline", write_model(CONFIGS["qwen3-8b"]), *options)
    assert result["parameters"] == 8_190_735_360
    assert result["weight_bytes_per_step"] == 2 * (8_190_735_360 - 151_936 * 4096)
    assert result["floor_ms"] == pytest.approx(15.1368 + 8 * 0.147456, rel=1e-5)
    assert (result["peaks"]["bandwidth_source"], result["bound"]) == ("given", None)
    assert json.loads(Path("o/roofline.json").read_text()) == result


def test_names_stay_text_in_the_terminal():
    folder = write_model(CONFIGS["gpt-oss-20b"], folder="[red]\x1b[2J")
    shown = stallscope("roofline", folder, "--device", "NVIDIA H200", "--batch", 8).stdout
    assert shown.startswith("[red]\\x1b[2J (gpt_oss, from its config alone)")
    assert "21.0 of 32" in shown and "1.90 ms a step, bound by memory bandwidth" in shown


def test_bad_input_has_status_2():
    done = stallscope("roofline", "./nothing", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no such file or folder" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"bandwidth_gbs": x}, "--bandwidth-gbs") for x in (0, -1, math.nan, math.inf)),
        ({"tflops": 0}, "--tflops"),
        ({"batch": 0}, "--batch"),
        ({"context": -1}, "--context"),
        ({"tensor_parallel": 3}, "divide the 4 attention heads"),
        ({"pipeline_parallel": 3}, "at most the 2 layers"),
        ({"kv_dtype": "int3"}, "--kv-dtype"),
        ({"device": "a100 pcie"}, "choose from A100 PCIe 40GB, A100 PCIe 80GB$"),
        ({"memory_gib": 0}, "--memory-gib"),
        ({"device": "abacus"}, "not in the table"),
        ({"device": "cpu", "bandwidth_gbs": 1}, "measures the bandwidth"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        roofline(write_model(TINY), **options)


def test_types_change_the_bytes():
    folder = write_model(TINY | {"torch_dtype": "float32"})
    stored = roofline(folder, device="T4", context=10)
    served = roofline(folder, device="T4", context=10, dtype="float16", kv_dtype="fp8")
    assert stored.weight_bytes_per_step == 2 * served.weight_bytes_per_step
    assert stored.bytes_per_step.kv == 4 * served.bytes_per_step.kv
    assert "--dtype" in stored.warnings[-1]


def test_fp8_weights_get_the_fp8_peak():
    assert roofline(write_model(CONFIGS["deepseek-v3"]), device="H200").peaks.tflops == 1979


@pytest.mark.parametrize(
    ("kind", "device", "tflops"),
    [
        ("float", "RTX 4090", 330.3),
        ("int", "RTX 4090", 660.6),
        ("float", "RTX 5090", 419),
        ("mx", "RTX 5090", 838),
        ("float", "A100 SXM4 80GB", 312),
        ("float", "L40S", 733),
    ],
)
def test_8_bit_types_have_their_own_peaks(kind, device, tflops):
    values = {"num_bits": 8, "type": kind} | (
        {"type": "float", "group_size": 32} if kind == "mx" else {}
    )
    groups = {"all": {"weights": values, "input_activations": values, "targets": ["Linear"]}}
    stated = {"quant_method": "compressed-tensors", "config_groups": groups}
    result = roofline(write_model(TINY | {"quantization_config": stated}), device=device)
    assert result.peaks.tflops == pytest.approx(tflops)


@pytest.mark.parametrize(("name", "gbs"), [("H100", 3350), ("H200", 4800)])
def test_a_name_without_a_form_is_the_sxm_module_and_says_so(name, gbs):
    folder = write_model(TINY)
    bare, whole = (roofline(folder, device=device) for device in (name, f"{name} SXM"))
    assert bare.peaks == whole.peaks and bare.peaks.bandwidth_gbs == gbs
    assert f"{name} NVL" in bare.warnings[0] and bare.warnings[1:] == whole.warnings


@pytest.mark.parametrize(
    ("name", "gbs", "source"), [("NVIDIA H200", 4800, "table"), ("NVIDIA X1", 123, "nvml")]
)
def test_the_local_gpu_is_the_default(monkeypatch, name, gbs, source):
    gpus = SimpleNamespace(names=(name, name), bytes_per_s=123e9)
    monkeypatch.setattr("stallscope.observe.gpus.local_gpus", lambda: gpus)
    peaks = roofline(write_model(TINY)).peaks
    assert (peaks.bandwidth_gbs, peaks.bandwidth_source) == (gbs, source)


def test_without_a_gpu_the_memory_is_measured(monkeypatch):
    monkeypatch.setattr("stallscope.observe.gpus.local_gpus", lambda: None)
    peaks = roofline(write_model(TINY)).peaks
    assert peaks.bandwidth_source == "measured" and 0.1 < peaks.bandwidth_gbs < 5000


@pytest.mark.needs("gpu")
def test_a_gpus_measured_bandwidth_is_near_its_peak():
    stated, measured = (roofline(write_model(TINY), device=x).peaks for x in (None, "cuda"))
    assert 0.7 < measured.bandwidth_gbs / stated.bandwidth_gbs < 1
