"""More requests arrive than the engine runs at once, so they wait for a slot while it works at full
speed.

A queue that is gone in the replay without the other losses is their symptom, and is ruled out. The
prediction is for unlimited slots. On an engine that gains little from batching, such as llama.cpp
on one core, it is near or below 1: the first token comes sooner, and the last does not. On a GPU
without the probe it is too low, since the replay does not know that prefills in one batch cost
less.

The probe also finds a scheduler that leaves requests waiting though it has room.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.causes.base.cause import Cause, Proposal, Source
from stallscope.causes.base.evidence import (
    HistoryEvidence,
    LiveEvidence,
    LoadEvidence,
    LogEvidence,
    SavedEvidence,
    WatchEvidence,
)
from stallscope.causes.base.knob_values import (
    AS_GOOD,
    best_slot_count,
    doubling,
    most_in_flight,
    propose,
)
from stallscope.causes.base.logged import BEHIND_SLOW_STEPS, is_slowed
from stallscope.causes.base.overheads import with_options
from stallscope.engines.engine import Signal
from stallscope.engines.knobs import Knobs, Settings
from stallscope.engines.option_kinds import Kind
from stallscope.signals.pages.window import shows_a_queue
from stallscope.signals.series import ratio
from stallscope.timeline.budget import Phase
from stallscope.timeline.costs.suspects import changed_of_kind
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.logged.work import Kind as WorkKind
from stallscope.timeline.preemption import cache_ran_out
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.steps.request_times import blocked_steps, passing_over
from stallscope.units import counted, duration
from stallscope.whatif.gains import Gain
from stallscope.whatif.scenario import Scenario

# A step this much dearer with each sequence, as a share of one alone, leaves little to batching.
_POOR_BATCHING = 0.5
# A queue that is not this many times as long as the engine's stalls may be their symptom.
_BEYOND_STALLS = 2
_BEHIND_PREFILLS = (
    "Prefill took longer than decode, so more slots may not help. Add a replica, or shorten the "
    "prompts or let them share a prefix."
)
_IF_ROOM = "If the KV cache has room under load, {}. Else enlarge the cache, or add a replica."


def detect(seen: LoadEvidence) -> Candidate:
    timeline, admission = seen.timeline, seen.timeline.admission
    if admission.slots is None:
        return Candidate(ruled_out_reason="no request was seen waiting for a slot")
    waited_s = (admission.slot_s - admission.past_cap_s)[timeline.requests.ok]
    waiting = timeline.traffic.occupancy.waiting
    behind_others_s = timeline.behind_work_s(admission.own_slot_s, admission.slot_s).sum()
    behind_others_s += timeline.queued_behind_short_prompts_s.sum()
    mostly_others = behind_others_s > timeline.lost_s(State.WAITING).sum() / 2
    mostly_others &= not timeline.traffic.alone
    working_s = timeline.behind_work_s(admission.arrived_s, timeline.times.left_s).sum()

    def share_left(others: Sequence[Candidate]) -> float:
        replayed = seen.without(others)
        sampling = any(State.HEAVY_SAMPLING in one.scenario.removed for one in others)
        behind_s = behind_others_s * (not (sampling and timeline.others_are_choices))
        return float(replayed.slot_wait_s / replayed.e2e_s + ratio(behind_s, working_s))

    found = Candidate(
        f"The server runs {counted(admission.slots.count, 'request')} at a time "
        f"({admission.slots.source}). Requests waited {waited_s.mean():.2f} s on average for a "
        f"slot, {waited_s.max():.2f} s at most"
        + (f", with up to {waiting.max():.0f} in its queue" if waiting.any() else "")
        + (", mostly behind other clients." if mostly_others else "."),
        _more_room(seen),
        f"waiting for its {counted(admission.slots.count, 'slot')} took "
        f"{timeline.share(State.WAITING):.0%} of request time by itself",
        uncertainty=lambda gain: _widen_for_batched_prefill(gain, timeline),
        share_left=share_left,
    )
    waited = f"Requests waited {duration(waited_s.mean())} on average"
    return _passed_over(seen, found, waited) if _is_passed_over(timeline) else found


def _passed_over(seen: LiveEvidence, found: Candidate, waited: str) -> Candidate:
    evidence = (
        f"{waited}, though the scheduler had a free slot and room in the KV cache. It only decoded "
        "meanwhile."
    )
    advice = (
        "A request also waits for its grammar to compile, for its KV cache to arrive, or for a "
        "place for its LoRA adapter."
    )
    options = changed_of_kind(seen.run, Kind.SCHEDULING)
    return with_options(replace(found, evidence=evidence, advice=advice), options)


def _is_passed_over(timeline: RequestTimeline) -> bool:
    waited_s = timeline.admission.slot_s - timeline.admission.past_cap_s
    return bool(2 * np.sum(timeline.admission.passed_over_s) > waited_s.sum())


def detect_in_watch(seen: WatchEvidence) -> Candidate | None:
    timeline = seen.timeline
    if not timeline.concurrency:
        return None
    told = seen.probed or seen.run.manifest.server.slots
    mean = ratio(timeline.waiting @ timeline.busy_s, timeline.busy_s.sum())
    advice = f"To start requests sooner, {seen.advice.more_slots}."
    inputs = max((spec.inputs for spec in seen.run.manifest.workload.classes), default=0)
    if inputs:
        advice += " Each input takes a slot, and must fit among the tokens of a step."
    if not timeline.host:
        advice += " But first look on its host: an engine that is slowed there has a queue too."
    elif timeline.on_cpu and (not (cost := timeline.step_cost) or cost.share > _POOR_BATCHING):
        advice += " A CPU gains little from larger batches: to finish them sooner, add a replica."
    found = Candidate(
        f"The server runs {counted(timeline.queues.slots or 0, 'request')} at a time "
        f"({'its own setting' if told else 'the most that was seen'}). While it was busy, "
        f"{mean:.1f} more waited on average, and {timeline.waiting.max():.0f} at most.",
        advice,
        f"waiting for a slot took {timeline.share(State.WAITING):.0%} of request time",
    )
    if probed := seen.probed:
        records = probed.steps, probed.members
        if passing_over(*records).sum() > blocked_steps(*records)[0].sum():
            return _passed_over(seen, found, f"{mean:.1f} requests waited on average")
    return found


def detect_in_pages(seen: SavedEvidence) -> Candidate | None:
    timeline, window, split = seen.timeline, seen.timeline.window, seen.timeline.split
    if timeline.kv_share == 1 or not (timeline.queue_s or split.queue_is_timed):
        return None
    share = timeline.share(State.WAITING)
    evidence = (
        f"Requests waited {duration(share * timeline.total_s / finished(window))} on average "
        f"before their prefill.{timeline.queue_caveat} The pages do not show whether the engine "
        "worked at full speed meanwhile."
    )
    if not timeline.kv_share and (count := window.gained(Signal.PREEMPTIONS)):
        evidence += (
            f" It also preempted {counted(count, 'request')}, so the KV cache may be the limit."
        )
    mostly_prefill = split.prefill_s > split.phases[Phase.DECODE]
    advice = _BEHIND_PREFILLS if mostly_prefill else _IF_ROOM.format(seen.advice.more_slots)
    if share >= NOTICEABLE_SHARE and timeline.queue_s < _BEYOND_STALLS * timeline.stalled_s:
        return Candidate(
            undecided=f"the queue took {share:.0%} of request time{timeline.on_engine}, but may be "
            "a symptom of the long gaps between tokens; look again once those are gone"
        )
    # A request that still waits is in no histogram yet.
    short = timeline.queue_is_under(NOTICEABLE_SHARE) and not shows_a_queue(window)
    queued = split.phases.get(Phase.QUEUE, 0) / timeline.total_s
    return Candidate(
        evidence, advice, f"the queue took {queued:.0%} of request time" if short else None
    )


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    timeline, queue, own = seen.timeline, seen.timeline.queue, seen.timeline.deployment
    share, waiting = timeline.share(State.WAITING), timeline.work.columns.get("waiting")
    if is_slowed(timeline) and (timeline.work.queue_s.any() or share):
        return Candidate(undecided=BEHIND_SLOW_STEPS)
    if timeline.work.kind is WorkKind.PAGES:
        return None
    if share < NOTICEABLE_SHARE:
        clear = waiting is not None and timeline.first_token_s < NOTICEABLE_SHARE * timeline.total_s
        clear &= bool(timeline.work.busy.any())
        return Candidate(ruled_out_reason=f"the queue took {share:.0%} of request time" * clear)
    if not queue.lasting:
        return Candidate(undecided="requests wait in too few reports to tell a queue from a burst")
    advice = f"To start requests sooner, {seen.advice.more_slots}."
    if result := timeline.benchmark:
        sent = "sent at once" if result.all_at_once else "answered"
        evidence = (
            f"Of {counted(result.requests, 'request')} that were {sent}, only about "
            f"{queue.running:,.0f} decoded at a time, so {duration(result.ttft_s)} to the first "
            "token is mostly a wait."
        )
        advice = _IF_ROOM.format(seen.advice.more_slots)
    elif waiting is None:
        waited = duration(timeline.work.columns["waited_s"].mean())
        slots = counted(own.slots or queue.running, "slot")
        evidence = f"The server has {slots}, and requests waited {waited} on average for one."
    else:
        evidence = (
            f"The engine ran {counted(queue.running, 'request')} while up to {waiting.max():,.0f} "
            f"waited, with the KV cache {queue.kv_usage:.0%} full."
        )
    if own.slots_by_state:
        evidence += " The cache of the model's recurrent states sets that limit."
        advice = f"To start requests sooner, {seen.advice.more_states}."
    elif queue.behind_prefills:
        advice = _BEHIND_PREFILLS
    if not (timeline.pace and timeline.pace.is_normal):
        evidence += " Whether the engine worked at full speed meanwhile is not known."
    return Candidate(evidence, advice)


def remedy(seen: LoadEvidence, knobs: Knobs, settings: Settings) -> Proposal:
    """The replay's best count, and enough for all, since a batch's cost is only estimated."""
    slots, no_queue = seen.timeline.admission.slots, Scenario(frozenset({State.WAITING}))
    counts = doubling(slots.count, most_in_flight(seen)) if slots else []
    if not counts or cache_ran_out(seen.metrics) or _is_passed_over(seen.timeline):
        return Proposal()
    played = ((n, seen.replay.replayed(replace(no_queue, slots=n))) for n in counts)
    enough = (n for n, one in played if one.slot_wait_s <= (AS_GOOD - 1) * one.e2e_s)
    chosen = sorted({best_slot_count(seen, no_queue, counts), next(enough, counts[-1])})
    values = [(n, seen.replay.speedup(replace(no_queue, slots=n))) for n in chosen]
    return propose(knobs.slots, values, settings)


def _widen_for_batched_prefill(gain: Gain, timeline: RequestTimeline) -> Gain:
    """From outside, each prompt is charged what it took. A GPU prefills several together for
    less."""
    if timeline.prefill_floor_s or timeline.on_cpu:
        return gain
    prefill_share = float(timeline.prefill_s.sum() / timeline.busy_s.sum()) * gain.speedup
    return replace(gain, high=gain.high / (1 - min(prefill_share, 0.5)))


def _more_room(seen: LoadEvidence) -> str:
    if cache_ran_out(seen.metrics):
        return "The KV cache was full, so more slots will not help: enlarge it, or add a replica."
    advice = f"To start requests sooner, {seen.advice.more_slots}."
    if seen.timeline.step_cost.share > _POOR_BATCHING:
        advice += (
            " This engine gains little from larger batches, so each stream will then be slower; "
            "to finish requests sooner, add a replica or compute."
        )
    return advice


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not seen.timeline.share(State.WAITING):
        return None
    period, change = seen.timeline.period, seen.timeline.change
    evidence = (
        f"On average {period.per_s(period.queue_s):.1f} requests waited, while "
        f"{period.per_s(period.running_s):.1f} ran."
    )
    if not change:
        evidence += " The engine was no faster at any other time, but may be slow at all times."
    return Candidate(
        evidence,
        f"Add replicas for such traffic. If the KV cache has room, {seen.advice.more_slots}.",
        culprit=seen.restart,
    )


CAUSE = Cause(
    "queueing",
    __doc__,
    Source.METRICS,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect, detect_in_watch, detect_in_pages, detect_in_log, detect_in_history),
    states=(State.WAITING,),
    remedy=remedy,
)
