"""How much of a change between two summaries their traffic alone could have brought about.

A time is taken to follow the lengths and the number of requests anywhere from not at all to in
proportion. Only a change beyond that is the server's.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean

from msgspec.structs import replace

from stallscope.comparison.metrics import E2E_PER_TOKEN, STEP, Criterion
from stallscope.comparison.results import StageComparison, Verdict
from stallscope.comparison.samples import StageSample
from stallscope.comparison.stages import judge, summaries
from stallscope.comparison.summary import Traffic, quotient

Side = Sequence[StageSample]

_SAME = 1.05
_WORDS = {
    "prompt_tokens": "prompt tokens a request",
    "output_tokens": "output tokens a request",
    "prompt_ratio": "prompt tokens for each output token",
    "uncached_tokens": "uncached prompt tokens a request",
    "in_flight": "requests in flight",
    "batch": "sequences or tokens in a step",
}
_OF_REQUESTS = ("e2e_ms", "ttft_ms", "e2e_p99_ms", "ttft_p99_ms")
_THROUGHPUT = "output_tokens_per_s"


def mean_traffic(side: Side) -> Traffic:
    each = [asdict(one.traffic) for one in summaries(side)]
    columns = {name: [one[name] for one in each] for name in each[0]}
    return Traffic(**{n: geometric_mean(own) if all(own) else own[0] for n, own in columns.items()})


def has_the_same_load(a: Side, b: Side) -> bool:
    """Both were told to send the same. Then a longer queue or a larger batch is the server's."""
    loads = {(s.level, one.load) for s in (*a, *b) for one in summaries([s])}
    if len(loads) > 1 or loads.pop()[1] is None:
        return False
    # At a fixed rate, longer requests pile up.
    return a[0].stage.closed_loop or not _grown(a, b, ("prompt_tokens", "output_tokens"))


def beyond_traffic(
    stage: StageComparison, a: Side, b: Side, criterion: Criterion
) -> tuple[StageComparison, str]:
    """The stage without a verdict that the traffic could account for, and then the reason."""
    if stage.verdict is Verdict.INCONCLUSIVE:
        return stage, ""
    name, timed = criterion.metric, stage.metrics[criterion.metric]
    one, other = map(asdict, map(mean_traffic, (a, b)))
    crowd = "in_flight" if name in (*_OF_REQUESTS, E2E_PER_TOKEN, _THROUGHPUT) else "batch"
    undecided = replace(stage, verdict=Verdict.INCONCLUSIVE)
    same_load = has_the_same_load(a, b)
    if not (same_load or (one[crowd] and other[crowd])):
        whose = " and ".join(side for side, own in (("A", one), ("B", other)) if not own[crowd])
        return undecided, f"the load on {whose} is not known"
    if name == _THROUGHPUT and not same_load:
        return undecided, "the sides ran under different loads"
    per_request = "output_tokens" if name in _OF_REQUESTS else "prompt_ratio"
    lengths = _grown(a, b, ("prompt_tokens", "uncached_tokens", per_request))
    crowds = {} if same_load else _grown(a, b, [crowd])
    factors = [1.0, *(1 / f if name == _THROUGHPUT else f for f in lengths.values())]
    more = _less_losses(crowds.get(crowd, 1.0), one["lost_share"], other["lost_share"])
    least, most = min(factors) * min(more, 1), max(factors) * max(more, 1)
    # A queue or a tail can grow out of all proportion.
    if crowds and (name.startswith(("ttft", "longest")) or "p99" in name):
        least, most = (least, math.inf) if crowds[crowd] > 1 else (1e-18, most)
    assert timed.low and timed.high
    widened = replace(timed, low=timed.low / most, high=timed.high / least)
    if judge(name, widened, criterion.margin) is stage.verdict:
        return stage, ""
    said = (f"{one[n]:,.3g} against {other[n]:,.3g} {_WORDS[n]}" for n in lengths | crowds)
    work = "steps" if name == STEP else "traffic"
    return undecided, f"the sides' {work} could account for that: {', '.join(said)}"


def _grown(a: Side, b: Side, names: Sequence[str]) -> dict[str, float]:
    one, other = mean_traffic(a), mean_traffic(b)
    factors = {name: quotient(getattr(other, name), getattr(one, name)) for name in names}
    return {name: f for name, f in factors.items() if f and max(f, 1 / f) > _SAME}


def _less_losses(grown: float, a_share: float | None, b_share: float | None) -> float:
    """At the same rate, an engine that its host slows holds so many more requests."""
    if a_share is None or b_share is None or max(a_share, b_share) >= 1:
        return grown
    return sorted((1.0, grown * (1 - b_share) / (1 - a_share), grown))[1]
