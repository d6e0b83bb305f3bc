"""Large messages between ranks move far more slowly than their link can carry them, or one replica
is much farther from the router than the others.

The first is found with all ranks' traces: messages of 1 MiB or more move at under a fifth of the
link's peak, or of 25 GB/s between hosts. gloo's sizes need `record_shapes=True`. The second is
found with `--ray`, from the round trips of the replica's connections.
"""

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import ReplicaEvidence
from stallscope.causes.base.trace_facts import how_often
from stallscope.signals.series import Flags, Floats, Ints
from stallscope.timeline.assumptions import LINK_PEAK_SHARE
from stallscope.timeline.budget import Phase, request_budgets
from stallscope.timeline.state import State
from stallscope.timeline.trace.floors import ranks_of
from stallscope.units import duration
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.scenario import Scenario

_LEAST_ROUND_TRIP_S = 0.002
_LARGE_BYTES = 2**20
# Times as long as a healthy link would take.
_SLOW = 3.0
# A 200 Gbit/s port. Ranks may be on several hosts, so no more than this can be expected.
_NETWORK_BYTES_PER_S = 25e9
_MOST_ON_ONE_HOST = 8
_LATENCY_S, _LATENCY_ON_HOST_S = 30e-6, 500e-6


def detect(seen: ReplicaEvidence) -> Candidate | None:
    """Each end times a round trip on its own clock."""
    own_s, usual_s, timeline = seen.replica.round_trip_s, seen.usual_round_trip_s, seen.timeline
    if own_s is None or own_s - usual_s < _LEAST_ROUND_TRIP_S:
        return None
    outside_s = request_budgets(timeline).get((Phase.OUTSIDE, State.TRANSIT), np.zeros(1))
    # One trip to connect, and one for the request and its answer.
    each_s = min(float(outside_s.mean()), 2 * (own_s - usual_s))
    if each_s < NOTICEABLE_SHARE * timeline.request_s.mean():
        return None
    return Candidate(
        f"A round trip from the router to it takes {duration(own_s)}, and to the usual replica "
        f"{duration(usual_s)}.",
        "Move it nearer to the router, or fix the network between them. Have the router keep its "
        "connections (keepalive in nginx's upstream).",
        lost_s=each_s * len(timeline.request_s),
        scenario=Scenario(spared_s=each_s),
    )


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    model, collectives = trace.model, trace.model.collectives
    on_host, size = model.comm_column("operation") < 0, model.comm_column("size_bytes")
    members = np.bincount(collectives.id + 1)[collectives.id + 1]
    stated = model.comm_column("group_size")
    # A rank whose trace is missing may be what all the others waited for.
    whole = (collectives.id >= 0) & (members >= np.where(stated > 0, stated, ranks_of(trace.run)))
    known = (whole | (collectives.peer >= 0)) & (size >= 0)
    if not known.any():
        return None
    chosen = np.flatnonzero(known & (size >= _LARGE_BYTES))
    if not len(chosen):
        return Candidate(
            ruled_out_reason="no message reaches 1 MiB", graph_fix=GraphFix("fast-link", 5)
        )
    sent = _bytes_on_link(trace, members, whole)[chosen]
    expected = _link_bytes_per_s(trace, bool(on_host[chosen].all())) * LINK_PEAK_SHARE.value
    good_s = sent / expected + np.where(on_host, _LATENCY_ON_HOST_S, _LATENCY_S)[chosen]
    moving_s = collectives.moving_s[chosen]
    figures = f"large messages move at {sent.sum() / max(moving_s.sum(), 1e-9) / 1e9:.3g} GB/s"
    slow = moving_s > _SLOW * good_s
    return Candidate(
        f"Once every rank has come, {figures}, {how_often(trace, len(chosen) / len(trace.ranks))}.",
        (
            "They go through the host's sockets: use NCCL for tensors on a GPU, or send less."
            if on_host[chosen].all()
            else "Check with NCCL_DEBUG=INFO and nvidia-smi topo -m that they take NVLink or RDMA, "
            "and no socket."
        )
        + f" The prediction is for {expected / 1e9:.3g} GB/s.",
        ruled_out_reason=figures,
        uncertainty=lambda gain: gain.within(0.5, 1.3),
        assumed=(LINK_PEAK_SHARE,),
        graph_fix=GraphFix("fast-link", 5, changes.moved_in(model, chosen[slow], good_s[slow])),
    )


def _bytes_on_link(trace: TraceAnalysis, members: Ints, collective: Flags) -> Floats:
    """In a ring each rank sends all but its own part, and for an all-reduce twice."""
    keys = [key for rank in trace.ranks for key in rank.comm_ops.key]
    twice = np.array(["allreduce" in key.lower().replace("_", "") for key in keys], bool)
    share = np.where(collective, (1 + twice) * (1 - 1 / members), 1.0)
    return np.asarray(trace.model.comm_column("size_bytes") * share)


def _link_bytes_per_s(trace: TraceAnalysis, on_host: bool) -> float:
    link = trace.peaks.link_bytes_per_s if trace.peaks else None
    if on_host or not link:
        return _NETWORK_BYTES_PER_S
    devices = {rank.process.device.index for rank in trace.ranks if rank.process.device}
    one_host = ranks_of(trace.run) == len(devices) <= _MOST_ON_ONE_HOST
    return link if one_host else min(link, _NETWORK_BYTES_PER_S)


CAUSE = Cause(
    "slow-link",
    __doc__,
    Source.REPLICAS,
    tested_on="llama.cpp behind nginx; PyTorch programs on an H200",
    detectors=(detect, detect_in_trace),
    trace_terms=("communication",),
)
