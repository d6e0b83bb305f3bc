"""The fewest ranges of tokens that stay near the best at every measured size."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from stallscope.run.tuning import Range
from stallscope.tuning.configs import Key

TOLERANCE = 0.03
DEFAULT: Key = ()

# For each size, the time of each configuration that was measured there.
Times = Mapping[int, Mapping[Key, float]]

_CLIFF = 1.5
_ROUNDING = 1 + 1e-9


class Cliff(msgspec.Struct, frozen=True):
    """The choice on one side takes `factor` times as long as the choice on the other, there."""

    below_tokens: int
    above_tokens: int
    factor: float


@dataclass(frozen=True)
class _Path:
    cost: tuple[int, float]
    key: Key
    before: "_Path | None"


def choose(times: Times) -> dict[int, Key]:
    """Of the choices with the fewest changes, the fastest. The default wins where it will do."""
    sizes, paths = sorted(times), dict[Key, _Path]()
    for tokens in sizes:
        best = min(times[tokens].values())
        leader = min(paths.values(), key=lambda path: path.cost, default=None)
        ranges, loss = leader.cost if leader else (0, 0.0)
        longer = {}
        for key, took in sorted(times[tokens].items(), key=repr):
            if took <= best * (1 + TOLERANCE) * _ROUNDING:
                cost, before = (ranges + 1, loss), leader
                if key in paths and paths[key].cost <= cost:
                    cost, before = paths[key].cost, paths[key]
                own = math.log(took / best) if key != DEFAULT else -TOLERANCE
                longer[key] = _Path((cost[0], cost[1] + own), key, before)
        paths = longer
    path, keys = min(paths.values(), key=lambda path: path.cost, default=None), []
    while path:
        keys.append(path.key)
        path = path.before
    return dict(zip(sizes, reversed(keys), strict=True))


def ranges_of(
    times: Times,
    chosen: Mapping[int, Key],
    most_tokens: Callable[[Key], int | None] = lambda key: None,
) -> tuple[Range, ...]:
    """From the least measured size to the greatest, with no gap."""
    if not chosen:
        return ()
    ends = [(below, _last_before(times, chosen, below, above)) for below, above in changes(chosen)]
    ranges, start = [], min(chosen)
    for tokens, end in (*ends, (max(chosen), max(chosen))):
        end = min(end, most_tokens(chosen[tokens]) or end)
        ranges.append(Range(start, end, dict(chosen[tokens]) or None))
        start = end + 1
    return tuple(ranges)


def combined(tables: Sequence[Sequence[Range]]) -> tuple[Range, ...]:
    """One table with the knobs of all. Their ranges must have ends."""
    spans = [span for table in tables for span in table]
    starts = sorted({n for span in spans for n in (span.min_tokens, (span.max_tokens or 0) + 1)})
    ranges: list[Range] = []
    for start, end in itertools.pairwise(starts):
        configs = (span.config or {} for span in spans if span.holds(start))
        config = {knob: value for each in configs for knob, value in each.items()} or None
        first = ranges.pop().min_tokens if ranges and ranges[-1].config == config else start
        ranges.append(Range(first, end - 1, config))
    return tuple(ranges)


def changes(chosen: Mapping[int, Key]) -> list[tuple[int, int]]:
    return [(a, b) for a, b in itertools.pairwise(sorted(chosen)) if chosen[a] != chosen[b]]


def penalty(times: Times, chosen: Mapping[int, Key], below: int, above: int) -> float:
    """The most that either choice was seen to lose on the other's side."""
    return max(
        times[here].get(chosen[there], 0) / times[here][chosen[here]]
        for here, there in ((below, above), (above, below))
    )


def cliffs_of(times: Times, chosen: Mapping[int, Key]) -> tuple[Cliff, ...]:
    found = (Cliff(*pair, penalty(times, chosen, *pair)) for pair in changes(chosen))
    return tuple(cliff for cliff in found if cliff.factor >= _CLIFF)


def _last_before(times: Times, chosen: Mapping[int, Key], below: int, above: int) -> int:
    """Sizes that were not measured go to the default, or else by where the two times cross."""
    low, high = chosen[below], chosen[above]
    if DEFAULT in (low, high):
        return above - 1 if low == DEFAULT else below
    share = 0.5
    if high in times[below] and low in times[above]:
        lead = max(times[below][high] - times[below][low], 0)
        lag = max(times[above][low] - times[above][high], 0)
        share = lead / (lead + lag) if lead + lag else share
    return min(below + int(share * (above - below)), above - 1)
