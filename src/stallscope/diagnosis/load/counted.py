"""A load on replicas that show only their metrics, so that it is not known who served what.

The client's view gives the budget and the causes outside the engines. Each replica is diagnosed as
a watch would, for all its clients.
"""

from dataclasses import replace

import numpy as np
from msgspec import structs

from stallscope.causes.base.cause import Source
from stallscope.causes.base.evidence import AffinityEvidence
from stallscope.causes.base.registry import CAUSES, detect_all
from stallscope.diagnosis.engine.analysis import EngineAnalysis
from stallscope.diagnosis.rank import Ranking, rank
from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.watch import replicas
from stallscope.diagnosis.watch.model import WatchModel
from stallscope.diagnosis.watch.segment import enter_segment
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.run.clock import NS_PER_S
from stallscope.run.fleet_tables import ENDED_SIGNAL
from stallscope.run.manifest import Ending, Manifest, Stage
from stallscope.run.reader import Run
from stallscope.run.tables import Metric
from stallscope.run.watch import SEGMENT_COMMAND
from stallscope.signals.requests import Requests
from stallscope.signals.series import run_seconds
from stallscope.timeline.gauges.timeline import Basis
from stallscope.timeline.replicas.affinity import Affinity
from stallscope.timeline.state import ENGINE_STATES, QUEUES, State

_UNPLACED = (
    "which replica served each request (the replicas' findings are from their metrics, for all "
    "their clients; run on their host, or with --ray)"
)
# The client's tokens come from several engines' steps, so they say nothing of these.
_OF_STEPS = frozenset(ENGINE_STATES) - {State.PREFIX_MISS, State.TEMPLATE} | QUEUES


def count_load(run: Run, sent: Requests) -> WatchTotals:
    """What a watch of the engines would have summed up during the load."""
    totals, segment = WatchTotals(), _as_segment(run, sent)
    enter_segment(totals, segment, segment.manifest.started_ns)
    # An engine that counts no requests was seen to end only some of ours.
    succeeded = sent.answered_load().ok.sum()
    for every in (totals.replicas.values(), totals.period.values()):
        tokens = sum(one.counted.output_tokens for one in every)
        for own in (one.counted for one in every if tokens):
            ours = succeeded * own.output_tokens / tokens
            own.seen_leaving = max(own.seen_leaving, float(ours))
    return replicas.closed(totals)


class CountedReplicas:
    def __init__(self, run: Run, sent: Requests) -> None:
        self.totals = count_load(run, sent)

    @property
    def has_roles(self) -> bool:
        return any(one.role for one in self.totals.replicas.values())

    def ranking(self, client: EngineAnalysis, affinity: Affinity | None) -> Ranking:
        outside, inside = _of_client(client, affinity), Ranking()
        if self.totals.total_s > 0:
            model = WatchModel(self.totals, Basis.REQUESTS, lambda at_s: "")
            inside = rank(model.candidates, model)
        ranked = sorted((*inside.ranked, *outside.ranked), key=lambda one: -one.gain.speedup)
        return Ranking(
            tuple(ranked),
            (*inside.ruled_out, *outside.ruled_out),
            warnings=outside.warnings,
            joint_speedup=max(inside.joint_speedup, outside.joint_speedup),
        )

    def located(self, result: Diagnosis) -> Diagnosis:
        unseen = (f"{signal} ({why})" for signal, why in self.totals.not_seen.items())
        result = structs.replace(
            result,
            verdict=" ".join([*replicas.outages(self.totals), result.verdict]),
            not_seen=(_UNPLACED, *unseen),
            remedies=(),
            limit=None,
        )
        return replicas.located(result, self.totals)


def _of_client(client: EngineAnalysis, affinity: Affinity | None) -> Ranking:
    found = [
        one
        for one in detect_all(client.seen)
        if CAUSES[one.cause].needs is Source.LOAD and not one.scenario.removed & _OF_STEPS
    ]
    if affinity:
        lost_s = float(client.seen.timeline.lost_s(State.PREFIX_MISS).sum())
        found = [one for one in found if State.PREFIX_MISS not in one.scenario.removed]
        found += detect_all(AffinityEvidence(affinity, lost_s, client.total_s))
    return rank(found, client.model)


def counted_from_s(run: Run, sent: Requests) -> float:
    """Where in the run the sums of `count_load` begin."""
    return float(run_seconds(run, _counted_span_ns(run, sent)[0]))


def _counted_span_ns(run: Run, sent: Requests) -> tuple[int, float]:
    """From the first scrape to the last, which leaves out the warm-up and the trials.

    Without replicas that were scraped, from the load's first request to its last.
    """
    scraped_ns = np.concatenate([[], *(one.run.column(Metric, "time_ns") for one in run.engines)])
    if not len(scraped_ns) and len(load := sent.answered_load()):
        scraped_ns = run.manifest.started_ns + NS_PER_S * np.array(load.span_s)
    from_ns = int(scraped_ns.min()) if len(scraped_ns) else run.manifest.started_ns
    return from_ns, scraped_ns.max(initial=0)


def _as_segment(run: Run, sent: Requests) -> Run:
    from_ns, until_ns = _counted_span_ns(run, sent)
    stage = Stage(None, duration_s=max(until_ns - from_ns, 1) / NS_PER_S)

    def cut(manifest: Manifest) -> Manifest:
        gone = any(spot.signal == ENDED_SIGNAL for spot in manifest.missing)
        return structs.replace(
            manifest,
            command=SEGMENT_COMMAND,
            started_ns=from_ns,
            workload=structs.replace(manifest.workload, stages=(stage,)),
            parts=tuple(part for part in manifest.parts if part.replica),
            ending=Ending.SERVER_GONE if gone else Ending.COMPLETE,
        )

    parts = (replace(e, run=replace(e.run, manifest=cut(e.run.manifest))) for e in run.engines)
    return replace(run, manifest=cut(run.manifest), engines=tuple(parts))
