"""A watch's history as a timeline."""

import numpy as np

from stallscope.analysis.overview.lanes import Lane, Spikes, Stack, rounded
from stallscope.analysis.overview.moments import Moment
from stallscope.analysis.overview.whole import Chronicle
from stallscope.analysis.series import ratio
from stallscope.causes.watch.entry import RUNNING, WAITING, WATCHED
from stallscope.causes.watch.results import WatchDiagnosis


def watch_chronicle(result: WatchDiagnosis) -> Chronicle | None:
    series, bin_s = result.history.series, result.history.bin_s
    if not (watched_s := series.get(WATCHED)):
        return None
    edges_s = rounded(bin_s * np.arange(len(watched_s) + 1.0), 1)

    def stack(names: list[str], factor: float) -> Stack:
        padded = {
            name: [*series[name], *[0.0] * len(watched_s)][: len(watched_s)] for name in names
        }
        return Stack(
            edges_s, {n: rounded(factor * ratio(s, watched_s), 1) for n, s in padded.items()}
        )

    states = [
        name for name in series if name not in (RUNNING, WAITING, WATCHED) and any(series[name])
    ]
    states.sort(key=lambda name: name != "computing")
    counts = [name for name in (RUNNING, WAITING) if name in series]
    lanes = [Lane("What the engine did", "%", top=100, stack=stack(states, 100))]
    lanes += [Lane("Requests in it", "", stack=stack(counts, 1))] * bool(counts)
    lanes += [Lane("Stalls", "ms", spikes=[_stalls(result)])] * bool(result.incidents)
    # The costliest of each cause comes last, and stays.
    incidents = sorted(result.incidents, key=lambda incident: incident.lost_seconds)
    moments = {i.cause: Moment(i.start_s, i.start_s + i.duration_s) for i in incidents}
    return Chronicle(edges_s[-1], lanes, moments)


def _stalls(result: WatchDiagnosis) -> Spikes:
    every = result.incidents
    lengths_ms, notes = (
        [1000 * i.duration_s for i in every],
        [f"{i.cause}, {i.time}" for i in every],
    )
    return Spikes("stall", [incident.start_s for incident in every], lengths_ms, notes)
