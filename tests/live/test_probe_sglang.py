"""The probe in real SGLang on the CPU, whose environment has no stallscope."""

from pathlib import Path

import pytest

from stallscope import Load, diagnose
from stallscope.lab.faults import worker_fault
from stallscope.lab.servers import SMALL_SGLANG_CACHE, sglang_cpu_server
from stallscope.lab.vllm_faults import BLOCK_HEADER
from stallscope.run.probe_tables import Preemption
from stallscope.run.reader import read_run
from support import OF_A_SHARED_MACHINE, causes, checked

pytestmark = pytest.mark.vllm

PROGRAM = Path(__file__).parents[2] / ".venv-sglang/bin/sglang"
SHORT = {"endpoint": "completions", "input_tokens": 8, "output_tokens": 12, "requests": 2}
# With `ignore_eos` it reserves a whole answer's tokens, and so never has to retract.
OVERCOMMITTING = {"ignore_eos": False, "min_tokens": 50}


@pytest.fixture(
    scope="module", params=[(), ("--disable-overlap-schedule",)], ids=["overlap", "normal"]
)
def server(request):
    flags = *SMALL_SGLANG_CACHE, "--schedule-conservativeness=0.01", *request.param
    with sglang_cpu_server(PROGRAM, *flags, probed=True) as server:
        yield server


def run(server, options=None, **load):
    diagnosis = diagnose(server.url, Load(**SHORT | load), out="run", html=False, **options or {})
    assert not any("engine steps" in line or "probe" in line for line in diagnosis.not_seen)
    return diagnosis


def test_the_choices_of_a_request_are_known_as_ours(server):
    diagnosis = run(server, extra_body={"n": 3, "temperature": 1.0})
    found = {(f.cause, f.culprit) for f in diagnosis.findings if f.cause not in OF_A_SHARED_MACHINE}
    assert found <= {("heavy-sampling", "n"), ("heavy-sampling", "n, temperature")}
    assert not any("Other clients" in warning for warning in diagnosis.warnings)


@pytest.mark.parametrize("extra", [None, OVERCOMMITTING])
def test_a_small_cache_keeps_requests_out_or_retracts_them(server, extra):
    load = {"concurrency": 4, "requests": 4, "input_tokens": 26, "output_tokens": 50}
    assert "kv-preemption" in causes(run(server, extra_body=extra, **load))
    assert bool(read_run(Path("run")).rows(Preemption)) == bool(extra)


def test_a_blocked_event_loop(server):
    assert "frontend-bound" in causes(checked(run(server, {"headers": {BLOCK_HEADER: "900"}})))


def test_a_large_heap(server):
    with worker_fault(server, "collect_large_heap", 4_000_000):
        assert "gc-pause" in causes(checked(run(server)))
