"""Ranks wait for one another: for a late one, for an earlier stage, or for their link."""

import numpy as np

from stallscope.causes.trace.suspect import NOTICEABLE_SHARE, Suspect, how_often, per_step
from stallscope.diagnosis.findings import duration
from stallscope.signals.series import Flags, Floats, Ints
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.exchanges import Pattern
from stallscope.timeline.trace.floors import ranks_of
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import Study
from stallscope.whatif.graph.replay import Change

# One rank is late if it kept the others waiting in this share of steps, and of all such time.
_USUALLY = 0.7
_EXPLAINING_SHARE = 0.4
_LARGE_BYTES = 2**20
# Collectives reach this share of a link's peak. A link is slow at a third of that.
_REACHABLE, _SLOW = 0.6, 3.0
# A 200 Gbit/s port. Ranks may be on several hosts, so no more than this can be expected.
_NETWORK_BYTES_PER_S = 25e9
_MOST_ON_ONE_HOST = 8
_LATENCY_S, _LATENCY_ON_HOST_S = 30e-6, 500e-6


def rank_straggler(study: Study) -> Suspect | None:
    model, meetings = study.model, study.model.meetings
    met = (meetings.meeting >= 0) & (model.of_exchanges("pattern") == Pattern.ALL)
    if not met.any():
        return None
    last = np.flatnonzero(met & (meetings.waiting_s == 0))
    # Only the time by which it followed the last but one is its own doing.
    lead_s = np.full(len(met), np.inf)
    np.minimum.at(
        lead_s,
        meetings.meeting[met],
        np.where(meetings.waiting_s > 0, meetings.waiting_s, np.inf)[met],
    )
    lead_s = np.nan_to_num(lead_s[meetings.meeting[last]], posinf=0.0)
    step = np.concatenate([rank.steps.at(rank.exchanges.end_s) for rank in study.ranks])[last]
    counted = step >= np.array([rank.first_step for rank in study.ranks])[meetings.process[last]]
    late_s = np.zeros((len(study.ranks), step.max() + 2))
    np.add.at(late_s, (meetings.process[last][counted], step[counted]), lead_s[counted])
    late_s = late_s[:, late_s.any(axis=0)]
    late = int(late_s.sum(axis=1).argmax())
    name, seconds = f"rank {study.ranks[late].process.rank}", late_s[late].sum()
    if (
        not seconds
        or min(seconds / late_s.sum(), np.mean(late_s.argmax(axis=0) == late)) < _USUALLY
    ):
        return Suspect(
            "rank-straggler", "on-time", Change(), alibi="no one rank is usually the last"
        )
    times = np.sum(meetings.process[last] == late)
    lateness = duration(seconds / study.steps) + " a step" * bool(study.ranks[late].steps.source)
    explained = _why_late(study, late, seconds)
    why, advice = explained or (
        "The trace does not show why.",
        "Check what shares its GPU and CPUs.",
    )
    return Suspect(
        "rank-straggler",
        "on-time",
        changes.on_time(model, late),
        evidence=f"{name.capitalize()} came last to {times:,} of {len(last):,} collectives, "
        f"and kept the others waiting for {lateness}. {why}",
        advice=advice,
        alibi=f"{name} is late by {lateness}",
        doubt=(0.7, 1.1),
        culprit=name,
        # Ranks that share a GPU take turns, and one of them has to be the last.
        least_share=NOTICEABLE_SHARE + (0 if explained else study.unexplained_idle_share),
    )


def _why_late(study: Study, late: int, late_s: float) -> tuple[str, str] | None:
    def needs_s(rank: Rank) -> tuple[float, float, float]:
        host = rank.host
        own_s = (host.other_s + host.dispatch_s)[~host.loading & ~host.resting].sum()
        return rank.streams.work_s.sum(), host.other_s[host.loading].sum(), own_s

    every_s = np.array([needs_s(rank) for rank in study.ranks])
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
    return f"{what} {per_step(study, more_s[kind])} longer than theirs.", advice


