"""Sets each replica against the others of its group at the same time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from stallscope.causes import slow_replica
from stallscope.causes.base.candidate import Candidate
from stallscope.diagnosis.fleet.counted import compare_replicas
from stallscope.diagnosis.history.replica import ReplicaHistory, Span, Trouble
from stallscope.engines.engine import Signal
from stallscope.signals.series import Total, true_runs
from stallscope.timeline.replicas.counted import Counted
from stallscope.timeline.state import State
from stallscope.units import counted
from stallscope.whatif.scenario import Scenario

# A difference that lasts is looked for in so many blocks of the time, each of so many windows.
_MOST_BLOCKS, _WINDOWS, _LEAST_BLOCK_STEPS = 12, 12, 24
_CALM_SHARE = 0.8
# Only the costliest are checked against the routing, which takes all replicas' counters.
_MOST_ROUTED = 50


def compare_peers(replicas: Iterable[ReplicaHistory], span_s: Span, step_s: float) -> None:
    """Renames the troubles that the others show to be a replica's own, and adds lasting ones."""
    groups = defaultdict(list)
    for one in replicas:
        groups[one.replica.group].append(one)
    for group in (group for group in groups.values() if len(group) > 1):
        costs = sorted((t.lost_s for one in group for t in one.troubles), reverse=True)
        least_s = min(costs[:_MOST_ROUTED], default=0)
        renamed = [
            [_routed(t, one, group) if t.lost_s >= least_s else t for t in one.troubles]
            for one in group
        ]
        renamed = [
            [_alone(t, one, group) for t in own] for one, own in zip(group, renamed, strict=True)
        ]
        lasting = list(_lasting(group, span_s, step_s))
        for one, own in zip(group, renamed, strict=True):
            added = [t for t in lasting if t.place == one.place]
            # Its queues in that time are symptoms.
            one.troubles = added + [t for t in own if not (t.is_of_traffic and _overlaps(t, added))]


def _alone(trouble: Trouble, own: ReplicaHistory, group: Sequence[ReplicaHistory]) -> Trouble:
    """Steps that are slow for no known reason are the replica's own fault if others' are not."""
    first = trouble.found[0]
    if State.SLOW_STEPS not in first.scenario.removed or first.culprit:
        return trouble
    shares = [_calm_share(one, trouble.span_s) for one in group if one is not own]
    calm = sum(share >= _CALM_SHARE for share in shares if share is not None)
    if not calm or 2 * calm < sum(share is not None for share in shares):
        return trouble
    evidence = f"{first.evidence} Meanwhile {counted(calm, 'other replica')} worked normally."
    first = replace(first, cause=slow_replica.CAUSE.id, evidence=evidence)
    return replace(trouble, found=(first, *trouble.found[1:]))


def _routed(trouble: Trouble, own: ReplicaHistory, group: Sequence[ReplicaHistory]) -> Trouble:
    """More traffic on one replica is the router's doing, if the others had room."""
    first = trouble.found[0]
    if not trouble.is_of_traffic:
        return trouble
    present = [one for one in group if _is_present(one, trouble.span_s)]
    if sum(_calm_share(one, trouble.span_s) in (None, 1) for one in present) < len(present) / 2:
        return trouble
    for name, found in _compared(present, trouble.span_s):
        if name == own.replica.name and found.scenario.even_routing:
            states = frozenset(s for one in trouble.found for s in one.scenario.removed)
            evidence = f"{first.evidence} {found.evidence}"
            found = replace(
                found, evidence=evidence, lost_s=trouble.lost_s, scenario=Scenario(states)
            )
            return replace(trouble, found=(found,))
    return trouble


