"""The request-seconds of a window by phase. What no series times is not taken for work."""

from dataclasses import dataclass, field

from stallscope.engines.engine import Signal
from stallscope.signals.pages.window import Window
from stallscope.timeline.budget import Phase

# A gauge is one moment of the window, and a mean token of a prompt may cost more than it seems.
_GAUGE_SLACK, _PREFILL_SLACK = 2, 4


@dataclass(frozen=True)
class Split:
    """`unexplained` and `deferred_s`, which is of the queue, are parts of `phases`.

    Unless `queue_is_timed`, the queue is what the gauges show of it.
    """

    phases: dict[Phase, float]
    unexplained: dict[Phase, float] = field(default_factory=dict)
    deferred_s: float = 0.0
    queue_is_timed: bool = False

    @property
    def prefill_s(self) -> float:
        """Zero where a queue that is not timed may be part of it."""
        hidden = Phase.PREFILL in self.unexplained and not self.queue_is_timed
        return 0 if hidden else self.phases[Phase.PREFILL]


def finished(window: Window) -> float:
    """Zero also for an engine that does not count its requests."""
    return window.gained(f"{Signal.E2E_S}.count")


def split_time(window: Window) -> Split | None:
    """None if no request finished."""
    if e2e_s := window.mean(Signal.E2E_S):
        return _scaled(_of_one_request(window, e2e_s), e2e_s * finished(window))
    if decode_s := window.gained(Signal.DECODE_TOTAL_S):
        return Split({Phase.PREFILL: window.gained(Signal.PREFILL_TOTAL_S), Phase.DECODE: decode_s})
    return None


def _scaled(split: Split, total_s: float) -> Split:
    """Means may add up to more, since a request counts in some early and in others as it ends."""
    whole_s = sum(split.phases.values())
    return Split(
        {phase: s / whole_s * total_s for phase, s in split.phases.items()},
        {phase: s / whole_s * total_s for phase, s in split.unexplained.items()},
        split.deferred_s / whole_s * total_s,
        split.queue_is_timed,
    )


def _of_one_request(window: Window, e2e_s: float) -> Split:
    ttft_s, decode_s = window.mean(Signal.TTFT_S), window.mean(Signal.DECODE_S)
    queue_s, prefill_s = window.mean(Signal.QUEUE_S), window.mean(Signal.PREFILL_S)
    times_all = None not in (queue_s, prefill_s, decode_s)
    if decode_s is None and ttft_s is not None:
        decode_s = max(e2e_s - ttft_s, 0)
        queue_s, prefill_s = (
            _per_first_token(window, n) for n in (Signal.QUEUE_S, Signal.PREFILL_S)
        )
    timed = {Phase.QUEUE: queue_s, Phase.PREFILL: prefill_s, Phase.DECODE: decode_s}
    phases = {phase: seconds or 0.0 for phase, seconds in timed.items()}
    rest_s = max(e2e_s - sum(phases.values()), 0)
    served_s = phases[Phase.PREFILL] + phases[Phase.DECODE]
    waiting_s, deferred_s = (
        _by_gauge(window, g, served_s) for g in (Signal.WAITING, Signal.DEFERRED)
    )
    if times_all:
        # Such an engine counts every wait in its queue, and the rest passed in its front end.
        share = deferred_s / (deferred_s + waiting_s) if deferred_s else 0
        deferred_s = min(share * phases[Phase.QUEUE], _GAUGE_SLACK * deferred_s)
        return Split({Phase.OUTSIDE: rest_s} | phases, {}, deferred_s, queue_is_timed=True)
    # The rest is a queue as far as requests were seen in one that is not timed.
    seen_s = deferred_s + (waiting_s if queue_s is None else 0)
    spare_s = rest_s - (_longest_prefill_s(window, served_s) if prefill_s is None else 0)
    queued_s = max(min(seen_s, spare_s), 0) if decode_s is not None else 0
    phases[Phase.QUEUE] += queued_s
    before_first_token = prefill_s is None and decode_s is not None
    where = Phase.PREFILL if before_first_token else Phase.OUTSIDE
    phases = {Phase.OUTSIDE: 0.0} | phases | {where: rest_s - queued_s}
    deferred_s = queued_s * deferred_s / seen_s if queued_s else 0
    return Split(phases, {where: phases[where]}, deferred_s, queue_s is not None)


def _per_first_token(window: Window, histogram: str) -> float | None:
    """Health checks pass through the scheduler too, and would lower its own mean."""
    mean_s, answered = window.mean(histogram), window.gained(f"{Signal.TTFT_S}.count")
    if mean_s is None:
        return None
    most_s = max(window.mean(Signal.TTFT_S) or 0, mean_s)
    return min(max(window.gained(f"{histogram}.sum") / answered, mean_s), most_s)


def _by_gauge(window: Window, gauge: Signal, served_s: float) -> float:
    """Little's law: requests pass through both, so their times are as their numbers."""
    return served_s * sum(window.levels(gauge)) / max(sum(window.levels(Signal.RUNNING)), 1)


def _longest_prefill_s(window: Window, decode_s: float) -> float:
    """A prompt's token costs about what one sequence adds to a step, and never a whole step."""
    output = window.gained(Signal.OUTPUT_TOKENS) / finished(window)
    step_s = decode_s / output if output >= 1 else window.mean(Signal.TOKEN_GAP_S) or 0
    tokens = window.computed_prompt_tokens / finished(window)
    batch = max(*window.levels(Signal.RUNNING), 1)
    return tokens * step_s * min(_PREFILL_SLACK / batch, 1)