def pipeline_bubble(study: Study) -> Suspect | None:
    if not (study.model.of_exchanges("pattern") == Pattern.RECEIVE).any():
        return None
    rank = max(study.ranks, key=lambda rank: rank.preparations.hidden_s.sum())
    found, name = rank.preparations, f"rank {rank.process.rank}"
    if not len(found.start_s):
        alibi = "no stage prepares its input after a receive on its host"
        return Suspect("pipeline-bubble", "prepare-first", Change(), alibi=alibi)
    waited, prepared = (per_step(study, s.sum()) for s in np.diff(found.moments_s, axis=0))
    return Suspect(
        "pipeline-bubble",
        "prepare-first",
        study.everywhere(changes.prepared_first),
        evidence=f"{name.capitalize()} waits {waited} to receive from the stage before it, "
        f"and only then spends {prepared} on the host before it starts its model.",
        advice="Prepare the input first, and receive just before the forward pass. That holds as "
        "far as the preparation needs nothing of what is received, which a trace cannot show.",
        alibi=f"{name} prepares for {prepared} after a receive",
        doubt=(0.5, 1.2),
        culprit=name,
    )


def slow_link(study: Study) -> Suspect | None:
    model, meetings = study.model, study.model.meetings
    on_host, size = model.of_exchanges("operation") < 0, model.of_exchanges("size_bytes")
    members = np.bincount(meetings.meeting + 1)[meetings.meeting + 1]
    stated = model.of_exchanges("group_size")
    # A rank whose trace is missing may be what all the others waited for.
    whole = (meetings.meeting >= 0) & (members >= np.where(stated > 0, stated, ranks_of(study.run)))
    known = (whole | (meetings.partner >= 0)) & (size >= 0)
    if not known.any():
        return None
    chosen = np.flatnonzero(known & (size >= _LARGE_BYTES))
    if not len(chosen):
        return Suspect("slow-link", "fast-link", Change(), alibi="no message reaches 1 MiB")
    sent = _bytes_on_link(study, members, whole)[chosen]
    expected = _link_bytes_per_s(study, bool(on_host[chosen].all())) * _REACHABLE
    good_s = sent / expected + np.where(on_host, _LATENCY_ON_HOST_S, _LATENCY_S)[chosen]
    moving_s = meetings.moving_s[chosen]
    figures = f"large messages move at {sent.sum() / max(moving_s.sum(), 1e-9) / 1e9:.3g} GB/s"
    slow = moving_s > _SLOW * good_s
    return Suspect(
        "slow-link",
        "fast-link",
        changes.moved_in(model, chosen[slow], good_s[slow]),
        evidence=f"Once every rank has come, {figures}, "
        f"{how_often(study, len(chosen) / len(study.ranks))}.",
        advice=(
            "They go through the host's sockets: use NCCL for tensors on a GPU, or send less."
            if on_host[chosen].all()
            else "Check with NCCL_DEBUG=INFO and nvidia-smi topo -m that they take NVLink or RDMA, "
            "and no socket."
        )
        + f" The prediction is for {expected / 1e9:.3g} GB/s.",
        alibi=figures,
        doubt=(0.5, 1.3),
    )


def _bytes_on_link(study: Study, members: Ints, collective: Flags) -> Floats:
    """In a ring each rank sends all but its own part, and for an all-reduce twice."""
    keys = [key for rank in study.ranks for key in rank.exchanges.key]
    twice = np.array(["allreduce" in key.lower().replace("_", "") for key in keys], bool)
    share = np.where(collective, (1 + twice) * (1 - 1 / members), 1.0)
    return np.asarray(study.model.of_exchanges("size_bytes") * share)


def _link_bytes_per_s(study: Study, on_host: bool) -> float:
    link = study.peaks.link_bytes_per_s if study.peaks else None
    if on_host or not link:
        return _NETWORK_BYTES_PER_S
    devices = {rank.process.device.index for rank in study.ranks if rank.process.device}
    one_host = ranks_of(study.run) == len(devices) <= _MOST_ON_ONE_HOST
    return link if one_host else min(link, _NETWORK_BYTES_PER_S)
