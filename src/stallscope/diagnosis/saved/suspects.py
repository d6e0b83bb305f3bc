"""The causes that the change of an engine's counters can prove."""

from stallscope.diagnosis.findings import duration
from stallscope.diagnosis.results import Finding
from stallscope.engines.engine import Signal
from stallscope.signals.pages.buckets import Range, buckets_of
from stallscope.signals.pages.window import Window
from stallscope.timeline.budget import Phase
from stallscope.timeline.counters.gaps import (
    NOTHING,
    computed_prompt_tokens,
    prompts_per_step,
    streams_per_step,
)
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.sources.counters import Inquiry

_FULL_CACHE = 0.9
# With this many preemptions for each request that queued, it was the cache that held the queue.
_CROWDED = 0.1
# How much of a step's time grows with its batch, where the pages do not tell.
_USUAL_GROWTH = 0.3
# The buckets bound the loss, but not how the engine runs without it.
_MARGIN = 1.1
_MOST_SPEEDUP = 100


def kv_preemption(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    queue_s = inquiry.queue_s * _share_held_by_the_cache(window)
    if not finished(window) or not (Signal.PREEMPTIONS in window.gains or queue_s):
        return None
    sat_out_s = inquiry.gaps.preempted_s if inquiry.gaps else NOTHING
    count = inquiry.window.gained(Signal.PREEMPTIONS)
    evidence = "Requests were waiting, and the KV cache was full."
    if count:
        evidence = (
            f"The KV cache ran out, and the engine preempted a request {count:,.0f} time(s) while "
            f"{finished(inquiry.window):,.0f} finished."
        )
    if sat_out_s.high:
        evidence += f" They sat out for {sat_out_s.low:,.1f} to {sat_out_s.high:,.1f} s in all."
    if queue_s >= 0.01 * inquiry.total_s:
        evidence += f" The queue for room in the cache took {duration(queue_s)}."
        evidence += _by_the_gauges(inquiry)
    advice = f"Give the cache more room: {inquiry.advice.more_kv}. More slots will not help."
    lost_s = Range(*(seconds + queue_s for seconds in sat_out_s))
    return _with_larger_batches(inquiry, "kv-preemption", lost_s, queue_s, evidence, advice)


def queueing(inquiry: Inquiry) -> Finding | None:
    share = 1 - _share_held_by_the_cache(inquiry.window)
    if not (share and (inquiry.queue_s or inquiry.split.queue_is_timed)):
        return None
    queue_s = inquiry.queue_s * share
    evidence = (
        f"Requests waited {duration(queue_s / finished(inquiry.window))} on average before their "
        f"prefill.{_by_the_gauges(inquiry)} The pages do not show whether the engine worked at "
        "full speed meanwhile."
    )
    if share == 1 and (count := inquiry.window.gained(Signal.PREEMPTIONS)):
        evidence += f" It also preempted {count:,.0f} request(s), so the KV cache may be the limit."
    advice = (
        f"If the KV cache has room under load, {inquiry.advice.more_slots}. Else enlarge the "
        "cache, or add a replica."
    )
    if inquiry.split.prefill_s > inquiry.phases[Phase.DECODE]:
        advice = (
            "Prompts took longer than answers, so more slots may not help. Add a replica, or "
            "shorten the prompts or let them share a prefix."
        )
    lost_s = Range(queue_s, queue_s, queue_s)
    return _with_larger_batches(inquiry, "queueing", lost_s, queue_s, evidence, advice)


def prefill_interference(inquiry: Inquiry) -> Finding | None:
    """Never ruled out: prompts that slow every step leave no long gaps."""
    gaps, total_s = inquiry.gaps, inquiry.total_s
    if gaps is None or gaps.prompts is None or not finished(inquiry.window):
        return None
    lost_s, prompts = gaps.stalled_s, gaps.prompts
    evidence = (
        f"{gaps.stalls:,.0f} gaps between tokens took {duration(gaps.long_s)} or more, against a "
        f"normal {duration(gaps.normal_s)}. The engine read {prompts.count:,.0f} long prompt(s) of "
        f"about {prompts.mean_tokens:,.0f} tokens, which can account for them. The prediction "
        "counts those requests too; the others gain more."
    )
    # At best, nearly all the time before a first token went to those prompts as well.
    most_s = max(lost_s.high, lost_s.likely + total_s - inquiry.phases[Phase.DECODE])
    advice = (
        "Send the requests with long prompts to another replica or a separate prefill instance. "
        f"To shorten each gap, but not their sum, {inquiry.advice.smaller_prefill_steps}."
    )
    speedups = Range(
        max(speedup_without(total_s, lost_s.low) / _MARGIN, 1),
        speedup_without(total_s, lost_s.likely),
        speedup_without(total_s, most_s) * _MARGIN,
    )
    return _finding(inquiry, "prefill-interference", lost_s.likely, speedups, 0, evidence, advice)


def _by_the_gauges(inquiry: Inquiry) -> str:
    if inquiry.split.queue_is_timed:
        return ""
    window = inquiry.window
    waiting, running = max(zip(*map(window.levels, (Signal.WAITING, Signal.RUNNING)), strict=True))
    return (
        f" That is an estimate, since no series times the queue: {waiting:,.0f} request(s) were "
        f"waiting behind {running:,.0f}."
    )


def _share_held_by_the_cache(window: Window) -> float:
    """Of the queue. One engine's full cache says nothing of another's queue."""
    engines = list(window.engines.values()) or [window]
    weights = [e.gained(f"{Signal.QUEUE_S}.sum") or sum(e.levels(Signal.WAITING)) for e in engines]
    held = sum(w for w, own in zip(weights, engines, strict=True) if _cache_held_the_queue(own))
    return held / sum(weights) if held else 0.0


def _cache_held_the_queue(window: Window) -> bool:
    queue = buckets_of(window, Signal.QUEUE_S)
    # Most engines' first bucket is wide, so a queue within it counts every request.
    every = finished(window) or window.gained(f"{Signal.QUEUE_S}.count")
    queued = (queue and queue.count - queue.counts[0]) or every
    if window.gained(Signal.PREEMPTIONS) >= _CROWDED * queued > 0:
        return True
    seen = zip(window.levels(Signal.WAITING), window.levels(Signal.KV_USAGE), strict=True)
    full = [usage >= _FULL_CACHE for waiting, usage in seen if waiting]
    return bool(full) and all(full)


def speedup_without(total_s: float, lost_s: float) -> float:
    return total_s / max(total_s - lost_s, total_s / _MOST_SPEEDUP) if total_s else 1.0


def _with_larger_batches(
    inquiry: Inquiry, cause: str, lost_s: Range, queue_s: float, evidence: str, advice: str
) -> Finding:
    """Those who waited would join the batch, which at worst slows each step in proportion."""
    fuller = speedup_without(inquiry.total_s, lost_s.likely)
    likely = fuller / (1 + _growth(inquiry) * (fuller - 1))
    speedups = Range(1.0, likely, speedup_without(inquiry.total_s, lost_s.high) * _MARGIN)
    return _finding(inquiry, cause, lost_s.likely, speedups, queue_s, evidence, advice)


def _growth(inquiry: Inquiry) -> float:
    """One more sequence in a step is taken to cost what one more token of a prompt does."""
    window, gaps = inquiry.window, inquiry.gaps
    tokens, streams = computed_prompt_tokens(window), streams_per_step(window)
    if not (gaps and gaps.normal_s and streams and tokens >= 1 and inquiry.split.prefill_s):
        return _USUAL_GROWTH
    together = prompts_per_step(window, finished(window), tokens / finished(window))
    return min(inquiry.split.prefill_s / together / tokens * streams / gaps.normal_s, 1)


def _finding(
    inquiry: Inquiry,
    cause: str,
    lost_s: float,
    speedups: Range,
    queue_s: float,
    evidence: str,
    advice: str,
) -> Finding:
    return Finding(
        cause=cause,
        lost_share=lost_s / inquiry.total_s,
        lost_seconds=lost_s,
        evidence=evidence,
        advice=advice,
        predicted_speedup=speedups.likely,
        predicted_speedup_low=speedups.low,
        predicted_speedup_high=speedups.high,
        predicted_ttft_speedup=speedup_without(
            inquiry.total_s - inquiry.phases[Phase.DECODE], queue_s
        ),
        speedup_after_other_fixes=speedups.likely,
    )
