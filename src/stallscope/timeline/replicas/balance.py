"""Compares replicas by their counters alone: their speed at like work, and their shares of it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from stallscope.engines.engine import Signal
from stallscope.run.manifest import ServingRole
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.assumptions import BATCH_COST_UNKNOWN
from stallscope.timeline.replicas.counted import Counted
from stallscope.timeline.replicas.routing import Routing
from stallscope.timeline.replicas.speeds import Steps, among_peers, compare_steps, steps_by_size

_LEAST_STEPS, _LEAST_REQUESTS, _LEAST_WINDOWS = 30, 5, 8
# Means of few requests are this far off, over the root of their number, and more with prefills.
_SCATTER = 0.25
# Steps without a prefill stand for all, if they are this share of them.
_PLAIN_SHARE = 0.15
_CONFIDENCE, _ELASTICITY_MARGIN = 0.975, 0.1
# The weights cost a step at least as much as this much context does.
_WEIGHTS_AS_TOKENS = 256
# For an engine that counts no requests, and whose gauges were not followed.
_TOKENS_OF_A_REQUEST = 200


@dataclass(frozen=True)
class Pool:
    """Replicas that should be alike. Every array goes with `names`.

    `slowness` is at least how many times as long as the usual replica's its steps take for the
    same work, or NaN. `speedup_if_even` is the least that equal shares would gain.
    """

    names: list[str]
    routing: Routing
    slowness: Floats
    speedup_if_even: float


def judge_replicas(
    counted: Mapping[str, Counted],
    *,
    weights: Mapping[str, float] | None = None,
    kinds: Mapping[str, str] | None = None,
    odd: Collection[str] = (),
) -> list[Pool]:
    """All must have been up for the same period. Only those of one of the `kinds`, and of one
    role, are compared. The `odd` ones serve other weights, and are no measure for the rest.
    """
    roles, pools = find_roles(counted), defaultdict(list)
    for name in counted:
        pools[roles.get(name), (kinds or {}).get(name)].append(name)
    judged = []
    for names in (names for names in pools.values() if len(names) > 1):
        every = [counted[name] for name in names]
        stated = np.array([(weights or {}).get(name, 1.0) for name in names])
        routing = Routing(_requests(every), np.array([one.request_s for one in every]), stated)
        slowness = among_peers(_slowness, every, [name in odd for name in names])
        judged.append(Pool(names, routing, slowness, _speedup_if_even(every, routing, slowness)))
    return judged


def find_roles(counted: Mapping[str, Counted]) -> dict[str, ServingRole]:
    """A router asks a prefill server for one token, and sends a decode server the same prompt."""
    served = {name: one for name, one in counted.items() if one.requests}
    first = {name for name, one in served.items() if one.output_tokens <= (one.requests or 0) + 1}
    prefill, decode = (
        sum((one for name, one in served.items() if (name in first) is side), Counted())
        for side in (True, False)
    )
    enough = min(prefill.requests or 0, decode.requests or 0) >= _LEAST_REQUESTS
    if not (enough and 0.5 <= ratio(prefill.prompt_tokens, decode.prompt_tokens) <= 2):
        return {}
    return {name: "prefill" if name in first else "decode" for name in served}


def _requests(every: Sequence[Counted]) -> Floats:
    """Without counts, a replica got more only as far as both its prompts and its answers say."""
    if all(one.requests is not None for one in every):
        return np.array([one.requests for one in every])
    tokens = np.array([(one.prompt_tokens, one.output_tokens) for one in every])
    shares = ratio(tokens, tokens.sum(axis=0))
    shares = np.median([*shares.T, np.full(len(every), 1 / len(every))], axis=0)
    count = sum(one.seen_leaving for one in every) or tokens[:, 1].sum() / _TOKENS_OF_A_REQUEST
    return np.asarray(np.rint(count * ratio(shares, shares.sum())))


def _slowness(every: Sequence[Counted]) -> Floats:
    elasticity, context = batch_elasticity(every), _context(every)
    plain = compare_steps([_plain_steps(one) for one in every], elasticity)
    plain /= np.maximum(context / np.quantile(context, 0.5, method="lower"), 1)
    return np.where(np.isnan(plain), _by_means(every, elasticity, context), plain)


def _plain_steps(own: Counted) -> Steps:
    table = steps_by_size(own.plain)
    enough = table.counts.sum() >= _PLAIN_SHARE * own.steps
    return table if enough else steps_by_size({})


def _by_means(every: Sequence[Counted], elasticity: float, context: Floats) -> Floats:
    """Each one's token gap, over the most that the usual replica could take for its steps."""
    gap_s, batch, steps, prefilled, tokens = np.array(
        [(c.token_gap_s, c.batch, c.steps, c.prefilled_tokens, c.output_tokens) for c in every]
    ).T
    steps = np.where(steps > 0, steps, tokens / batch)
    known = (steps >= _LEAST_STEPS) & (gap_s > 0)
    if known.sum() < 2:
        return np.full(len(every), np.nan)

    def more(work: Floats) -> Floats:
        """A row for each replica, and a column for each that it is held against."""
        return np.asarray(ratio(work[:, None], work[known]).clip(min=1))

    share = ratio(np.array(list(map(_prefill_s, every))), steps * gap_s).clip(0, 1)[known]
    counts = _counts(every).clip(min=1)
    chance = 1 + (_SCATTER + share) / np.sqrt(np.minimum(counts[:, None], counts[known]))
    growth = (1 - share) * more(batch) ** elasticity + share * more(ratio(prefilled, steps))
    # Against itself, a replica is no slower.
    chance[np.flatnonzero(known), np.arange(known.sum())] = 1
    most_s = gap_s[known] * growth * more(context) * chance
    usual_s = np.quantile(most_s, 0.5, axis=1, method="lower")
    return np.where(known, ratio(gap_s, usual_s), np.nan)


