"""Each request's times in the engine, from the probe's steps, and what it waited for."""

import numpy as np

from stallscope.run.probe_tables import Setting
from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags, Floats, Ints, Total, groups, slot_free_s
from stallscope.timeline.admission import Admission, Slots
from stallscope.timeline.cap import cap_from_arrivals
from stallscope.timeline.preemption import KV_FULL
from stallscope.timeline.requests import RequestIntervals, RequestTimes
from stallscope.timeline.steps.frontend import Frontend
from stallscope.timeline.steps.members import NOBODY, Members
from stallscope.timeline.steps.periods import Periods
from stallscope.timeline.steps.steps import Steps

# A speculative step can yield several tokens, and its span counts the drafted ones too.
_MIN_RECORDED_SHARE = 0.9
# Steps overlap, so a slot that is freed may be given out only two steps later.
_STEPS_TO_ADMIT = 4


def covers_all_requests(members: Members, requests: Requests) -> bool:
    """Whether the probe's records hold every request, and all steps of those that succeeded."""
    spans, owner = members.spans, members.owner[members.spans.sequence]
    ours = owner != NOBODY
    made = spans.steps * np.where(spans.prefill, 1, spans.tokens)
    tokens = np.bincount(owner[ours], made[ours], len(requests))
    return bool((tokens >= np.where(requests.ok, _MIN_RECORDED_SHARE * requests.tokens, 1)).all())


def time_requests(
    requests: Requests,
    steps: Steps,
    members: Members,
    periods: Periods,
    frontend: Frontend,
    paused: Total,
) -> tuple[Admission, RequestTimes]:
    """`paused` is the time of the engine's garbage collections and compilations."""

    spans, count = members.spans, len(steps)
    first_decode = members.reduce(np.minimum, np.where(spans.prefill, count, spans.first), count)
    # A sequence's last chunk is the one before its first decode step, or its last span of all.
    before_decode = spans.prefill & (spans.end <= first_decode[spans.sequence])
    last_chunk = members.reduce(np.maximum, np.where(before_decode, spans.end - 1, 0), 0)
    last_chunk = np.maximum(last_chunk, members.first_step)
    answers = np.array([row.answers for row in members.rows])
    began, answered, ended = (
        members.per_request(how, step, start).astype(int)
        for how, step, start in [
            (np.minimum, members.first_step, count),
            (np.minimum, np.where(answers, last_chunk, count - 1), count),
            (np.maximum, members.last_step, 0),
        ]
    )
    received_s = members.per_request(np.minimum, members.arrived_s, np.inf)
    arrived_s = _arrivals_s(requests, received_s, paused)
    left_s = np.clip(steps.delivered_s[ended], arrived_s, requests.last_s)
    started_s = np.clip(periods.start_s[began], arrived_s, left_s)
    past_cap_s, cap = arrived_s, cap_from_arrivals(requests, arrived_s, frontend.stuck_s)
    if cap:
        capped_s = slot_free_s(past_cap_s, requests.last_s, cap).clip(requests.sent_s, past_cap_s)
        arrived_s = past_cap_s - (capped_s - requests.sent_s)
    first_s = np.clip(periods.end_s[answered], started_s, left_s)

    waited = np.searchsorted(steps.start_s, received_s), began
    no_slot, no_kv = blocked_steps(steps, members)
    slot_s = np.clip(_last_of(no_slot, periods, *waited), past_cap_s, started_s)
    slots = steps.settings.get(Setting.SLOTS, 0)
    free_s = slot_free_s(first_s, left_s, slots)
    own_slot_s = np.clip(free_s, past_cap_s, slot_s)
    passed_over = passing_over(steps, members)
    taken_s = np.clip(_last_of(passed_over, periods, *waited), slot_s, started_s)
    passed_over_s, slot_s = taken_s - slot_s, taken_s
    decodes = members.reduce(np.add, spans.steps * ~spans.prefill, 0)
    mixed = bool(steps.settings.get(Setting.MIXED_STEPS, 1))
    # The steps so far in which a sequence could decode.
    decodable = np.cumsum(mixed | (members.per_step(~spans.prefill) > 0))
    inbound = frontend.inbound_delays(requests.sent_s, arrived_s)
    outbound = frontend.delays(left_s, requests.last_s)
    times = RequestTimes(
        kv_ready_s=np.clip(_last_of(no_kv, periods, *waited), slot_s, started_s),
        first_s=first_s,
        left_s=left_s,
        # A choice that starts some steps after the first ends as many later.
        decode_steps=members.per_request(np.maximum, decodes + decodable[last_chunk], 0)
        - decodable[answered],
        # What further choices cost is heavy sampling.
        sequences=np.ones(len(requests)),
        preempted=preempted_intervals(members, periods, ended, first_s, left_s),
        frontend_s={kind: (inbound[kind], outbound.get(kind, 0 * left_s)) for kind in inbound},
    )
    limit = Slots(slots, "its setting") if slots > 0 else None
    times_s = arrived_s, past_cap_s, own_slot_s, slot_s, started_s, passed_over_s
    return Admission(limit, cap, *times_s), times


