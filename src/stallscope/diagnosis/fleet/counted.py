"""The causes that a comparison of the replicas' counters shows, for a watch or a past period."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.evidence import RouterEvidence, SpeedEvidence
from stallscope.causes.base.registry import detect_all
from stallscope.signals.series import Range, ratio
from stallscope.timeline.replicas.balance import Pool, judge_replicas
from stallscope.timeline.replicas.counted import Counted
from stallscope.whatif.gains import Savings

# Of the saving. Means leave out how a queue or the clients would react.
_LEAST, _MOST = 0.6, 1.6


class Located(NamedTuple):
    """`replica` is empty for a candidate that is ruled out for all."""

    replica: str
    candidate: Candidate


def compare_replicas(
    counted: Mapping[str, Counted],
    *,
    explained_s: Mapping[str, float] | None = None,
    weights: Mapping[str, float] | None = None,
    kinds: Mapping[str, str] | None = None,
    odd: Collection[str] = (),
) -> list[Located]:
    """Candidates with their savings, in request-seconds. See `judge_replicas` for the arguments.

    `explained_s` is what each replica whose host was seen lost to named stops and slowdowns.
    """
    pools = judge_replicas(counted, weights=weights, kinds=kinds, odd=odd)
    return [found for pool in pools for found in causes_in(pool, explained_s or {})]


def causes_in(pool: Pool, explained_s: Mapping[str, float]) -> Iterator[Located]:
    routing, names = pool.routing, pool.names
    if not (total_s := float(routing.seconds.sum())):
        return
    shares = ratio(np.array([explained_s.get(name, 0.0) for name in names]), routing.seconds)
    # What every replica loses is in the usual one's steps too.
    shares = (shares - np.quantile(shares, 0.5, method="lower")).clip(0, 1)
    for place in np.flatnonzero((pool.slowness > 1) & (routing.seconds > 0)).tolist():
        own_s, share = float(routing.seconds[place]), float(shares[place])
        seen = SpeedEvidence(
            slowness=float(pool.slowness[place]) * (1 - share),
            allowance=routing.allowance(place),
            total_s=own_s,
            on_host_s=share * own_s,
            known_s=share * own_s,
            saw_host=names[place] in explained_s,
        )
        yield from (Located(names[place], _with_savings(one, own_s)) for one in detect_all(seen))
    slowness = {p: None if np.isnan(s) else s for p, s in enumerate(pool.slowness.tolist())}
    router = RouterEvidence(routing, names, slowness, total_s, partial(float, pool.speedup_if_even))
    for found in detect_all(router):
        name = names[routing.overloaded or 0] if found.lost_s else ""
        yield Located(name, _with_savings(found, total_s))


def _with_savings(found: Candidate, of_s: float) -> Candidate:
    lost_s = found.lost_s
    alone_s = Range(_LEAST * lost_s, lost_s, min(_MOST * lost_s, (lost_s + of_s) / 2))
    return replace(found, savings=Savings(alone_s, lost_s))
