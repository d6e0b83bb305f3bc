"""The scorecard: what each level of access, and each peer, answered in the cases."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

import msgspec

from stallscope.lab.scoring.truth import Truth

NOTHING = "none"

_LARGE = 2.0
# This finding says that it does not know the cause.
_NO_NAME = "slow-steps"


class Answer(msgspec.Struct, frozen=True):
    """`predicted_speedup` is for fixing the injected causes, if it found just as many of them.

    In a drawn case it is the first finding's, which `names` its culprit and its remedy's settings.
    """

    found: tuple[str, ...]
    predicted_speedup: float | None = None
    interval_holds: bool | None = None
    unexplained_share: float | None = None
    assessment: str | None = None
    names: tuple[str, ...] = ()


class ScoredCase(msgspec.Struct, frozen=True):
    truth: Truth
    answers: dict[str, Answer]


class Rate(msgspec.Struct, frozen=True):
    count: int
    of: int

    def __str__(self) -> str:
        return f"{self.count}/{self.of} ({self.count / self.of:.0%})" if self.of else "-"


class Score(msgspec.Struct, frozen=True):
    """A faulty case is `right_first`, `wrong_first` or `silent`.

    `extra` ones also have a needless finding. `confusion` counts the first findings by cause.
    """

    right_first: Rate
    wrong_first: Rate
    silent: Rate
    extra: Rate
    false_alarms: Rate
    both_of_pair: Rate
    intervals_hold: Rate
    median_prediction_error: float | None
    median_unexplained_share: float | None
    confusion: dict[str, dict[str, int]]


class DrawnScore(msgspec.Struct, frozen=True):
    """Of the slowdowns, but for `false_alarms` among the decoys. `large` ones are of 2x or more."""

    named: Rate
    misnamed: Rate
    large_called_healthy: Rate
    rest_called_healthy: Rate
    false_alarms: Rate
    median_prediction_error: float | None


class Scorecard(msgspec.Struct, frozen=True):
    """`scores` has the levels of access and the peers. Faults that were `too_weak` are in none."""

    scores: dict[str, Score]
    too_weak: int
    median_control_ratio: float | None
    skipped: tuple[str, ...]
    cases: tuple[ScoredCase, ...]
    drawn: dict[str, DrawnScore] = {}


def build_scorecard(cases: Sequence[ScoredCase], skipped: Sequence[str] = ()) -> Scorecard:
    answered: dict[str, list[tuple[Truth, Answer]]] = defaultdict(list)
    drawn: dict[str, list[tuple[Truth, Answer]]] = defaultdict(list)
    for case in cases:
        for name, answer in case.answers.items():
            own = drawn if case.truth.is_drawn else answered
            own[name] += [(case.truth, answer)] * (not case.truth.too_weak)
    return Scorecard(
        scores={name: _score(pairs) for name, pairs in answered.items()},
        too_weak=sum(case.truth.too_weak for case in cases),
        median_control_ratio=_median([case.truth.control_ratio for case in cases]),
        skipped=tuple(skipped),
        cases=tuple(cases),
        drawn={name: _score_drawn(pairs) for name, pairs in drawn.items()},
    )


def is_right(truth: Truth, answer: Answer) -> bool:
    if truth.culprits:
        names = set(answer.names)
        return bool(names.intersection(truth.culprits)) and names.isdisjoint(truth.bystanders)
    return answer.found[0] in truth.causes if answer.found else not truth.causes


def _score_drawn(pairs: list[tuple[Truth, Answer]]) -> DrawnScore:
    slow = [(truth, answer, truth.gain or 1.0) for truth, answer in pairs if truth.culprits]
    errors = [
        abs(a.predicted_speedup / g - 1)
        for t, a, g in slow
        if a.predicted_speedup and is_right(t, a)
    ]
    return DrawnScore(
        named=_rate([is_right(t, a) for t, a, _ in slow]),
        misnamed=_rate(
            [bool(a.found) and a.found[0] != _NO_NAME and not is_right(t, a) for t, a, _ in slow]
        ),
        large_called_healthy=_rate([a.assessment == "healthy" for _, a, g in slow if g >= _LARGE]),
        rest_called_healthy=_rate([a.assessment == "healthy" for _, a, g in slow if g < _LARGE]),
        false_alarms=_rate([bool(a.found) for t, a in pairs if not t.culprits]),
        median_prediction_error=_median(errors),
    )


def _score(pairs: list[tuple[Truth, Answer]]) -> Score:
    faulty = [(truth, answer) for truth, answer in pairs if truth.causes]
    confusion: dict[str, Counter[str]] = defaultdict(Counter)
    for truth, answer in pairs:
        if len(truth.causes) < 2:
            confusion[(*truth.causes, NOTHING)[0]][(*answer.found, NOTHING)[0]] += 1
    errors = [
        abs(answer.predicted_speedup / truth.gain - 1)
        for truth, answer in faulty
        if answer.predicted_speedup and truth.gain
    ]
    return Score(
        right_first=_rate([is_right(t, a) for t, a in faulty]),
        wrong_first=_rate([bool(a.found) and not is_right(t, a) for t, a in faulty]),
        silent=_rate([not a.found for _, a in faulty]),
        extra=_rate([is_right(t, a) and not set(a.found) <= set(t.causes) for t, a in faulty]),
        false_alarms=_rate([bool(a.found) for t, a in pairs if not t.causes]),
        both_of_pair=_rate([set(t.causes) <= set(a.found) for t, a in faulty if len(t.causes) > 1]),
        intervals_hold=_rate([a.interval_holds for _, a in faulty if a.interval_holds is not None]),
        median_prediction_error=_median(errors),
        median_unexplained_share=_median([answer.unexplained_share for _, answer in faulty]),
        confusion={cause: dict(counts) for cause, counts in sorted(confusion.items())},
    )


def _rate(outcomes: Sequence[bool]) -> Rate:
    return Rate(sum(outcomes), len(outcomes))


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
