"""Requests that cost the others more than a place in the batch: by sampling, or by KV cache."""

from dataclasses import replace

import numpy as np

from stallscope.causes.suspect import Case, Suspect
from stallscope.engines.engine import Signal
from stallscope.run.probe_tables import Setting
from stallscope.timeline.budget import (
    held_up_s,
    sat_out_s,
    spent_s,
    waiting_on_work_s,
)
from stallscope.timeline.preemption import cache_ran_out
from stallscope.timeline.sources.estimates import heavy_choices
from stallscope.timeline.steps.culprits import name_costliest
from stallscope.timeline.steps.members import NOBODY
from stallscope.timeline.steps.probed import Inside
from stallscope.timeline.timeline import Activity, Holdup
from stallscope.whatif.replay import Fix

# Time spent behind a long prompt is that prompt's.
_PASSED_OVER_FOR = (Activity.DECODE, Activity.PREFILL, Activity.OTHERS_DECODE)
_UNCOMPARED_ERROR = 1.25
_UNSEEN_FACTOR = 2.5


def heavy_sampling(case: Case) -> Suspect | None:
    if not (inside := case.inside):
        return _heavy_sampling_from_outside(case)
    timeline, with_heavy = case.timeline, inside.during & inside.batches.with_heavy
    in_engine_s = spent_s(timeline, Activity.HEAVY_SAMPLING)
    in_frontend_s = held_up_s(timeline, Holdup.HEAVY_SAMPLING)
    lost_s = in_engine_s + in_frontend_s
    culprit = name_costliest(
        inside, timeline.requests, inside.batches.heavy, inside.periods.length_s
    )
    evidence = (
        f"{with_heavy.sum() / inside.during.sum():.0%} of the steps held {culprit}. "
        + _step_comparison(inside)
    )
    if in_frontend_s.sum() > 0.05 * lost_s.sum():
        evidence += (
            " Their tokens also saturate the API server, which accounts for "
            f"{in_frontend_s.sum() / lost_s.sum():.0%} of the loss."
        )

    return Suspect(
        "heavy-sampling",
        Fix.NO_HEAVY_SAMPLING,
        lost_s,
        evidence=evidence,
        advice=_ask_for_less(case),
        alibi=f"requests that ask more of the sampler than ours cost {case.share(lost_s):.0%}"
        if culprit
        else "no request asked more of the sampler than this load's plainest",
        doubt=lambda gain: gain if inside.work.heavy_compared else gain.widened(_UNCOMPARED_ERROR),
        culprit=culprit,
    )


def kv_preemption(case: Case) -> Suspect | None:
    timeline, inside = case.timeline, case.inside
    if not inside and not case.metrics.series.keys() & {Signal.PREEMPTIONS, Signal.KV_USAGE}:
        return None
    admission, stay = timeline.admission, timeline.stay
    queued_s = waiting_on_work_s(timeline, admission.slot_s, stay.room_s)
    preempted_s = sat_out_s(
        timeline, np.sum([timeline.seconds[a] for a in _PASSED_OVER_FOR], axis=0)
    )
    lost_s = queued_s + preempted_s + spent_s(timeline, Activity.RECOMPUTING)
    count = case.metrics.gained(Signal.PREEMPTIONS)
    cache = "The KV cache"
    if inside:
        count = inside.during[inside.members.preemptions[1]].sum()
        cache += f" of {inside.steps.settings.get(Setting.KV_TOKENS, 0):,} tokens"
    sat_s = stay.preempted.end_s - stay.preempted.start_s
    evidence = f"{cache} ran out, and the engine preempted a request {count:.0f} time(s). "
    evidence = evidence if count else f"{cache} had no room for more requests. "
    if len(sat_s):
        victims = len(set(stay.preempted.owner))
        evidence += f"{victims} of ours sat out, for up to {sat_s.max():.2f} s at a time. "
    queued = queued_s.sum() / max(lost_s.sum(), 1e-9)
    evidence += f"The queue for room in the cache is {queued:.0%} of the loss."
    full = bool(count or lost_s.any() or cache_ran_out(case.metrics))
    return Suspect(
        "kv-preemption",
        Fix.ENOUGH_KV,
        lost_s,
        evidence=evidence,
        advice=f"Give the cache more room: {case.advice.more_kv}. More slots will not help.",
        alibi=f"a full KV cache cost {case.share(lost_s):.0%} of request time"
        if full
        else "the KV cache never ran out",
        share_left=lambda fixes: case.share(lost_s) * _still_crowded(case, fixes),
        culprit=_largest_holder(case) if full else None,
    )


def _heavy_sampling_from_outside(case: Case) -> Suspect | None:
    if not (choices := heavy_choices(case.timeline.requests, case.metrics)):
        return None
    stood_s = case.timeline.seconds[Activity.HEAVY_SAMPLING].sum()
    return Suspect(
        "heavy-sampling",
        Fix.NO_HEAVY_SAMPLING,
        spent_s(case.timeline, Activity.HEAVY_SAMPLING),
        evidence=f"Other clients asked for n={choices:.0f} on average, with short prompts. Our "
        f"requests stood still for {stood_s:.1f} s around the starts of theirs. What they add to "
        "every step shows only with the probe, so the gain may well be larger.",
        advice=_ask_for_less(case),
        alibi=None,
        doubt=lambda gain: replace(gain, high=gain.high * _UNSEEN_FACTOR),
        culprit=f"other clients' requests with n={choices:.0f}",
    )


def _ask_for_less(case: Case) -> str:
    return (
        "Send those requests to another replica, or have them ask for less; "
        f"{case.advice.limit_sampling}."
    )


def _step_comparison(inside: Inside) -> str:
    chosen = inside.during & inside.batches.decoding & inside.batches.with_heavy
    if not chosen.any():
        return ""
    with_ms = inside.losses.net_s[chosen].mean() * 1000
    without_ms = with_ms - inside.seconds[Activity.HEAVY_SAMPLING][chosen].mean() * 1000
    if inside.work.heavy_compared:
        return f"A decode step takes {with_ms:.1f} ms with them and {without_ms:.1f} ms without."
    return f"A decode step takes {with_ms:.1f} ms; none ran without them, so the gain is rough."


def _still_crowded(case: Case, fixes: Fix) -> bool:
    """Whether the other fixes leave as many requests at once as the cache was seen to hold."""
    timeline = case.timeline
    running = timeline.traffic.occupancy.running[timeline.traffic.occupancy.waiting > 0]
    present = case.predictor.replayed(fixes | Fix.ENOUGH_KV).present + timeline.others_in_batch
    now = case.predictor.replayed(Fix.ENOUGH_KV).present + timeline.others_in_batch
    return not len(running) or present >= min(float(np.median(running)), 0.75 * now)


def _largest_holder(case: Case) -> str | None:
    if not (inside := case.inside):
        return None
    members, seats = inside.members, inside.members.seats
    steps_during = np.append(0, np.cumsum(inside.during))
    held = np.bincount(seats.sequence, steps_during[seats.end] - steps_during[seats.first])
    held *= [max(row.prompt_tokens, 1) for row in members.rows]
    theirs = held[members.owner == NOBODY].sum() > held.sum() / 2
    most = inside.steps.sequences[inside.during].max()
    whose = "other clients' requests" if theirs else "this load's own requests"
    return f"{whose}, of which the cache took {most} at once at most"
