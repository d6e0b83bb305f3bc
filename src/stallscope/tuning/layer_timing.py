"""Measures the best tiles again as whole layers, and takes only what beats the noise."""

import math
import statistics
import time

from stallscope.comparison.experiment_results import Speedup
from stallscope.comparison.intervals import t_quantile
from stallscope.run.tuning import Config, LayerTiming
from stallscope.tuning import dense
from stallscope.tuning.configs import Key
from stallscope.tuning.journal import Journal, Timings
from stallscope.tuning.ranges import DEFAULT, changes, choose, penalty
from stallscope.tuning.search import Search

_CONFIDENCE = 0.99
_BEST_TILES = 3
# Between two sizes that differ by more than these, in time and in tokens, one more is measured.
_STEEP, _WIDE = 1.1, 1.15


def gain_of(timing: LayerTiming) -> Speedup:
    """Each round is paired with the default's, so a drift of the clock cancels."""
    logs = [
        math.log(theirs / ours) for ours, theirs in zip(timing.us, timing.default_us, strict=False)
    ]
    mean, error = statistics.fmean(logs), statistics.stdev(logs) / math.sqrt(len(logs))
    half = t_quantile(len(logs) - 1, _CONFIDENCE) * error
    return Speedup(math.exp(mean), math.exp(mean - half), math.exp(mean + half))


def layer_times(measured: Timings, *, wins_only: bool) -> dict[int, dict[Key, float]]:
    """In microseconds, on the scale of the default's first measurement."""
    times = {}
    for tokens, timings in sorted(measured.items()):
        gains = {k: gain_of(f) for k, f in timings.items() if min(len(f.us), len(f.default_us)) > 1}
        if DEFAULT in gains:
            default_us = statistics.median(timings[DEFAULT].us)
            times[tokens] = {
                key: default_us / gain.speedup
                for key, gain in gains.items()
                if key == DEFAULT or (gain.low or 0) > 1 or not wins_only
            }
    return times


def time_layers(search: Search, deadline: float) -> None:
    scope, measurer = search.scope, search.measurer

    def combined(tokens: int, rank: int) -> Config:
        each = (search.best(tokens, part)[: rank + 1] for part in scope.family.parts)
        return {knob: value for best in each if best for knob, value in best[-1].items()}

    def compare(entries: dict[int, list[Config]]) -> None:
        most = scope.family.most_tokens
        measurer.compare({n: [c for c in own if n <= (most(c) or n)] for n, own in entries.items()})

    search.announce(f"Timing whole layers: 0 of {len(scope.tokens)} done")
    best = {n: [combined(n, rank) for rank in range(_BEST_TILES)] for n in scope.tokens}
    layer_kernels = scope.family.layer_kernels(scope.opened.target.shape, scope.opened.device)
    compare(
        {
            n: [*own, *(c | scope.family.extras(n) for c in own), *layer_kernels]
            for n, own in best.items()
        }
    )
    compare(_neighbours_winners(measurer.journal))
    while time.monotonic() < deadline and (between := _around_cliffs(measurer.journal)):
        search.announce(f"Around cliffs: 0 of {len(between)} done")
        measurer.describe(list(between))
        compare(between)


def time_dense_projections(search: Search) -> None:
    scope, measurer = search.scope, search.measurer
    if scope.dense and scope.family.tunes_dense(scope.opened.device):
        search.announce("Timing dense projections")
        sizes = [tokens for tokens in scope.tokens if tokens <= dense.MOST_TOKENS]
        # One loss ends it, since each would cost a new worker.
        all(measurer.time_dense(matrix, tokens) for matrix in scope.dense for tokens in sizes)


def _neighbours_winners(journal: Journal) -> dict[int, list[Config]]:
    """A range can span only the sizes at which its configuration was measured."""
    times = layer_times(journal.layer_timings, wins_only=True)
    winners = [dict(min(each, key=each.__getitem__)) for each in times.values()]
    return {tokens: winners[max(place - 2, 0) : place + 3] for place, tokens in enumerate(times)}


def _around_cliffs(journal: Journal) -> dict[int, list[Config]]:
    chosen = choose(layer_times(journal.layer_timings, wins_only=True))
    times = layer_times(journal.layer_timings, wins_only=False)
    return {
        middle: [dict(chosen[below]), dict(chosen[above])]
        for below, above in changes(chosen)
        if above > max(below + 1, _WIDE * below)
        and penalty(times, chosen, below, above) > _STEEP
        and (middle := (below + above) // 2) not in journal.layer_timings
    }