def _prefill_s(own: Counted) -> float:
    """At most. A request's prefill time holds a step that the others would have taken anyway."""
    if Signal.PREFILL_TOTAL_S in own.gains:
        return own.gained(Signal.PREFILL_TOTAL_S)
    if f"{Signal.PREFILL_S}.sum" not in own.gains:
        return own.steps * own.token_gap_s / 2
    seconds, count = (own.gained(f"{Signal.PREFILL_S}.{part}") for part in ("sum", "count"))
    return max(seconds - count * own.token_gap_s, seconds / 2)


def _context(every: Sequence[Counted]) -> Floats:
    """In proportion to the most that a sequence can cost a step."""
    tokens = np.array([one.prompt_tokens + one.output_tokens / 2 for one in every])
    return np.asarray(_WEIGHTS_AS_TOKENS + ratio(tokens, _counts(every)))


def _counts(every: Sequence[Counted]) -> Floats:
    counts = np.array([one.requests or one.seen_leaving for one in every], float)
    tokens = np.array([one.output_tokens for one in every])
    return counts if counts.any() else tokens / _TOKENS_OF_A_REQUEST


def batch_elasticity(every: Sequence[Counted]) -> float:
    """A step grows at most with this power of the batch, by each replica's own windows.

    The slowest is also left out, since its stalls make both its steps and its batches grow.
    """
    return min(_elasticity(every), _elasticity(sorted(every, key=lambda c: c.token_gap_s)[:-1]))


def _elasticity(every: Sequence[Counted]) -> float:
    n, x, y, xx, xy, yy = np.array([one.moments for one in every], float).reshape(-1, 6).T
    xx, xy, yy = ((ab - ratio(a * b, n)).sum() for ab, a, b in ((xx, x, x), (xy, x, y), (yy, y, y)))
    freedom = n.sum() - np.count_nonzero(n) - 1
    if freedom < _LEAST_WINDOWS or xx < 1e-3:
        return 1.0
    error = np.sqrt(max(yy - xy * xy / xx, 0) / freedom / xx)
    return float(
        min(max(xy / xx, 0) + stdtrit(freedom, _CONFIDENCE) * error + _ELASTICITY_MARGIN, 1)
    )


def _speedup_if_even(every: Sequence[Counted], routing: Routing, slowness: Floats) -> float:
    """Time grows faster than load, so at equal shares it is at most the mean of today's times."""
    tokens = np.array([one.output_tokens for one in every])
    if (busiest := routing.overloaded) is None or not tokens[busiest]:
        return 1.0
    each_s, full = ratio(routing.seconds, tokens), every[busiest]
    each_s[busiest] /= np.fmax(slowness[busiest], 1)
    # An idle replica would serve without a queue, and in batches of one.
    alone_s = each_s[busiest] * (1 - ratio(full.waiting_s, full.request_s))
    each_s[tokens == 0] = alone_s / (1 + BATCH_COST_UNKNOWN.value * (full.batch - 1))
    return float(ratio(each_s @ tokens / tokens.sum(), each_s.mean()))
