"""The long gaps between tokens, and how much of them preemptions and long prompts can explain."""

from dataclasses import dataclass

from stallscope.engines.engine import Signal
from stallscope.signals.pages.buckets import Buckets, buckets_of
from stallscope.signals.pages.window import Window
from stallscope.signals.series import NOTHING, Range
from stallscope.timeline.timeline import LONG_PROMPT_STEPS, LONG_PROMPT_TOKENS

_LONG_GAP = 2
# The bound of a bucket. A step that holds fewer prompt tokens is no stall.
_STEP_TOKENS = 200
# A preempted request is recomputed, and that stalls the others as a new prompt does.
_FEW_PREEMPTIONS = 0.25
# The checks use means over the window, so they get this much slack.
_SLACK = 0.75


@dataclass(frozen=True)
class LongPrompts:
    count: float
    mean_tokens: float
    prefill_s: float


@dataclass(frozen=True)
class Gaps:
    """The ranges are request-seconds of decode beyond the normal gap.

    `stalled_s` is that of the `stalls` gaps from `long_s` on that no preemption accounts for.
    `prompts` is set only if they can have caused those.
    """

    normal_s: float
    long_s: float
    preempted_s: Range
    stalls: float
    stalled_s: Range
    prompts: LongPrompts | None


def read_gaps(window: Window, prefill_s: float, decode_s: float) -> Gaps | None:
    gaps = buckets_of(window, Signal.TOKEN_GAP_S)
    if gaps is None or not gaps.total:
        return None
    long_s = _LONG_GAP * gaps.median_bound()
    long = gaps.count_from(long_s)
    if long >= gaps.count:
        return None
    tail = gaps.sum_of_largest(long)
    normal_s = max(gaps.total - tail.likely, 0) / (gaps.count - long)
    # A preemption leaves one gap, in one stream, and that lasts until another request ends.
    preempted = min(window.gained(Signal.PREEMPTIONS), long)
    preempted_s, stalls = gaps.sum_of_largest(preempted), long - preempted
    rest = Range(
        tail.low - preempted_s.high, tail.likely - preempted_s.likely, tail.high - preempted_s.low
    )

    def excess(sums: Range, count: float) -> Range:
        # Gaps are counted as they happen, and decode time when a request ends.
        scale = decode_s / gaps.total
        return Range(*(max(s - count * normal_s, 0) * scale for s in sums)) if count else NOTHING

    prompts = _long_prompts(window, prefill_s)
    if not (prompts and stalls and _explains(window, prompts, stalls, rest.likely, normal_s)):
        prompts = None
    return Gaps(
        normal_s, long_s, excess(preempted_s, preempted), stalls, excess(rest, stalls), prompts
    )


def streams_per_step(window: Window) -> float | None:
    steps = window.gained(f"{Signal.STEP_TOKENS}.count")
    return max(window.gained(f"{Signal.TOKEN_GAP_S}.count") / steps, 1) if steps >= 1 else None


def prompts_per_step(window: Window, prompts: float, tokens: float) -> float:
    """Prompts in one prefill batch each count the step's time. `tokens` is the mean of one."""
    steps = buckets_of(window, Signal.STEP_TOKENS)
    if steps is None:
        return 1
    bound = max(steps.lows[steps.lows < min(tokens, _STEP_TOKENS)], default=0)
    return max(prompts / max(steps.count_from(bound), 1), 1)


def _long_prompts(window: Window, prefill_s: float) -> LongPrompts | None:
    lengths: Buckets | None = buckets_of(window, Signal.COMPUTED_PROMPT_TOKENS)
    uncached = 1.0
    if lengths is None:
        lengths = buckets_of(window, Signal.PROMPT_TOKENS)
        uncached = window.computed_prompt_tokens / max(window.gained(Signal.PROMPT_TOKENS), 1)
    if lengths is None:
        count = window.gained(f"{Signal.TTFT_S}.count")
        tokens, share = window.computed_prompt_tokens, 1.0
    else:
        count = lengths.count_from(_STEP_TOKENS)
        tokens = lengths.sum_of_largest(count).likely
        tokens, share = tokens * uncached, tokens / max(lengths.total, 1)
    if count < 1 or tokens < LONG_PROMPT_TOKENS * count:
        return None
    return LongPrompts(count, tokens / count, prefill_s * share)


def _explains(
    window: Window, prompts: LongPrompts, stalls: float, stalled_s: float, normal_s: float
) -> bool:
    """A quota or a pause makes long gaps too: more of them, or longer ones, than prompts can."""
    streams = streams_per_step(window) or max(*window.levels(Signal.RUNNING), 1)
    prefilling_s = prompts.prefill_s / prompts_per_step(window, prompts.count, prompts.mean_tokens)
    each_s = prompts.prefill_s / prompts.count
    return (
        window.gained(Signal.PREEMPTIONS) < _FEW_PREEMPTIONS * prompts.count
        and each_s >= LONG_PROMPT_STEPS * normal_s
        and each_s >= _SLACK * stalled_s / stalls
        and prefilling_s * streams >= _SLACK * stalled_s
        and prompts.count * prompts.mean_tokens * streams >= _STEP_TOKENS * stalls
    )
