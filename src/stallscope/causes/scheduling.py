"""Requests held up by other requests: waiting for a slot, or for someone's prompt to be read."""

from dataclasses import replace

from stallscope.causes.suspect import Case, Suspect
from stallscope.signals.series import Floats
from stallscope.timeline.budget import held_up_s, spent_s, waiting_on_work_s
from stallscope.timeline.preemption import cache_ran_out
from stallscope.timeline.steps.culprits import name_costliest
from stallscope.timeline.timeline import Activity, Holdup, Timeline
from stallscope.whatif.gains import Gain
from stallscope.whatif.replay import Fix

# A step this much dearer with each sequence, as a share of one alone, leaves little to batching.
_POOR_BATCHING = 0.5

_SEND_AWAY = "Send the requests with long prompts to another replica"
_READ_ELSEWHERE = "Have a separate prefill instance read those prompts"


def queueing(case: Case) -> Suspect | None:
    timeline = case.timeline
    admission, requests = timeline.admission, timeline.requests
    lost_s = waiting_on_work_s(timeline, admission.through_s, admission.slot_s)
    lost_s += _behind_ordinary_prompts_s(timeline)
    if admission.slots is None:
        return Suspect(
            "queueing", Fix.ENOUGH_SLOTS, lost_s, "", "", "no request was seen waiting for a slot"
        )
    waited_s = (admission.slot_s - admission.through_s)[requests.ok]
    waiting = timeline.traffic.occupancy.waiting
    behind_others = waiting_on_work_s(timeline, admission.own_slot_s, admission.slot_s).sum()
    behind_others += _behind_ordinary_prompts_s(timeline).sum()
    working_s = waiting_on_work_s(timeline, admission.arrived_s, timeline.stay.left_s).sum()

    def share_left(fixes: Fix) -> float:
        replayed = case.predictor.replayed(fixes)
        return float(replayed.slot_wait_s / replayed.e2e_s + behind_others / max(working_s, 1e-9))

    return Suspect(
        "queueing",
        Fix.ENOUGH_SLOTS,
        lost_s,
        evidence=f"The server runs {admission.slots.count} request(s) at a time "
        f"({admission.slots.source}). Requests waited {waited_s.mean():.2f} s on average for a "
        f"slot, {waited_s.max():.2f} s at most"
        + (f", with up to {waiting.max():.0f} in its queue" if waiting.any() else "")
        + (", mostly behind other clients." if behind_others > lost_s.sum() / 2 else "."),
        advice=_more_room(case),
        alibi=f"waiting for one of {admission.slots.count} slot(s) took "
        f"{case.share(lost_s):.0%} of request time by itself",
        doubt=lambda gain: _widen_for_batched_prefill(gain, timeline),
        share_left=share_left,
    )


def prefill_interference(case: Case) -> Suspect | None:
    timeline = case.timeline
    traffic, decoding = timeline.traffic, (timeline.stay.first_s, timeline.stay.left_s)
    others_s = spent_s(timeline, Activity.OTHERS_PREFILL) - _behind_ordinary_prompts_s(timeline)
    others_s += held_up_s(timeline, Holdup.LONG_PROMPT)
    ours_s = spent_s(timeline, Activity.LONG_PREFILL, decoding)
    ordinary_s = spent_s(timeline, Activity.PREFILL, decoding)
    theirs = others_s.sum() >= ours_s.sum()
    alibi = (
        f"other clients' prompts took {case.share(others_s):.0%} of request time"
        if len(traffic.prompts.tokens)
        else "no other client sent a prompt"
    )
    if case.share(ordinary_s) >= 0.05:
        alibi += f"; the load's own short prompts held its streams for {case.share(ordinary_s):.0%}"
    return Suspect(
        "prefill-interference",
        Fix.NO_LONG_PROMPTS,
        others_s + ours_s,
        evidence=_others_prompts(timeline) if theirs else _our_prompts(timeline),
        advice=f"{_SEND_AWAY if theirs and timeline.others_are_long else _READ_ELSEWHERE}; the "
        "prediction is for that. To only shorten each stall, "
        f"{case.advice.smaller_prefill_steps}.",
        alibi=alibi if traffic.seen else None,
        culprit=_reader(case, Activity.OTHERS_PREFILL if theirs else Activity.LONG_PREFILL),
    )


def _reader(case: Case, activity: Activity) -> str | None:
    if not (inside := case.inside):
        return None
    cost_s = inside.seconds[activity]
    return name_costliest(inside, case.timeline.requests, inside.batches.reader, cost_s)


def _behind_ordinary_prompts_s(timeline: Timeline) -> Floats:
    """A request that holds a slot reads its prompt there. Unless that is long, it is queueing."""
    held = timeline.admission.through_s, timeline.admission.slot_s
    return spent_s(timeline, Activity.OTHERS_PREFILL, held) * (not timeline.others_are_long)


def _widen_for_batched_prefill(gain: Gain, timeline: Timeline) -> Gain:
    """From outside, each prompt is charged what it took. A GPU reads several together for less."""
    if timeline.prefill_floor_s or (timeline.host and not timeline.host.uses_accelerator):
        return gain
    prefill_share = float(timeline.prefill_s.sum() / timeline.busy_s.sum()) * gain.speedup
    return replace(gain, high=gain.high / (1 - min(prefill_share, 0.5)))


def _more_room(case: Case) -> str:
    if cache_ran_out(case.metrics):
        return "The KV cache was full, so more slots will not help: enlarge it, or add a replica."
    cost = case.timeline.step_cost
    advice = f"To start requests sooner, {case.advice.more_slots}."
    if cost.slope_s > _POOR_BATCHING * (cost.base_s + cost.slope_s):
        advice += (
            " This engine gains little from larger batches, so each stream will then be slower; "
            "to finish requests sooner, add a replica or compute."
        )
    return advice


def _others_prompts(timeline: Timeline) -> str:
    prompts, cost = timeline.traffic.prompts, timeline.step_cost
    tokens = prompts.tokens[prompts.after_s < timeline.edges[-1]].sum()
    seconds = timeline.seconds[Activity.OTHERS_PREFILL].sum()
    evidence = (
        f"The engine counted {tokens:,.0f} prompt tokens that this run did not send, and our "
        f"requests stood still for {seconds:.1f} s while it read them. "
    )
    if cost.is_ceiling:
        return evidence + "No step ran without them, so the gain is a rough figure."
    return evidence + f"An undisturbed step takes {cost.step_s * 1000:.1f} ms."


def _our_prompts(timeline: Timeline) -> str:
    prefill_s = timeline.prefill_s[timeline.long_prompt].mean()
    return (
        f"Each long prompt of this load takes {prefill_s:.2f} s to read, and the streams under way "
        f"wait for it. An undisturbed step takes {timeline.step_cost.step_s * 1000:.1f} ms."
    )
