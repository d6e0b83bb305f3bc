"""Some requests ask for many choices or for costly sampling options. Every request that shares a
step with them waits for that work.

Steps with a request that has more choices or options than the load's plainest take longer than
steps without, and its tokens may saturate the API server. In a watch, the plainest kind must make
up a tenth of the requests. The prediction is for those requests leaving, or asking for no more than
the others.

Fields that the whole load has are timed by [trials](method.md#trials) without them, from the URL
alone. A costly sampler among the server's own flags shows as slow decode steps.

Without the probe, a load finds it where `/metrics` shows other clients with short prompts and at
least twice our `n`. The loss is then only the stalls at their starts, so the gain is a floor.
"""

from dataclasses import replace

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import Evidence, HistoryEvidence, LiveEvidence, LoadEvidence
from stallscope.causes.base.overheads import overhead, unless_tried
from stallscope.engines.option_kinds import Kind
from stallscope.signals.series import ratio
from stallscope.timeline.state import State
from stallscope.timeline.steps.culprits import name_costliest
from stallscope.timeline.steps.probed import ProbedSteps
from stallscope.timeline.traffic import heavy_choices

_UNCOMPARED_ERROR = 1.25
_UNSEEN_FACTOR = 2.5


def detect_under_load(seen: LoadEvidence) -> Candidate | None:
    advice = "Ask for it only in the requests that need it. The prediction is for none doing so."
    whole = unless_tried(seen, overhead(seen, State.HEAVY_SAMPLING, advice), Kind.SAMPLING)
    some = detect(seen)
    if whole and some and whole.evidence and some.evidence:
        return replace(some, evidence=f"{some.evidence} {whole.evidence}", changes=whole.changes)
    return some if some and some.evidence else whole or some


def detect(seen: LiveEvidence) -> Candidate | None:
    if not (probed := seen.probed):
        return _from_metrics(seen)
    timeline, with_heavy = seen.timeline, probed.during & probed.batches.with_heavy
    culprit = name_costliest(probed, seen.requests, probed.batches.heavy, probed.periods.length_s)
    if not culprit:
        return Candidate(ruled_out_reason="no request asked more of the sampler than the plainest")
    share = timeline.share(State.HEAVY_SAMPLING)
    evidence = f"{with_heavy.sum() / probed.during.sum():.0%} of the steps held {culprit}. "
    evidence += _step_comparison(probed)
    in_frontend = ratio(
        timeline.in_frontend_s(State.HEAVY_SAMPLING).sum(), share * timeline.total_s
    )
    if in_frontend > 0.05:
        evidence += (
            f" Their tokens also saturate the API server, which accounts for {in_frontend:.0%} of "
            "the loss."
        )
    return Candidate(
        evidence,
        _ask_for_less(seen),
        f"requests that ask more of the sampler than the plainest cost {share:.0%}",
        culprit,
        uncertainty=lambda gain: gain.widened(
            1 if probed.work.heavy_compared else _UNCOMPARED_ERROR
        ),
    )


def _from_metrics(seen: LiveEvidence) -> Candidate | None:
    if not (choices := seen.requests and heavy_choices(seen.requests, seen.metrics)):
        return None
    stalled_s = seen.timeline.seconds[State.HEAVY_SAMPLING].sum()
    return Candidate(
        f"Other clients asked for n={choices:.0f} on average, with short prompts. Our "
        f"requests stalled for {stalled_s:.1f} s around the starts of theirs. What they add to "
        "every step shows only with the probe, so the gain may well be larger.",
        _ask_for_less(seen),
        uncertainty=lambda gain: replace(gain, high=gain.high * _UNSEEN_FACTOR),
        culprit=f"other clients' requests with n={choices:.0f}",
    )


def _ask_for_less(seen: Evidence) -> str:
    return (
        "Send those requests to another replica, or have them ask for less; "
        f"{seen.advice.limit_sampling}."
    )


def _step_comparison(probed: ProbedSteps) -> str:
    chosen = probed.during & probed.batches.decoding & probed.batches.with_heavy
    if not chosen.any():
        return ""
    with_ms = probed.losses.net_s[chosen].mean() * 1000
    without_ms = with_ms - probed.seconds[State.HEAVY_SAMPLING][chosen].mean() * 1000
    if probed.work.heavy_compared:
        return f"A decode step takes {with_ms:.1f} ms with them and {without_ms:.1f} ms without."
    return f"A decode step takes {with_ms:.1f} ms; none ran without them, so the gain is rough."


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not (change := seen.change_with(State.HEAVY_SAMPLING)):
        return None
    now, usual = (one.choices / one.choosers for one in (change.now, change.usual))
    return Candidate(
        f"Requests asked for {now:.1f} choices on average, and normally for {usual:.1f}.",
        _ask_for_less(seen),
        culprit=f"requests with n={now:.1f} on average",
    )


CAUSE = Cause(
    "heavy-sampling",
    __doc__,
    Source.PROBE,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect, detect_under_load, detect_in_history),
    states=(State.HEAVY_SAMPLING,),
)