def _arrivals_s(requests: Requests, received_s: Floats, paused: Total) -> Floats:
    """The engine cannot receive while a pause holds the GIL, though the request is there."""
    likely_s = requests.sent_s + np.quantile(received_s - requests.sent_s, 0.1)
    frozen_s = paused.between(likely_s, received_s).clip(min=0)
    return np.asarray(np.clip(received_s - frozen_s, requests.sent_s, requests.first_s))


def blocked_steps(steps: Steps, members: Members) -> tuple[Flags, Flags]:
    """The steps that left requests waiting for a slot, and those that did for the KV cache."""
    settings, waiting = steps.settings, steps.waiting > 0
    # A sequence keeps its slot until the results of its last step are in.
    held = np.maximum(steps.sequences, np.append(0, steps.sequences[:-1]))
    no_slot = waiting & (held >= settings.get(Setting.SLOTS, np.inf))
    skipped = np.searchsorted(steps.start_s, members.arrived_s) < members.first_step
    prompts = [row.prompt_tokens for row, late in zip(members.rows, skipped, strict=True) if late]
    needed = max(prompts, default=0) / max(settings.get(Setting.KV_TOKENS, np.inf), 1)
    had_budget = steps.tokens < settings.get(Setting.STEP_TOKENS, np.inf)
    tight = steps.lacked_kv | (steps.kv_usage + needed >= KV_FULL)
    # A sequence that was preempted is first in the queue, and needs more than its prompt.
    return no_slot, waiting & ~no_slot & had_budget & (tight | bool(len(members.preemptions[0])))


def passing_over(steps: Steps, members: Members) -> Flags:
    """The steps that only decoded, though requests had waited for some steps and there was room."""
    blocked = np.logical_or(*blocked_steps(steps, members))
    idle = (steps.waiting > 0) & ~blocked & (members.per_step(members.spans.prefill) == 0)
    idle &= steps.tokens < steps.settings.get(Setting.STEP_TOKENS, np.inf)
    return np.asarray(np.convolve(idle, np.ones(_STEPS_TO_ADMIT))[: len(idle)] == _STEPS_TO_ADMIT)


def _last_of(chosen: Flags, periods: Periods, first: Ints, end: Ints) -> Floats:
    """When the last chosen step ended, of those from each `first` up to its `end`."""
    latest = np.maximum.accumulate(np.where(chosen, np.arange(len(chosen)), -1))
    last = np.append(-1, latest)[end]
    return np.where(last >= first, periods.end_s[last], -np.inf)


def preempted_intervals(
    members: Members, periods: Periods, ended: Ints, first_s: Floats, left_s: Floats
) -> RequestIntervals:
    """Until the sequence decodes again. Of several choices, one that ends last counts."""
    spans = members.spans
    spans_of = groups(spans.sequence) if len(members.preemptions[0]) else {}
    counted = {
        owner: sequence
        for sequence, owner in enumerate(members.owner.tolist())
        if owner != NOBODY and members.last_step[sequence] == ended[owner]
    }
    resumes: dict[tuple[int, int], int] = {}
    for sequence, step in sorted(zip(*members.preemptions, strict=True), reverse=True):
        if counted.get(owner := int(members.owner[sequence])) == sequence:
            own = spans_of[sequence]
            later = spans.first[own][~spans.prefill[own] & (spans.first[own] > step)]
            # Preempted again before it decoded, it counts from the first preemption.
            resumes[owner, int(later.min(initial=ended[owner] + 1))] = step
    found = sorted((owner, step, until - 1) for (owner, until), step in resumes.items())
    owner_of, first, last = np.array(found, np.int64).reshape(-1, 3).T
    limits_s = first_s[owner_of], left_s[owner_of]
    start_s = np.clip(periods.start_s[first], *limits_s)
    return RequestIntervals(start_s, np.clip(periods.end_s[last], start_s, limits_s[1]), owner_of)
