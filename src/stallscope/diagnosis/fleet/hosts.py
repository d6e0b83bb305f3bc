"""The hosts of a run, and what is missing from it because one was lost."""

from collections.abc import Iterator

import numpy as np

from stallscope.diagnosis.replicas import HostResult
from stallscope.run.manifest import Ending, Part, part_folder
from stallscope.run.reader import Run
from stallscope.run.tables import WORKER_LOST
from stallscope.signals.requests import Requests
from stallscope.signals.series import run_seconds
from stallscope.units import counted

# A tenth of the time between two readings of a thread.
_NOTABLE_ERROR_MS = 10.0


def describe_hosts(run: Run) -> tuple[HostResult, ...]:
    parts: list[list[Part]] = [[] for _ in run.manifest.hosts]
    for part in run.manifest.parts if parts else ():
        parts[part.host].append(part)
    return tuple(
        HostResult(
            name=host.name,
            address=host.address,
            clock_error_ms=clock.error_ns / 1e6 if clock else None,
            clock_offset_ms=clock.offset_ns / 1e6 if clock else None,
            clock_drift_ppm=clock.drift * 1e6 if clock else None,
            workers=sum(not part.replica for part in own),
            replicas=tuple(part.replica for part in own if part.replica),
            lost=host.lost or next((part.lost for part in own if part.lost), None),
        )
        for host, clock, own in zip(run.manifest.hosts, run.clocks, parts, strict=True)
    )


def cluster_warnings(run: Run, sent: Requests) -> Iterator[str]:
    manifest = run.manifest
    if not manifest.hosts:
        return
    for number, part in enumerate(manifest.parts):
        if part.lost:
            yield _lost(run, number, part)
    recording = {part.host for part in manifest.parts if part.replica}
    for number, (host, clock) in enumerate(zip(manifest.hosts, run.clocks, strict=True)):
        if host.lost and number not in recording:
            unknown = "" if clock else " An engine that runs there is not in the run."
            yield f"The recorder on {host.name} was lost: {host.lost}.{unknown}"
        if clock and clock.error_ns / 1e6 > _NOTABLE_ERROR_MS:
            yield f"The clock of {host.name} is known only within {clock.error_ns / 1e6:.0f} ms."
    if manifest.ending is Ending.WORKER_GONE and manifest.parts:
        yield from _shortfall(run, sent)


def _lost(run: Run, number: int, part: Part) -> str:
    host = run.manifest.hosts[part.host].name
    who = f"The recorder of {part.replica}" if part.replica else f"Worker {part.worker}"
    at_s = max(float(run_seconds(run, part.heard_ns)), 0.0)
    text = f"{who} on {host} was lost after {at_s:.1f} s: {part.lost}."
    if part.replica:
        left = f" It left {part.left_in} on that host." * bool(part.left_in)
        return f"{text} What the replica did after that is not diagnosed.{left}"
    if part.left_in:
        return (
            f"{text} Any request that it sent after that is missing. To add those, copy "
            f"{part.left_in}/{number} from that host over {part_folder(number)} in the run."
        )
    return f"{text} Every request that it sent is counted."


def _shortfall(run: Run, sent: Requests) -> Iterator[str]:
    """The stage in which the worker was lost is the last that began."""
    stages, last = run.manifest.workload.stages, int(sent.stage.max(initial=0))
    own, stage = sent.stage == last, stages[min(last, len(stages) - 1)]
    lost = int(np.sum(sent.failure[own] == WORKER_LOST))
    text = f"In flight there, and counted as failed: {counted(lost, 'request')}."
    if stage.requests and (short := stage.requests - int(own.sum())) > 0:
        text += f" {short} of the stage's {stage.requests} are not in the run."
    text += " No other worker took over, so the load was lighter from then on."
    if later := len(stages) - last - 1:
        text += f" Not run: {counted(later, 'later stage')}."
    yield text
