"""How two traces differ, for each step."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from stallscope.diagnosis.trace.results import Difference, Shift, TraceDiagnosis

_LISTED = 20


def with_difference(
    before: TraceDiagnosis, after: TraceDiagnosis, kernel_us: Sequence[dict[str, float]]
) -> TraceDiagnosis:
    """`kernel_us` has each kernel's time in a step, before and after."""
    warnings = [f"In the other trace: {warning}" for warning in before.warnings]
    if bool(after.steps_from) != bool(before.steps_from):
        warnings.append("Only one of the two traces has steps, so their times do not compare.")
    elif {p.phase for p in after.phases} != {p.phase for p in before.phases}:
        warnings.append("The two traces have different kinds of steps.")
    if after.device != before.device:
        warnings.append(f"The other trace is from another device: {before.device or 'none'}.")
    old, new = ([finding.cause for finding in side.findings] for side in (before, after))
    difference = Difference(
        before.files,
        _speedup(before.step_ms, after.step_ms),
        _speedup(before.traced_step_ms, after.traced_step_ms),
        _shifts(_state_us(before), _state_us(after)),
        _shifts(*kernel_us),
        tuple(cause for cause in old if cause not in new),
        tuple(cause for cause in new if cause not in old),
    )
    return msgspec.structs.replace(after, diff=difference, warnings=(*after.warnings, *warnings))


def _speedup(before_ms: float | None, after_ms: float | None) -> float | None:
    return before_ms / after_ms if before_ms and after_ms else None


def _state_us(side: TraceDiagnosis) -> dict[str, float]:
    seconds: Counter[str] = Counter()
    for line in side.budget:
        seconds.update({line.state: line.seconds})
    step_us = 1000 * (side.step_ms or 0)
    return {state: step_us * s / seconds.total() for state, s in seconds.items()}


def _shifts(before: dict[str, float], after: dict[str, float]) -> tuple[Shift, ...]:
    shifts = [Shift(name, before.get(name, 0.0), after.get(name, 0.0)) for name in before | after]
    shifts.sort(key=lambda shift: -abs(shift.after_us - shift.before_us))
    return tuple(shift for shift in shifts[:_LISTED] if shift.before_us or shift.after_us)
