"""How two traces differ, for each step."""

from collections import Counter
from dataclasses import dataclass

import msgspec

from stallscope.timeline.trace.lines import CriticalLine

_LISTED = 20


@dataclass(frozen=True)
class Side:
    files: tuple[str, ...]
    step_ms: float
    traced_step_ms: float
    budget: tuple[CriticalLine, ...]
    kernel_us: dict[str, float]
    causes: tuple[str, ...]


class Shift(msgspec.Struct, frozen=True):
    name: str
    before_us: float
    after_us: float


class Difference(msgspec.Struct, frozen=True):
    """From the trace in `files` to this one. A speedup is None unless both hold work."""

    files: tuple[str, ...]
    speedup: float | None
    traced_speedup: float | None
    states: tuple[Shift, ...]
    kernels: tuple[Shift, ...]
    causes_gone: tuple[str, ...]
    causes_new: tuple[str, ...]


def compare_sides(before: Side, after: Side) -> Difference:
    both = before.step_ms > 0 and after.step_ms > 0
    return Difference(
        before.files,
        before.step_ms / after.step_ms if both else None,
        before.traced_step_ms / after.traced_step_ms if both else None,
        _shifts(_state_us(before), _state_us(after)),
        _shifts(before.kernel_us, after.kernel_us),
        tuple(cause for cause in before.causes if cause not in after.causes),
        tuple(cause for cause in after.causes if cause not in before.causes),
    )


def _state_us(side: Side) -> dict[str, float]:
    seconds: Counter[str] = Counter()
    for line in side.budget:
        seconds.update({line.state: line.seconds})
    return {state: side.step_ms * 1000 * s / seconds.total() for state, s in seconds.items()}


def _shifts(before: dict[str, float], after: dict[str, float]) -> tuple[Shift, ...]:
    shifts = [Shift(name, before.get(name, 0.0), after.get(name, 0.0)) for name in before | after]
    shifts.sort(key=lambda shift: -abs(shift.after_us - shift.before_us))
    return tuple(shift for shift in shifts[:_LISTED] if shift.before_us or shift.after_us)
