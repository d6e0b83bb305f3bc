"""The KV cache is full. The engine preempts running requests and recomputes their KV cache later,
and new ones wait for room.

The loss is the time for which requests were preempted, the queue for room in the cache, and the
recomputing, which only the probe sees. Without the probe, the cache counts as full at 90%, or when
requests wait although a slot is free and one more of the running size would not fit.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.causes.base.cause import Cause, Proposal, Source
from stallscope.causes.base.evidence import (
    Evidence,
    HistoryEvidence,
    LiveEvidence,
    LoadEvidence,
    LogEvidence,
    SavedEvidence,
)
from stallscope.causes.base.knob_values import best_slot_count, doubling, most_in_flight, propose
from stallscope.causes.base.logged import BEHIND_SLOW_STEPS, is_slowed
from stallscope.engines.engine import Signal
from stallscope.engines.knobs import Knobs, Settings
from stallscope.run.probe_tables import Setting
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.series import NOTHING, ratio
from stallscope.signals.settings import number_in, tokens_in_blocks
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.preemption import cache_ran_out
from stallscope.timeline.state import State
from stallscope.timeline.steps.members import NOBODY
from stallscope.units import counted, duration
from stallscope.whatif.scenario import Scenario

_STATES = (State.PREEMPTED, State.RECOMPUTING)
_HEADROOM = 1.15


def detect(seen: LiveEvidence) -> Candidate | None:
    probed, share = seen.probed, seen.timeline.share(*_STATES)
    if not probed and not seen.metrics.series.keys() & {Signal.PREEMPTIONS, Signal.KV_USAGE}:
        return None
    count, cache = seen.metrics.gained(Signal.PREEMPTIONS), "The KV cache"
    if probed:
        count = probed.during[probed.members.preemptions[1]].sum()
        cache += f" of {probed.steps.settings.get(Setting.KV_TOKENS, 0):,} tokens"
    if not (count or share or cache_ran_out(seen.metrics)):
        return Candidate(ruled_out_reason="the KV cache never ran out")
    return Candidate(
        f"{cache} ran out, and the engine preempted a request {counted(count, 'time')}."
        if count
        else f"{cache} had no room for more requests.",
        _advice(seen),
        f"a full KV cache cost {share:.0%} of request time",
    )


def detect_under_load(seen: LoadEvidence) -> Candidate | None:
    if not (found := detect(seen)) or not found.evidence:
        return found
    timeline, evidence, share = seen.timeline, found.evidence, seen.timeline.share(*_STATES)
    if len(preempted_s := timeline.times.preempted.length_s):
        victims = len(set(timeline.times.preempted.owner))
        evidence += (
            f" {victims} of ours were preempted, for up to {preempted_s.max():.2f} s at a time."
        )
    queued_s = timeline.behind_work_s(timeline.admission.slot_s, timeline.times.kv_ready_s).sum()
    queued = ratio(queued_s, share * timeline.total_s)
    return replace(
        found,
        evidence=f"{evidence} The queue for room in the cache is {queued:.0%} of the loss.",
        culprit=_largest_holder(seen),
        share_left=lambda others: share * _still_full(seen, others),
    )


def detect_in_pages(seen: SavedEvidence) -> Candidate | None:
    timeline, window = seen.timeline, seen.timeline.window
    queue_s, count = timeline.queue_s * timeline.kv_share, window.gained(Signal.PREEMPTIONS)
    if not finished(window) or not (Signal.PREEMPTIONS in window.gains or queue_s):
        return None
    evidence = "Requests were waiting, and the KV cache was full."
    if count:
        evidence = (
            f"The KV cache ran out, and the engine preempted a request {counted(count, 'time')} "
            f"while {finished(window):,.0f} finished."
        )
    least_s, _, most_s = timeline.gaps.preempted_s if timeline.gaps else NOTHING
    if most_s:
        evidence += f" They were preempted for {least_s:,.1f} to {most_s:,.1f} s in all."
    if queue_s >= 0.01 * timeline.total_s:
        evidence += (
            f" The queue for room in the cache took {duration(queue_s)}.{timeline.queue_caveat}"
        )
    clear = timeline.queue_is_under(NOTICEABLE_SHARE) and not count
    return Candidate(evidence, _advice(seen), "no request was preempted" if clear else None)


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    timeline, work = seen.timeline, seen.timeline.work
    if not (stalls := timeline.stalls):
        return None
    usage, share = work.columns["kv_usage"].max(), timeline.share(*_STATES)
    if not share:
        clear = not stalls.full.any() and work.busy.any()
        return Candidate(
            ruled_out_reason=f"the KV cache was {usage:.0%} full at most" * bool(clear)
        )
    if is_slowed(timeline) and timeline.share(State.RECOMPUTING) < NOTICEABLE_SHARE:
        return Candidate(undecided=BEHIND_SLOW_STEPS)
    evidence = f"The KV cache was up to {usage:.0%} full"
    if count := stalls.preempted.sum():
        evidence += f", and the log shows at least {counted(count, 'preemption')}"
    evidence += "."
    if (rows := stalls.thrashing).any():
        rate, better = (
            np.median((work.batch / s)[rows]) for s in (work.most_token_s + 1e-9, stalls.better_s)
        )
        evidence += (
            f" While preempted requests were recomputed, output was {rate:,.0f} tokens/s in place "
            f"of about {better:,.0f}."
        )
    if timeline.share(State.PREEMPTED) >= 0.01:
        evidence += f" Up to {work.columns['waiting'].max():,.0f} waited for room."
    reason = f"a full KV cache cost {share:.0%} of request time"
    return Candidate(evidence, _advice(seen), reason, assumed=stalls.assumed)


def remedy(seen: LoadEvidence, knobs: Knobs, settings: Settings) -> Proposal:
    """Tokens for as many of the larger requests as gain from running together."""
    now_tokens = number_in(settings, "kv_tokens") or tokens_in_blocks(settings)
    requests = seen.requests
    each = np.quantile(prompt_sizes(requests) + requests.tokens, 0.9) * _HEADROOM
    most = int(min(most_in_flight(seen), seen.run.manifest.server.slots or np.inf))
    enough_kv = Scenario(frozenset(_STATES))
    no_queue = enough_kv | Scenario(frozenset({State.WAITING}))
    counts = doubling(int(now_tokens // each), most) or [most]
    count = best_slot_count(seen, replace(no_queue, slope_errors=-2), counts)
    gain = max(map(seen.replay.speedup, (replace(no_queue, slots=count), enough_kv)))
    return propose(knobs.kv_tokens, [(max(int(count * each), now_tokens * 3 // 2), gain)], settings)


def _advice(seen: Evidence) -> str:
    return f"Give the cache more room: {seen.advice.more_kv}. More slots will not help."


def _still_full(seen: LoadEvidence, others: Sequence[Candidate]) -> bool:
    """Whether the other fixes leave as many requests at once as the cache was seen to hold."""
    timeline, occupancy = seen.timeline, seen.timeline.traffic.occupancy
    running = occupancy.running[occupancy.waiting > 0]
    present = seen.without(others, *_STATES).present + timeline.others_in_batch
    now = seen.replay.replayed(Scenario(frozenset(_STATES))).present + timeline.others_in_batch
    return not len(running) or present >= min(float(np.median(running)), 0.75 * now)


def _largest_holder(seen: LoadEvidence) -> str | None:
    if not (probed := seen.probed):
        return None
    members, spans = probed.members, probed.members.spans
    steps_during = np.append(0, np.cumsum(probed.during))
    held = np.bincount(spans.sequence, steps_during[spans.end] - steps_during[spans.first])
    held *= [max(row.prompt_tokens, 1) for row in members.rows]
    theirs = held[members.owner == NOBODY].sum() > held.sum() / 2
    most = probed.steps.sequences[probed.during].max()
    whose = "other clients' requests" if theirs else "this load's own requests"
    return f"{whose}, of which the cache took {most} at once at most"


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not seen.timeline.share(*_STATES):
        return None
    period, change = seen.timeline.period, seen.timeline.change
    evidence = (
        f"The KV cache was {period.per_s(period.kv_s):.0%} full on average, with "
        f"{counted(period.preemptions, 'preemption')} and {period.per_s(period.waiting_s):.1f} "
        "requests waiting."
    )
    if change and change.full_kv_share:
        evidence += f" In {change.full_kv_share:.0%} of that wait it had no room for one more."
    return Candidate(
        evidence,
        _advice(seen),
        culprit=seen.restart,
    )


CAUSE = Cause(
    "kv-preemption",
    __doc__,
    Source.METRICS,
    tested_on="vLLM on a CPU and a GPU, SGLang on a CPU",
    detectors=(detect, detect_under_load, detect_in_pages, detect_in_log, detect_in_history),
    states=_STATES,
    remedy=remedy,
)
