"""Each request's own times, from the steps that the probe recorded."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.probe_tables import BatchMember, Sequence, Step
from stallscope.run.reader import Run
from stallscope.signals.series import Flags, Floats, Level, run_seconds
from stallscope.timeline.timeline import LONG_PROMPT_TOKENS


@dataclass(frozen=True)
class Probed:
    """A sequence that was under way when the recording began has no `first_s` of its own.

    One that is still under way at its end has `left_s` beyond it.
    """

    arrived_s: Floats
    started_s: Floats
    first_s: Floats
    left_s: Floats
    step_start_s: Floats
    step_end_s: Floats
    # Tokens of all prompts, and of long ones, in each step.
    prompt_tokens: Floats
    long_tokens: Floats
    queue: Level


def read_probed(run: Run, end_s: float, still_busy: bool) -> Probed | None:
    """None without steps, and for several engines, whose numbers would collide.

    The probe records no ends: the last step's requests have left unless the engine is `still_busy`.
    """
    if len(np.unique(run.column(Step, "pid"))) != 1:
        return None
    numbers, rows = np.unique(run.column(Step, "step"), return_index=True)
    step_start_s, step_end_s = (
        np.maximum.accumulate(run_seconds(run, run.column(Step, name)[rows]))
        for name in ("start_ns", "end_ns")
    )
    known, described = np.unique(run.column(Sequence, "sequence"), return_index=True)
    first = np.searchsorted(numbers, run.column(BatchMember, "first_step"))
    end = np.searchsorted(
        numbers, run.column(BatchMember, "first_step") + run.column(BatchMember, "steps")
    )
    usable = (end > first) & np.isin(run.column(BatchMember, "sequence"), known)
    if not usable.any():
        return None
    first, last, prefill = (
        first[usable],
        end[usable] - 1,
        run.column(BatchMember, "prefill")[usable],
    )
    seated, owner = np.unique(run.column(BatchMember, "sequence")[usable], return_inverse=True)
    described = described[np.searchsorted(known, seated)]

    def reduce(how: np.ufunc, values: Floats, start: float) -> Floats:
        result = np.full(len(seated), start)
        how.at(result, owner, values)
        return result

    started_s = reduce(np.minimum, step_start_s[first], np.inf)
    left_s = reduce(np.maximum, step_end_s[last], -np.inf)
    decoding_s = reduce(np.minimum, np.where(prefill, np.inf, step_start_s[first]), np.inf)
    # A prompt that is read again after a preemption is not the one before the first token.
    opening = prefill & (step_start_s[first] < decoding_s[owner])
    first_s = reduce(np.maximum, np.where(opening, step_end_s[last], -np.inf), -np.inf)
    arrived_ns = run.column(Sequence, "arrived_ns")[described]
    arrived_s = np.where(arrived_ns > 0, run_seconds(run, arrived_ns), started_s)
    prefilled = np.isfinite(first_s)
    arrived_s = np.minimum(arrived_s, started_s)
    started_s = np.where(prefilled, started_s, arrived_s)

    long = prefill & (run.column(Sequence, "prompt_tokens")[described] >= LONG_PROMPT_TOKENS)[owner]
    tokens = run.column(BatchMember, "tokens")[usable]

    def per_step(chosen: Flags) -> Floats:
        ups, downs = (
            np.bincount(at, tokens * chosen, len(numbers) + 1) for at in (first, last + 1)
        )
        return np.cumsum(ups - downs)[:-1].astype(float)

    waiting = run.column(Step, "waiting")[rows].astype(float)
    under_way = (left_s == step_end_s[-1]) & still_busy
    return Probed(
        arrived_s=arrived_s,
        started_s=started_s,
        first_s=np.maximum(first_s, started_s),
        left_s=np.where(under_way, np.maximum(left_s, end_s + 1), left_s),
        step_start_s=step_start_s,
        step_end_s=step_end_s,
        prompt_tokens=per_step(prefill),
        long_tokens=per_step(long),
        queue=Level(np.append(step_start_s, step_end_s[-1]), np.append(waiting, 0.0)),
    )
