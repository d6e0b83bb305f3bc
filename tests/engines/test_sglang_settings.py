"""`INFO` is part of what a real SGLang 1.0.1 answered, but for the device and the key."""

import json

import pytest

from stallscope.engines.knobs import Feature
from stallscope.engines.serving import Invocation, ServedModel
from stallscope.engines.sglang import ENGINE
from stallscope.experiments.commands import apply_change
from stallscope.run.manifest import Server
from stallscope.timeline.sources.estimates import runs_eagerly

COMMAND = "--model-path hf --api-key hush --dtype float32 --max-running-requests 4"
INFO = {
    "version": "1.0.1",
    "model_path": "hf",
    "device": "cuda",
    "dtype": "float32",
    "quantization": None,
    "kv_cache_dtype": "auto",
    "json_model_override_args": "{}",
    "speculative_algorithm": None,
    "tp_size": 1,
    "page_size": 1,
    "mem_fraction_static": 0.846,
    "max_total_num_tokens": 5760,
    "disable_cuda_graph": False,
    "disable_decode_cuda_graph": False,
    "cuda_graph_config": {"decode": {"backend": "disabled"}, "prefill": {"backend": "disabled"}},
    "launch_command": COMMAND,
    "internal_states": [
        {
            "effective_max_running_requests_per_dp": 4,
            "memory_usage": {"weight": 0.509, "kvcache": 0.247},
        }
    ],
}


def answering(**changes):
    return lambda path: json.dumps(INFO | changes).encode()


def described(**changes):
    return ENGINE.describe(Server("http://h", "sglang", "m"), answering(**changes))


def test_flags_are_known_from_afar_and_the_key_is_not_kept():
    server = described()
    assert (server.slots, server.settings["kv_tokens"]) == (4, "5760")
    assert server.settings["dtype"] == "float32" and "hush" not in repr(server)


@pytest.mark.parametrize(
    ("flags", "fell_back"),
    [
        ("", True),
        ("--disable-decode-cuda-graph", False),
        ("--cuda-graph-backend-decode disabled", False),
    ],
)
def test_graphs_are_off_by_their_config_and_the_remedy_undoes_what_was_asked(flags, fell_back):
    command = f"{COMMAND} {flags}"
    (graphs,) = ENGINE.in_effect([], "m", answering(launch_command=command))
    assert (graphs.in_effect, graphs.fell_back) == ("none", fell_back)
    assert runs_eagerly(Server("http://h", "sglang", "m", in_effect=(graphs,))) != fell_back
    (fix,) = (s.change for s in ENGINE.knobs.switches if s.feature is Feature.CUDA_GRAPHS)
    assert apply_change(["sglang", *command.split()], fix) == ("sglang", *COMMAND.split())


def test_a_cpu_has_no_graphs_to_miss():
    assert not list(ENGINE.in_effect([], "m", answering(device="cpu")))


@pytest.mark.parametrize(
    ("flags", "static", "change"),
    [
        ("--max-total-tokens 5760", 0.846, ("--max-total-tokens", "11520")),
        ("--max-total-tokens 999999", 0.3, ("--mem-fraction-static", "0.4")),
        ("", 0.846, ("--mem-fraction-static", "0.93")),
        ("", 0.95, None),
    ],
)
def test_the_cache_grows_by_whichever_setting_limits_it(flags, static, change):
    server = described(launch_command=f"{COMMAND} {flags}", mem_fraction_static=static)
    found = ENGINE.knobs.kv_tokens(11520, server.settings)
    assert (found and found.flags) == change


def test_smaller_steps_are_whole_pages_and_mixed():
    change = ENGINE.knobs.step_tokens(64, described(page_size=256).settings)
    assert change.flags == ("--chunked-prefill-size", "256", "--enable-mixed-chunk")


@pytest.mark.parametrize(
    ("changes", "serving"),
    [
        ({}, ServedModel("hf", 4)),
        (
            {"dtype": "auto", "tp_size": 2, "quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"},
            ServedModel("hf", 2, 1, quantised=True, to_fp8=True, tensor_parallel=2),
        ),
        ({"speculative_algorithm": "NGRAM"}, ServedModel("hf", 4, speculates=True)),
        ({"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "draft"}, None),
        ({"dp_size": 2}, None),
        ({"kv_cache_dtype": "packed"}, None),
    ],
)
def test_the_roofline_gets_only_steps_whose_bytes_are_known(changes, serving):
    assert ENGINE.serving(Invocation([], {}), answering(**changes)) == serving
