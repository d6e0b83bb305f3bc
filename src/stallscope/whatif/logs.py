"""What a fix would save, as far as a log's sums of seconds say."""

from stallscope.signals.series import Range
from stallscope.timeline.assumptions import (
    BATCH_COST_ON_CPU,
    BATCH_COST_ON_GPU,
    BATCH_COST_UNKNOWN,
    Assumption,
)
from stallscope.timeline.sources.logs import LogTimeline
from stallscope.timeline.state import QUEUES, State
from stallscope.whatif.counters import with_larger_batch
from stallscope.whatif.gains import Savings, saved_s, speedup_from
from stallscope.whatif.gauges import MOST_BATCH_COST

# How far off a gain may be: one that the log's own times give, and one from a constant.
_MEASURED_ERROR, _ASSUMED_ERROR = 1.25, 2.0
# Hardly any CPU decodes a batch in less.
_GPU_STEP_S = 0.03


def log_savings(timeline: LogTimeline, removed: frozenset[State], *, assumed: bool) -> Savings:
    total_s, lost_s = timeline.total_s, float(timeline.lost_to(removed or [State.ASLEEP]).sum())
    queue_s = sum(float(timeline.lost_s(state).sum()) for state in removed & QUEUES)
    error = _ASSUMED_ERROR if assumed else _MEASURED_ERROR
    whole, alone = speedup_from(total_s, lost_s), speedup_from(total_s, lost_s - queue_s)
    growth = _batch_cost(timeline)
    # The constant is of a step with one sequence.
    batch = max(timeline.queue.running, 1)
    share = growth.value * batch / (1 + growth.value * (batch - 1))
    low, likely = (with_larger_batch(whole / alone, cost) for cost in (MOST_BATCH_COST, share))
    speedups = low * (1 + (alone - 1) / error), likely * alone, whole * error
    alone_s = Range(*(saved_s(total_s, speedup) for speedup in speedups))
    return Savings(
        alone_s,
        alone_s.likely,
        queue_s,
        first_token_s=timeline.before_first_token_s(*removed) * timeline.work.prefill_s.any(),
        assumed=(growth,) if queue_s else (),
    )


def _batch_cost(timeline: LogTimeline) -> Assumption:
    platform, pace = timeline.deployment.platform, timeline.pace
    if platform == "cpu":
        return BATCH_COST_ON_CPU
    on_gpu = platform or (pace and pace.batch >= 2 and pace.token_s < _GPU_STEP_S)
    return BATCH_COST_ON_GPU if on_gpu else BATCH_COST_UNKNOWN
