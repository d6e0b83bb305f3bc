"""The assessment of a run of a load, and the verdict that words it."""

from collections.abc import Sequence
from dataclasses import dataclass

from stallscope.diagnosis.load.caveats import Nameless
from stallscope.diagnosis.load.speed import Speed
from stallscope.diagnosis.results import Finding, Measurement
from stallscope.diagnosis.verdict import SLOW_SHARE, Assessment, failures_sentence
from stallscope.run.manifest import Ending
from stallscope.signals.failures import Failures
from stallscope.timeline.budget import State

_WORTH_MENTIONING = 1.05


@dataclass(frozen=True)
class Timing:
    """What is known of the requests that succeeded. `mean_s` is how long one took."""

    mean_s: float
    joint_speedup: float
    findings: Sequence[Finding]
    nameless: Sequence[Nameless]
    speed: Speed


def conclude(
    measured: Measurement, failures: Failures, timing: Timing | None
) -> tuple[Assessment, str]:
    """Failures come first, since no figure holds them."""
    gone = measured.ending is Ending.SERVER_GONE
    opening = ["The server stopped answering." * gone, failures_sentence(failures)]
    if timing:
        subject = "Those that succeeded" if failures.count else "Requests"
        assessment, rest = _of_timing(f"{subject} take {format_duration(timing.mean_s)}", timing)
    elif failures.ok:
        assessment, rest = Assessment.UNKNOWN, "No request that finished was seen on a replica."
    else:
        assessment, rest = Assessment.UNKNOWN, "No request finished, so no time is accounted for."
    if gone or failures.failing:
        assessment = Assessment.FAILING
    elif assessment is not Assessment.SLOW and measured.slo and _missed_slo(measured):
        assessment, rest = Assessment.SLOW, f"{rest} They miss the SLO."
    elif assessment is Assessment.HEALTHY and failures.count:
        assessment = Assessment.UNKNOWN
    return assessment, " ".join(filter(None, (*opening, rest)))


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _missed_slo(measured: Measurement) -> bool:
    """At every stage: a sweep or a search is meant to go past what the server can take."""
    judged = [stage.goodput for stage in measured.stages if stage.goodput]
    return bool(judged) and not measured.cut_short and not any(one.met for one in judged)


def _of_timing(opening: str, timing: Timing) -> tuple[Assessment, str]:
    speed = timing.speed
    too_slow = speed.assessment is Assessment.SLOW
    if timing.findings:
        best = timing.findings[0]
        verdict = (
            f"{opening}, and {best.lost_share:.0%} of that goes to {best.cause}; "
            "removing it would hardly shorten them."
        )
        if timing.joint_speedup >= _WORTH_MENTIONING:
            reach = format_duration(timing.mean_s / timing.joint_speedup)
            verdict = f"{opening}; {reach} is within reach."
        return Assessment.SLOW, verdict + f" The engine is slow: {speed.reason}." * too_slow
    if too_slow:
        return Assessment.SLOW, f"{opening}, which is slow: {speed.reason}. No known cause fits."
    if timing.nameless:
        in_engine = (loss for loss in timing.nameless if loss.state is not State.TRANSIT)
        slow = sum(loss.share for loss in in_engine) >= SLOW_SHARE
        return (
            Assessment.SLOW if slow else Assessment.UNKNOWN,
            f"{opening}. No known cause was found, but {timing.nameless[0]}",
        )
    if speed.assessment is Assessment.HEALTHY:
        return Assessment.HEALTHY, f"{opening}, which is normal: {speed.reason}."
    return Assessment.UNKNOWN, (
        f"{opening}. No known cause was found, but whether that speed is normal is not known: "
        f"{speed.reason}."
    )