def _lasting(group: Sequence[ReplicaHistory], span_s: Span, step_s: float) -> Iterator[Trouble]:
    """A replica that is always slower, or busier, has no normal period to show that."""
    count = int(np.clip((span_s[1] - span_s[0]) / step_s / _LEAST_BLOCK_STEPS, 1, _MOST_BLOCKS))
    edges = np.linspace(*span_s, count + 1).tolist()
    blocks: dict[tuple[str, str], dict[int, Candidate]] = defaultdict(dict)
    for number, block_s in enumerate(pairwise(edges)):
        present = [one for one in group if _is_present(one, block_s)]
        calm = [one for one in present if not _is_slowed(one, block_s)]
        for name, found in _compared(calm, block_s):
            # The others' shares grow where a router passes over a replica in trouble.
            if len(calm) == len(present) or not found.scenario.even_routing:
                blocks[name, found.cause][number] = found
    by_name = {one.replica.name: one for one in group}
    taken = {name: np.zeros(count, bool) for name in by_name}
    for (name, _), own in blocks.items():
        flags = np.isin(np.arange(count), list(own)) & ~taken[name]
        taken[name] |= flags
        # One block of many may differ by chance.
        for first, end in (
            run for run in true_runs(flags).tolist() if np.ptp(run) >= min(count, 2)
        ):
            each = [own[number] for number in range(first, end)]
            found = replace(each[len(each) // 2], lost_s=sum(one.lost_s for one in each))
            state = State.LARGER_BATCH if found.scenario.even_routing else State.SLOW_STEPS
            if trouble := by_name[name].lasting((edges[first], edges[end]), found, state):
                yield trouble


def _compared(group: Sequence[ReplicaHistory], span_s: Span) -> list[tuple[str, Candidate]]:
    every = {one.replica.name: _counted(one, span_s) for one in group}
    return [(name, found) for name, found in compare_replicas(every) if found.lost_s > 0]


def _counted(replica: ReplicaHistory, span_s: Span) -> Counted:
    slices, during = replica.slices, replica.slices.during(*span_s)
    own = slices.edges[during.start : during.stop + 1]
    edges = np.linspace(*span_s, min(max(len(own) - 1, 1), _WINDOWS) + 1)
    amounts = {Signal.RUNNING.value: slices.work.running_s, Signal.WAITING: slices.work.waiting_s}
    amounts = {name: each[during] for name, each in amounts.items()} | slices.gains_in(during)
    sums = {name: Total.of_slices(own, each).per_slice(edges) for name, each in amounts.items()}
    total = Counted()
    for place, length_s in enumerate(np.diff(edges).tolist()):
        gains = {name: float(each[place]) for name, each in sums.items()}
        means = {name: gains[name] / length_s for name in (Signal.RUNNING.value, Signal.WAITING)}
        total += Counted.of(gains, means, length_s)
    return total


def _overlaps(trouble: Trouble, others: Iterable[Trouble]) -> bool:
    own = trouble.slices
    return any(own.start < one.slices.stop and one.slices.start < own.stop for one in others)


def _is_slowed(replica: ReplicaHistory, span_s: Span) -> bool:
    """By something that its own normal periods show, or for most of that time."""
    during = replica.slices.during(*span_s)
    others = (one for one in replica.troubles if one.timeline and not one.is_of_traffic)
    block = Trouble(replica.place, during, span_s, ())
    return _overlaps(block, others) or bool(replica.calm[during].mean() < 0.5)


def _is_present(replica: ReplicaHistory, span_s: Span) -> bool:
    """Throughout, and without a restart."""
    slices, slack_s = replica.slices, (span_s[1] - span_s[0]) / 10
    covers = slices.edges[0] <= span_s[0] + slack_s and slices.edges[-1] >= span_s[1] - slack_s
    return bool(covers and not slices.interrupted[slices.during(*span_s)].any())


def _calm_share(peer: ReplicaHistory, span_s: Span) -> float | None:
    """Of its tokens in that time. None if it had none."""
    tokens = peer.slices.work.tokens[during := peer.slices.during(*span_s)]
    return float(tokens[peer.calm[during]].sum() / tokens.sum()) if tokens.any() else None
