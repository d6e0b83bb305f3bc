"""Whether an engine's own work takes what it should."""

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.overheads import say_phase
from stallscope.diagnosis.verdict import Assessment, Speed
from stallscope.signals.requests import prompt_sizes
from stallscope.timeline.costs.expected import Expectation
from stallscope.timeline.costs.phases import PhaseCost, decode_steps
from stallscope.timeline.costs.suspects import Symptoms, likeliest, rank_suspects
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

# Times what is expected: over decode and prefill together, and for either unless a setting is
# likely to slow it.
_NORMAL, _NORMAL_PHASE = 1.2, 1.35
# An engine that is this much quicker than its reference has other kernels, and may itself be slow.
_UNLIKE_REFERENCE, _NEAR_FLOOR = 0.6, 2.0
_LEAST_JUDGED_SHARE = 0.8
_MENTIONED_SHARE = 0.1
_LONG_WAIT_SHARE = 0.2
_IDLE_CORES = 1.5
_MOST_NAMED = 3


def check_speed(seen: LoadEvidence) -> Speed:
    """An excess is a finding, so a speed is either normal or not known to be."""
    expectation = seen.account.expectation
    if isinstance(expectation, str):
        return Speed(Assessment.UNKNOWN, expectation)
    named = dict(zip(("a decode step", "a prefill"), seen.account.phases, strict=True))
    judged = {name: cost for name, cost in named.items() if cost.expected and cost.seconds}
    share = sum(cost.share for cost in judged.values())
    if share < _LEAST_JUDGED_SHARE:
        return Speed(Assessment.UNKNOWN, "too few of the steps could be compared with a reference")
    figures = "; ".join(say_phase(n, c) for n, c in judged.items() if c.share >= _MENTIONED_SHARE)
    # A phase that is quicker than expected does not make up for a slow one.
    slowness = share / sum(cost.share / max(cost.slowness, 1) for cost in judged.values())
    slowest = max(cost.slowness for cost in judged.values() if cost.share >= _MENTIONED_SHARE)
    others = _likely_settings(seen, expectation)
    if slowness > _NORMAL or slowest > (_NORMAL if others else _NORMAL_PHASE):
        if any(cost.slowness > max(cost.least_slowness, _NORMAL) for cost in judged.values()):
            others.append("the kernels for so short a prefill")
        reasons = " or ".join(("a slow or shared machine", *others))
        return Speed(Assessment.UNKNOWN, f"{figures}, which {reasons} may account for")
    if (waited := _share_behind_decode(seen.timeline)) >= _LONG_WAIT_SHARE:
        late = f"{waited:.0%} of request time passed in others' decode steps before a first token"
        return Speed(Assessment.UNKNOWN, f"{figures}, but {late}")
    if not seen.timeline.on_gpu and any(map(_is_unlike_reference, judged.values())):
        return Speed(Assessment.UNKNOWN, f"{figures}, so the reference does not fit this build")
    if (
        seen.timeline.on_gpu
        and not expectation.rates.flops_per_s
        and named["a prefill"].share >= _MENTIONED_SHARE
    ):
        return Speed(Assessment.UNKNOWN, "prefill matters here, and the GPU's peak is not known")
    if expectation.cores > _IDLE_CORES * expectation.threads:
        used = f"the engine uses {expectation.threads} of its {expectation.cores} cores"
        return Speed(Assessment.UNKNOWN, f"{used}; on those, {figures}")
    return Speed(Assessment.HEALTHY, figures)


def _share_behind_decode(timeline: RequestTimeline) -> float:
    before = timeline.admission.arrived_s, timeline.times.first_s
    return float(timeline.spent_s(State.DECODE, before).sum() / timeline.total_s)


def _likely_settings(seen: LoadEvidence, expectation: Expectation) -> list[str]:
    decode, prefill = (max(cost.slowness - 1, 0.0) for cost in seen.account.phases)
    tokens = float(prompt_sizes(seen.timeline.requests).mean())
    sequences, tried = decode_steps(seen.timeline)[1], seen.account.fields is not None
    symptoms = Symptoms(
        decode, prefill, tokens, sequences, seen.timeline.on_gpu, fields_tried=tried
    )
    suspects = likeliest(rank_suspects(seen.run, expectation, symptoms))
    return [one.label for one in suspects[:_MOST_NAMED]]


def _is_unlike_reference(cost: PhaseCost) -> bool:
    """Below the floor, it multiplies with units that were not measured, such as AMX."""
    far = cost.expected and not 1 <= cost.seconds / cost.expected.floor_s <= _NEAR_FLOOR
    return bool(far and cost.share >= _MENTIONED_SHARE and cost.slowness < _UNLIKE_REFERENCE)
