"""Each real engine on the CPU, started as `diagnose -- COMMAND` starts it."""

import os
from pathlib import Path

import numpy as np
import pytest

from stallscope import Load
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.engines.address import parse_address
from stallscope.engines.stages import Stage
from stallscope.lab.faults import other_client
from stallscope.lab.processes import spare_cpu
from stallscope.lab.scoring.levels import at_each_level
from stallscope.lab.servers import LabServer, free_port, sglang_cpu_command, vllm_cpu_command
from stallscope.launch.log import private_log
from stallscope.launch.server import launched
from stallscope.run.probe_tables import Step
from stallscope.run.reader import read_run
from stallscope.timeline.steps.members import read_sequences
from stallscope.workflows.api import diagnose
from support import OF_A_SHARED_MACHINE, causes, stallscope_json

pytestmark = pytest.mark.engines

ROOT = Path(__file__).parents[2]
ENGINES = {
    "vllm-0.36": lambda scratch: vllm_cpu_command(ROOT / ".venv-vllm/bin/vllm", slots=2),
    "vllm-0.26": lambda scratch: vllm_cpu_command(ROOT / ".venv-vllm-0.26/bin/vllm", slots=2),
    "sglang-1.0": lambda scratch: sglang_cpu_command(
        ROOT / ".venv-sglang/bin/sglang", scratch, slots=2
    ),
}


@pytest.fixture(scope="module", params=ENGINES)
def server(request, tmp_path_factory):
    command, port = ENGINES[request.param](tmp_path_factory.mktemp("engine")), free_port()
    command = ["taskset", "-c", str(spare_cpu()), *command, "--host=127.0.0.1", f"--port={port}"]
    address = parse_address(f"127.0.0.1:{port}")
    with private_log("server") as log, launched(command, address, log, 900):
        yield LabServer(address.url, os.getpid(), None)


def at_levels(run):
    """With the probe, with the host, and from the URL alone."""
    levels = at_each_level(read_run(Path(run)))
    return {level: Analysis(own, "run").diagnose() for level, own in levels.items()}


def test_a_healthy_engine_with_no_option(server):
    result = stallscope_json("diagnose", server.url)
    assert not result["stages"][0]["requests"]["failed"]
    assert not any("engine steps" in line or "probe" in line for line in result["not_seen"])
    run = read_run(Path(result["run"]))
    # The engine's own warm-up was over.
    loaded = (row for row in read_sequences(run) if row.arrived_ns > run.manifest.started_ns)
    assert all(run.manifest.workload.request_tag in row.name for row in loaded)
    steps = run.column(Step, "step")
    assert (np.diff(steps) == 1).all() and len(steps) >= result["stages"][0]["output_tokens"]
    for diagnosis in at_levels(result["run"]).values():
        # A shared machine may really have a neighbour.
        assert set(causes(diagnosis)) <= OF_A_SHARED_MACHINE
        assert diagnosis.assessment != "failing"
        assert not any("engines" in line or "refused" in line for line in diagnosis.warnings)


def test_too_few_slots(server):
    load = Load(concurrency=6, requests=12, input_tokens=8, output_tokens=12)
    for diagnosis in at_levels(diagnose(server.url, load, html=False).run).values():
        own = [cause for cause in causes(diagnosis) if cause not in OF_A_SHARED_MACHINE]
        assert (own[:1], diagnosis.assessment) == (["queueing"], "slow")


def test_the_stacks_split_a_step(server):
    result = diagnose(server.url, Load(requests=1, input_tokens=8, output_tokens=24), html=False)
    decode = [one for one in result.step_costs if one.phase == "decode"]
    assert decode[0].term == "matmul" and decode[0].floor_ms > 0
    assert {one.term for one in decode if one.ms > 0.1 * decode[0].ms} <= set(Stage)


def test_another_clients_long_prompts(server):
    with other_client(server, input_tokens=600, pause_s=0.5):
        run = diagnose(server.url, Load(requests=3, input_tokens=8, output_tokens=12)).run
    for diagnosis in at_levels(run).values():
        assert causes(diagnosis)[0] == "prefill-interference"
