"""What a fix would save, as far as the histograms of saved pages bound it."""

from stallscope.signals.series import NOTHING, Range
from stallscope.timeline.assumptions import BATCH_COST_UNKNOWN, SEQUENCE_AS_TOKEN, Assumption
from stallscope.timeline.counters.gaps import prompts_per_step, streams_per_step
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.sources.counters import CounterTimeline
from stallscope.timeline.state import QUEUES, State
from stallscope.whatif.gains import Savings, saved_s, speedup_from
from stallscope.whatif.gauges import MOST_BATCH_COST

# The buckets bound the loss, but not how the engine runs without it.
_MARGIN = 1.1


def counter_savings(timeline: CounterTimeline, removed: frozenset[State]) -> Savings:
    total_s, gaps = timeline.total_s, timeline.gaps
    lost_s = sum(float(timeline.lost_s(state).sum()) for state in removed)
    queue_s, assumed = 0.0, tuple[Assumption, ...]()
    if removed & QUEUES:
        preempted_s = gaps.preempted_s if gaps and State.PREEMPTED in removed else NOTHING
        queue_s, growth = lost_s - preempted_s.likely, _batch_growth(timeline)
        assumed = (SEQUENCE_AS_TOKEN,)
        if growth is None:
            growth, assumed = BATCH_COST_UNKNOWN.value, (BATCH_COST_UNKNOWN,)
        # Those who waited would join the batch, which slows each step.
        fuller = speedup_from(total_s, lost_s)
        low, likely = (with_larger_batch(fuller, share) for share in (MOST_BATCH_COST, growth))
        most_s = queue_s + preempted_s.high
    else:
        least_s, _, most_s = gaps.stalled_s if gaps else NOTHING
        low = max(speedup_from(total_s, least_s) / _MARGIN, 1)
        likely = speedup_from(total_s, lost_s)
        # At best, nearly all the time before a first token went to those prefills as well.
        most_s = max(most_s, lost_s + timeline.first_token_s)
    speedups = low, likely, speedup_from(total_s, most_s) * _MARGIN
    alone_s = Range(*(saved_s(total_s, speedup) for speedup in speedups))
    return Savings(alone_s, alone_s.likely, lost_s, first_token_s=queue_s, assumed=assumed)


def with_larger_batch(fuller: float, share: float) -> float:
    """The speedup from a batch so many times as large, if that share of a step grows with it."""
    return fuller / (1 + share * (fuller - 1))


def _batch_growth(timeline: CounterTimeline) -> float | None:
    """The share of a step that grows with its batch, if a sequence costs what a prompt token
    does."""
    window, gaps = timeline.window, timeline.gaps
    tokens, streams = window.computed_prompt_tokens, streams_per_step(window)
    if not (gaps and gaps.normal_s and streams and tokens >= 1 and timeline.split.prefill_s):
        return None
    together = prompts_per_step(window, finished(window), tokens / finished(window))
    sequence_s = SEQUENCE_AS_TOKEN.value * timeline.split.prefill_s / together / tokens
    return min(sequence_s * streams / gaps.normal_s, 1)
