"""The model of a running server, and the floor that `diagnose` gives with it."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from models.checkpoints import TINY, TINY_PARAMETERS, published, write_model

from stallscope import Load, diagnose
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.engines import llamacpp, vllm
from stallscope.engines.discovery import Discovery
from stallscope.engines.serving import Invocation, ServedModel
from stallscope.lab.servers import llama_server
from stallscope.run.reader import read_run
from stallscope.run.tables import GpuCounters
from stallscope.workflows.served_model import as_served, with_served_model
from support import manifest, unpack


def pages(model):
    return lambda path: json.dumps({"data": [{"root": model}], "model_path": model}).encode()


@pytest.mark.parametrize(
    ("engine", "flags", "serving"),
    [
        (vllm, "-pp 1 --data-parallel-size=1", ServedModel("m", 2)),
        (vllm, "--dtype=float32 --tensor_parallel_size 4", ServedModel("m", 4, tensor_parallel=4)),
        (vllm, "-q fp8 --kv-cache-dtype fp8_e5m2 -tp 2", ServedModel("m", 2, 1, True, True, 2)),
        (vllm, "-pp 2", None),
        (vllm, "--speculative-config.method ngram", ServedModel("m", 2, speculates=True)),
        (vllm, '--speculative-config {"model":"small"}', None),
        (vllm, "--spec-model small", None),
        (vllm, "--config server.yaml", None),
        (vllm, "--kv-cache-dtype turboquant_k8v4", ServedModel("m", 2, 0.5)),
        (vllm, "--kv-cache-dtype packed", None),
        (llamacpp, "-ctk q8_0", ServedModel("m", kv_element_bytes=(34 / 32 + 4) / 2)),
        (llamacpp, "--spec-type ngram-mod", ServedModel("m", None, 3, speculates=True)),
        (llamacpp, "--spec-type none --spec-draft-n-max 4", ServedModel("m", None, 3)),
        (llamacpp, "-md draft.gguf", None),
    ],
)
def test_flags_that_change_a_step_are_followed_or_end_the_estimate(engine, flags, serving):
    invocation = Invocation(flags.split(), {"LLAMA_ARG_CACHE_TYPE_V": "f32"})
    assert engine.ENGINE.serving(invocation, pages("m")) == serving


def test_only_plain_weights_are_quantised_on_loading():
    plain, packed = published("qwen3-8b"), published("gpt-oss-20b")
    halved = as_served(plain, ServedModel("m", quantised=True, to_fp8=True))
    assert (halved.dense.value_bytes, halved.output) == (plain.dense.parameters, plain.output)
    assert as_served(plain, ServedModel("m", quantised=True)) is None
    assert as_served(packed, ServedModel("m", quantised=True)) == packed


@pytest.mark.needs("linux")
def test_the_model_is_found_as_the_server_would_find_it():
    repository = Path("home/hub/models--owner--name")
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    write_model(TINY, folder=repository / "snapshots" / ("a" * 40))
    write_model(TINY, folder="home/local")
    before, options = manifest(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        ["cat"], cwd="home", env={"HF_HOME": "."}, bufsize=0, **options
    ) as server:
        server.stdin.write(b"x")
        server.stdout.read(1)

        def described(name):
            found = Discovery(vllm.ENGINE, before.server, "m", pages(name))
            return with_served_model(before, found, server.pid)

        for name in ("local", str(Path("home/local").absolute()), "owner/name"):
            assert described(name).model.parameters == TINY_PARAMETERS
        for name in ("owner/absent", "hub", "", "\0"):
            assert described(name) == before


def limit_with(recording, model, directory, *, counters=True):
    run = read_run(unpack(recording, directory))
    tables = run.tables | ({} if counters else {GpuCounters: run.tables[GpuCounters].slice(0, 0)})
    described = msgspec.structs.replace(run.manifest, model=published(model))
    return Analysis(replace(run, manifest=described, tables=tables), "run").diagnose().limit


@pytest.mark.parametrize(
    ("recording", "model", "counters", "kind", "said"),
    [
        ("h100-8b-healthy", "qwen3-8b", True, "memory-bandwidth", "the floor is 4.5"),
        ("h100-8b-healthy", "qwen3-8b", False, "memory-bandwidth", "not from counters"),
        ("h100-0.5b-healthy", "qwen2.5-0.5b", True, "host-work", "the floor is 0.30 ms"),
        ("h100-8b-healthy", "gpt-oss-20b", False, "gpu", "of 32 experts a layer if routing"),
    ],
)
def test_the_limit_gives_the_floor(tmp_path, recording, model, counters, kind, said):
    limit = limit_with(recording, model, tmp_path, counters=counters)
    assert limit.kind == kind and said in limit.evidence


def test_a_floor_that_the_step_beats_is_not_given(tmp_path):
    assert "floor" not in limit_with("h100-8b-healthy", "deepseek-v3", tmp_path).evidence


@pytest.mark.llama
def test_a_run_of_llama_cpp_stores_the_shape_and_no_path():
    load = Load(endpoint="completions", input_tokens=4, output_tokens=8, requests=1, warmup=0)
    with llama_server() as server:
        diagnose(server.url, load, out="run", html=False)
    assert read_run(Path("run")).manifest.model.parameters == 134_515_008
    assert ".gguf" not in Path("run/manifest.json").read_text()
