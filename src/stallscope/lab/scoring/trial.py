"""Runs one case: with its faults fixed, with them, and fixed again."""

import json
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import msgspec

from stallscope.diagnosis.results import Measurement
from stallscope.engines.address import parse_address
from stallscope.errors import ServerError
from stallscope.lab.cases.catalogue import Case
from stallscope.lab.cases.setup import GPU, Setup, Target
from stallscope.lab.processes import keeping_off_spare_cpu
from stallscope.lab.scoring.testbed import Testbed
from stallscope.lab.scoring.truth import METRICS_FILE, RUN_DIRECTORY, TRUTH_FILE, Truth
from stallscope.load.options import Load
from stallscope.run.documents import replace_file
from stallscope.signals.latency import StageResult
from stallscope.workflows.api import bench, diagnose

_WARM_UP = Load(requests=1, input_tokens=4, output_tokens=2, endpoint="completions", cache="cold")


def run_case(testbed: Testbed, case: Case, directory: Path) -> Truth:
    variants = case.variants
    truth = Truth(case.engine, case.seed, case.name, variants.how, case.causes)
    # On a GPU, the first run of a load may meet a compilation.
    controls = [_control(testbed, variants.fixed)] if case.causes or case.engine == GPU else []
    faulty = _diagnose(testbed, variants.faulty, directory)
    if case.causes:
        controls.append(_control(testbed, variants.fixed))
        e2e_ms = [stage.e2e_ms.mean or 0 for stage in controls]
        ttft_ms = [stage.ttft_ms.mean or 0 for stage in controls]
        truth = msgspec.structs.replace(
            truth,
            measured_speedup=(faulty.e2e_ms.mean or 0) / fmean(e2e_ms),
            measured_ttft_speedup=(faulty.ttft_ms.mean or 0) / fmean(ttft_ms),
            control_ratio=max(e2e_ms) / min(e2e_ms),
        )
    replace_file(directory / TRUTH_FILE, truth, pretty=True)
    return truth


def _control(testbed: Testbed, setup: Setup) -> StageResult:
    with _running(testbed, setup) as (_, url, load):
        return _bench(testbed, url, load)


def _diagnose(testbed: Testbed, setup: Setup, directory: Path) -> StageResult:
    with _running(testbed, setup) as (target, url, load):
        server, log = target.server, testbed.scratch / "server.log"
        log.write_text(server.read_log())
        with _saving_metrics(server.url, setup.span_s / 2, directory / METRICS_FILE):
            result = diagnose(
                url,
                load,
                pid=server.pid if setup.proxy else None,
                metrics=f"{server.url}/metrics" if setup.passes_metrics_url else None,
                headers=setup.headers,
                log=log,
                out=directory / RUN_DIRECTORY,
                html=False,
                progress=lambda *_: target.began.set(),
            )
    return whole_stage(result)


@contextmanager
def _running(testbed: Testbed, setup: Setup) -> Iterator[tuple[Target, str, Load]]:
    load = setup.load
    if setup.prompts:
        dataset = testbed.scratch / "prompts.jsonl"
        dataset.write_text("".join(f"{json.dumps({'prompt': text})}\n" for text in setup.prompts))
        load = replace(load, dataset=dataset)
    with testbed.target(setup.server) as target, ExitStack() as stack:
        _bench(testbed, target.server.url, _WARM_UP)
        url = stack.enter_context(setup.proxy(target.server)) if setup.proxy else target.server.url
        stack.enter_context(keeping_off_spare_cpu())
        for injection in setup.injections:
            stack.enter_context(injection(target))
        yield target, url, load


def _bench(testbed: Testbed, url: str, load: Load) -> StageResult:
    out = testbed.scratch / "control"
    shutil.rmtree(out, ignore_errors=True)
    return whole_stage(bench(url, load, out=out, html=False))


def whole_stage(result: Measurement) -> StageResult:
    if result.error or result.stages[0].requests.failed:
        raise ServerError(result.error or f"requests failed: {' '.join(result.warnings)}")
    return result.stages[0]


@contextmanager
def _saving_metrics(url: str, after_s: float, file: Path) -> Iterator[None]:
    """One page from the middle of the load, for tools that look at a moment."""

    def save() -> None:
        with suppress(OSError):
            file.write_bytes(parse_address(url).get("/metrics", timeout_s=30).body)

    timer = threading.Timer(after_s, save)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
