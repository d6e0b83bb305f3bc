"""The demo: diagnose a real server, slow it down, diagnose it again, and check the prediction."""

import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import msgspec

from stallscope.diagnosis.results import Diagnosis
from stallscope.errors import InputError, ServerError
from stallscope.lab.faults import busy_loops
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import llama_server
from stallscope.load.options import Load
from stallscope.run.writer import check_unused, new_run_path
from stallscope.workflows.api import diagnose

_LOAD = Load(duration=12, input_tokens=16, output_tokens=24)


class DemoResult(msgspec.Struct, frozen=True):
    """`predicted_speedup` is that of the first finding, and None if there was none.

    `measured_speedup` is against the runs before and after, which cancels a drifting machine.
    """

    healthy: Diagnosis
    disturbed: Diagnosis
    recovered: Diagnosis
    predicted_speedup: float | None
    measured_speedup: float


def run_demo(
    out: Path | None,
    *,
    html: bool,
    announce: Callable[[str], None],
    present: Callable[[Diagnosis], None],
) -> DemoResult:
    if sys.platform != "linux":
        raise InputError("the demo needs Linux")
    directory = out or new_run_path()
    check_unused(directory)
    announce("Starting llama.cpp with SmolLM2-135M-Instruct (about 500 MB to download, once)")
    with llama_server() as server:

        def step(name: str, heading: str) -> Diagnosis:
            announce(heading)
            diagnosis = diagnose(server.url, _LOAD, out=directory / name, html=html)
            if diagnosis.error:
                raise ServerError(diagnosis.error)
            present(diagnosis)
            return diagnosis

        healthy = step("healthy", "1/3 The server alone")
        with busy_loops(spare_cpu()):
            disturbed = step("disturbed", f"2/3 A busy loop on the server's CPU ({spare_cpu()})")
        recovered = step("recovered", "3/3 The busy loop is gone")
    return DemoResult(
        healthy,
        disturbed,
        recovered,
        predicted_speedup=disturbed.findings[0].predicted_speedup if disturbed.findings else None,
        measured_speedup=mean_e2e_ms(disturbed) / fmean(map(mean_e2e_ms, (healthy, recovered))),
    )


def mean_e2e_ms(diagnosis: Diagnosis) -> float:
    return diagnosis.stages[0].e2e_ms.mean or float("nan")


def summarise(result: DemoResult) -> str:
    predicted = "nothing, as there was no finding"
    if findings := result.disturbed.findings:
        best = findings[0]
        predicted = (
            f"{best.predicted_speedup:.2f}x "
            f"({best.predicted_speedup_low:.2f} to {best.predicted_speedup_high:.2f})"
        )
    return (
        f"\nPredicted gain: {predicted}\n"
        f"Measured gain:  {result.measured_speedup:.2f}x "
        f"({mean_e2e_ms(result.disturbed):.0f} ms with the loop, "
        f"{mean_e2e_ms(result.healthy):.0f} before, {mean_e2e_ms(result.recovered):.0f} after)\n"
        f"The runs are in {Path(result.disturbed.run).parent}"
    )
