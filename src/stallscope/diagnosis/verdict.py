"""The one verdict: how a server is doing, in a word and in a few sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.causes.base.registry import CAUSES, cause_of
from stallscope.diagnosis.rank import Ranking
from stallscope.signals.failures import Failures
from stallscope.timeline.budget import BudgetLine, share_in
from stallscope.timeline.state import State
from stallscope.units import duration

# A loss without a cause that makes requests half as long again shows a slow server by itself.
SLOW_SHARE = 1 / 3

# A failure that comes sooner than this has cost its client no wait worth telling.
_LONG_WAIT_S = 1.0
_WORTH_MENTIONING = 1.05
_WITHOUT_A_CAUSE = {
    State.TRANSIT: "was spent outside the engine: in the network, a proxy or the API front end",
    State.OWN_THREADS: "went to waiting for CPUs held by the server's threads or the recorder",
    State.OBSERVER: "went to opening and closing kernel windows; try --kernels after",
    State.STOLEN: "was taken by the hypervisor",
    State.UNEXPLAINED: "is unexplained: the engine stalled for a reason that was not seen",
}


class Assessment(StrEnum):
    """Finding no cause is `unknown`, unless the speed was checked and is normal."""

    FAILING = "failing"
    SLOW = "slow"
    HEALTHY = "healthy"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Speed:
    """Whether the engine's own work takes what it should. `reason` is a clause."""

    assessment: Assessment
    reason: str


@dataclass(frozen=True)
class UnexplainedLoss:
    """`stalled_share` is as much of `share` as certainly was no work."""

    sentence: str
    share: float = 0.0
    stalled_share: float = 0.0


@dataclass(frozen=True)
class Timing:
    """`opening` is a sentence without its full stop. If it gives a time, that is `mean_s`."""

    opening: str
    ranking: Ranking
    unexplained: Sequence[UnexplainedLoss]
    speed: Speed
    mean_s: float | None = None
    basis: str = "that"


def unexplained_losses(
    budget: Sequence[BudgetLine], basis: str = "request time"
) -> list[UnexplainedLoss]:
    """The noticeable ones, largest first."""
    shares = sorted(
        (
            (share_in(budget, state), state)
            for state in _WITHOUT_A_CAUSE
            if cause_of(state) not in CAUSES
        ),
        reverse=True,
    )
    return [
        UnexplainedLoss(
            f"{share:.0%} of {basis} {_WITHOUT_A_CAUSE[state]}.",
            share,
            share * (state is not State.TRANSIT),
        )
        for share, state in shares
        if share >= NOTICEABLE_SHARE
    ]


def conclude(
    timing: Timing | str, failures: Sequence[str] = (), *, failing: bool = False
) -> tuple[Assessment, str]:
    """A string says why no time is accounted for. Failures come first: no figure holds them."""
    assessment, rest = (Assessment.UNKNOWN, timing) if isinstance(timing, str) else _of(timing)
    if failing:
        assessment = Assessment.FAILING
    elif assessment is Assessment.HEALTHY and any(failures):
        assessment = Assessment.UNKNOWN
    return assessment, " ".join(filter(None, (*failures, rest)))


def _of(timing: Timing) -> tuple[Assessment, str]:
    opening, speed, ranking = timing.opening, timing.speed, timing.ranking
    if ranking.ranked:
        first = ranking.ranked[0]
        verdict = (
            f"{opening}, and {first.share:.0%} of {timing.basis} goes to {first.candidate.cause}"
        )
        if ranking.joint_speedup < _WORTH_MENTIONING:
            verdict += "; removing it would hardly shorten requests"
            if (sooner := first.gain.ttft_speedup) >= _WORTH_MENTIONING:
                verdict += f", but cut their TTFT {sooner:.1f}x"
        elif timing.mean_s:
            verdict = (
                f"{opening}; {duration(timing.mean_s / ranking.joint_speedup)} is within reach"
            )
        elif len(ranking.ranked) > 1:
            verdict += f"; fixing every finding would gain {ranking.joint_speedup:.2f}x"
        return Assessment.SLOW, f"{verdict}."
    if timing.unexplained:
        slow = sum(loss.stalled_share for loss in timing.unexplained) >= SLOW_SHARE
        return (
            Assessment.SLOW if slow else Assessment.UNKNOWN,
            f"{opening}. No known cause was found, but {timing.unexplained[0].sentence}",
        )
    if speed.assessment is Assessment.HEALTHY:
        return Assessment.HEALTHY, f"{opening}, which is normal: {speed.reason}."
    return Assessment.UNKNOWN, (
        f"{opening}. No known cause was found, but whether that speed is normal is not known: "
        f"{speed.reason}."
    )


def say_failed(kinds: Mapping[str, float], total: float) -> str:
    """Such as `9 of 10 requests failed (90%: 9 HTTP 500)`."""
    count = sum(kinds.values())
    listed = ", ".join(f"{number:,.0f} {kind}" for kind, number in kinds.items())
    share = count / max(total, count)
    percent = f"{share:.0%}" if 0.01 <= share <= 0.99 or share == 1 else f"{share:.2%}"
    return f"{count:,.0f} of {max(total, count):,.0f} requests failed ({percent}: {listed})"


def failures_sentence(failures: Failures) -> str:
    """Empty if none failed."""
    if not failures.count:
        return ""
    waited = f", after {duration(failures.waited_s)} on average"
    return (
        say_failed(failures.kinds, failures.count + failures.ok)
        + waited * (failures.waited_s >= _LONG_WAIT_S)
        + "."
    )
