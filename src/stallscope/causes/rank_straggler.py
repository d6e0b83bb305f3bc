"""One rank keeps reaching the collectives last, and the others wait for it.

In a trace, one rank is last in 70% of the steps, and the evidence says whether its kernels, its
loading or its host code take longer. In a server, with `--ray` and the probe, it is the time by
which that rank begins each step late, if no cause on its host accounts for that.
"""

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import ReplicaEvidence
from stallscope.causes.base.trace_facts import per_step
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.comm_ops import Pattern
from stallscope.units import duration
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.scenario import Scenario

# One rank is late if it kept the others waiting in this share of steps, and of all such time.
_USUALLY = 0.7
_EXPLAINING_SHARE = 0.4


def detect(seen: ReplicaEvidence) -> Candidate | None:
    rank, timeline = seen.replica.straggler, seen.timeline
    if not (rank and rank.late_share):
        return None
    late_s = rank.late_s.between(timeline.admission.arrived_s, timeline.times.left_s)
    lost_s = float(late_s[timeline.requests.ok].sum())
    explained_s = sum(found.lost_s for found in seen.found if found.on_straggler)
    next_share = max(other.late_share or 0 for other in seen.replica.ranks if other is not rank)
    least_s = max(NOTICEABLE_SHARE * timeline.total_s, 2 * explained_s)
    if lost_s < least_s or rank.late_share < 2 * next_share:
        return None
    return Candidate(
        f"For {rank.late_share:.0%} of the engine's busy time, every other rank had begun a step "
        f"and rank {rank.number} (pid {rank.pid}) had not. Its host's counters show no cause for "
        "most of that.",
        "Look at what that process does between two steps: run again with --deep, which takes its "
        "stacks.",
        culprit=f"rank {rank.number}",
        uncertainty=lambda gain: gain.widened(1.15),
        lost_s=lost_s,
        scenario=Scenario(slowdown=max(1 - rank.late_share, 0.05)),
        on_straggler=True,
    )


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    model, collectives = trace.model, trace.model.collectives
    met = (collectives.id >= 0) & (model.comm_column("pattern") == Pattern.ALL)
    if not met.any():
        return None
    last = np.flatnonzero(met & (collectives.waiting_s == 0))
    # Only the time by which it followed the last but one is its own doing.
    lead_s = np.full(len(met), np.inf)
    np.minimum.at(
        lead_s,
        collectives.id[met],
        np.where(collectives.waiting_s > 0, collectives.waiting_s, np.inf)[met],
    )
    lead_s = np.nan_to_num(lead_s[collectives.id[last]], posinf=0.0)
    step = np.concatenate([rank.steps.at(rank.comm_ops.end_s) for rank in trace.ranks])[last]
    counted = step >= np.array([rank.first_step for rank in trace.ranks])[collectives.process[last]]
    late_s = np.zeros((len(trace.ranks), step.max() + 2))
    np.add.at(late_s, (collectives.process[last][counted], step[counted]), lead_s[counted])
    late_s = late_s[:, late_s.any(axis=0)]
    late = int(late_s.sum(axis=1).argmax())
    name, seconds = f"rank {trace.ranks[late].process.rank}", late_s[late].sum()
    if (
        not seconds
        or min(seconds / late_s.sum(), np.mean(late_s.argmax(axis=0) == late)) < _USUALLY
    ):
        return Candidate(
            ruled_out_reason="no one rank is usually the last", graph_fix=GraphFix("on-time", 1)
        )
    # Ranks that share a GPU take turns, and one has to be the last. That shows as idle time.
    times = np.sum(collectives.process[last] == late)
    lateness = duration(seconds / trace.steps) + " a step" * bool(trace.ranks[late].steps.source)
    explained = _why_late(trace, late, seconds)
    why, advice = explained or (
        "The trace does not show why.",
        "Check what shares its GPU and CPUs.",
    )
    return Candidate(
        f"{name.capitalize()} came last to {times:,} of {len(last):,} collectives, "
        f"and kept the others waiting for {lateness}. {why}",
        advice,
        ruled_out_reason=f"{name} is late by {lateness}",
        culprit=name,
        least_share=NOTICEABLE_SHARE + (0 if explained else trace.unexplained_idle_share),
        uncertainty=lambda gain: gain.within(0.7, 1.1),
        graph_fix=GraphFix("on-time", 1, changes.on_time(model, late)),
    )


def _why_late(trace: TraceAnalysis, late: int, late_s: float) -> tuple[str, str] | None:
    def needs_s(rank: Rank) -> tuple[float, float, float]:
        host = rank.host
        own_s = (host.other_s + host.dispatch_s)[~host.loading & ~host.idle].sum()
        return rank.streams.work_s.sum(), host.other_s[host.loading].sum(), own_s

    every_s = np.array([needs_s(rank) for rank in trace.ranks])
    more_s = every_s[late] - np.median(np.delete(every_s, late, axis=0), axis=0)
    kind = int(more_s.argmax())
    if more_s[kind] < _EXPLAINING_SHARE * late_s:
        return None
    what, advice = (
        (
            "Its kernels and copies take",
            "Even out the batches, and check that GPU's clock and neighbours.",
        ),
        (
            "Its data loading takes",
            "Even out the shards, and check that rank's storage and workers.",
        ),
        (
            "Its host code takes",
            "Move the work that only it does, and check its CPUs and neighbours.",
        ),
    )[kind]
    return f"{what} {per_step(trace, more_s[kind])} longer than theirs.", advice


CAUSE = Cause(
    "rank-straggler",
    __doc__,
    Source.REPLICAS,
    tested_on="vLLM on CPUs; PyTorch programs on an H200",
    detectors=(detect, detect_in_trace),
    trace_terms=("communication",),
)
