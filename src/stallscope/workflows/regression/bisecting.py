"""Finds what makes the bad command slow, among its flags and variables or among ordered values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from stallscope.comparison.agreement import Agreement, agreement
from stallscope.comparison.conditions import option_name
from stallscope.comparison.explanation.build import blame_for, explain
from stallscope.comparison.regression_results import Culprit
from stallscope.comparison.results import Explained, Ratio
from stallscope.comparison.stages import CONFIDENCE, ratio_of
from stallscope.comparison.verdict import differences_between
from stallscope.errors import ServerError
from stallscope.experiments.edits import Command, Edit, applied, long_name_of
from stallscope.experiments.search import first_slow, smallest_slow_set
from stallscope.workflows.regression.starts import Starter, Starts

# Of one step of the search. Its result is then measured at the usual confidence.
_STEP_CONFIDENCE = 0.8
# What is left of the slowdown is searched too, from this share of it.
_WORTH_SEARCHING = 0.25


@dataclass
class Bisecting:
    """Its fields hold what is known so far."""

    starter: Starter
    slowdown: Ratio | None = None
    explanation: tuple[Explained, ...] = ()
    culprits: list[Culprit] = field(default_factory=list)
    mended: Command | None = None
    left: Ratio | None = None
    answers: Agreement | None = None
    warnings: list[str] = field(default_factory=list)
    _scores: dict[str, float] = field(default_factory=dict)

    def among_edits(self, good_command: Command, bad_command: Command, edits: list[Edit]) -> None:
        def starts_with(chosen: Sequence[Edit]) -> Starts:
            own = [one for one in edits if one in chosen]
            command = applied(good_command, (one.apply for one in own))
            return self.starter.of(bad_command if own == edits else command, list(map(str, own)))

        def is_slow(chosen: Sequence[Edit], than: Starts) -> bool | None:
            return self._is_slow(starts_with(chosen), good, than)

        good = self._must_start(starts_with(()), "good")
        slow = bad = self._must_start(starts_with(edits), "bad")
        if not (whole := self._compare_ends(good, slow)):
            return
        left, suspects = self._by_suspicion(edits, bad.runs[0].diagnosis.engine)
        while left:
            found = smallest_slow_set(left, partial(is_slow, than=slow), suspects)
            self._note([*map(str, found)], [one.name for one in found], good, starts_with(found))
            left, suspects = [one for one in left if one not in found], 0
            self.mended = applied(bad_command, (one.undo for one in edits if one not in left))
            if (slow := starts_with(left)).error:
                self.warnings.append(f"The mended command did not work: {slow.error}")
                return
            self.answers = agreement([bad.answers], slow.answers)
            if not left or not self._is_still_slow(good, slow, whole):
                return

    def among_values(self, commands: Sequence[Command], values: Sequence[str]) -> None:
        def starts_at(place: int) -> Starts:
            return self.starter.of(commands[place], [values[place]])

        good = self._must_start(starts_at(0), "first")
        bad = self._must_start(starts_at(len(values) - 1), "last")
        if not self._compare_ends(good, bad):
            return
        fast, slow = first_slow(len(values), lambda n: self._is_slow(starts_at(n), good, bad))
        suspects = values[fast + 1 : slow + 1]
        self._note([" or ".join(suspects)], suspects, starts_at(fast), starts_at(slow))
        self.mended = commands[fast]
        self.answers = agreement([bad.answers], starts_at(fast).answers)
        if fast:
            self.left = self._ratio(good, starts_at(fast))
        if skipped := suspects[:-1]:
            self.warnings.append(f"{', '.join(skipped)} did not start, and may be the first.")
        self._explain(starts_at(fast), starts_at(slow))

    def _must_start(self, starts: Starts, which: str) -> Starts:
        if not starts.runs:
            self.starter.forget_error(starts)
            raise ServerError(f"with the {which} command, {starts.error}")
        return starts

    def _compare_ends(self, good: Starts, bad: Starts) -> float | None:
        """The logarithm of the slowdown, if there is one."""
        found = self.starter.settle((good, bad), (-1, 1), CONFIDENCE)
        self.slowdown = self._ratio(good, bad)
        if not (found.low and found.low > 0):
            return None
        self._explain(good, bad)
        return found.value

    def _explain(self, good: Starts, bad: Starts) -> None:
        a, b = good.runs, bad.runs
        differing = differences_between(a, b, ())
        self.explanation = explain(a, b, differing)
        self._scores = blame_for(a, b, differing).scores

    def _by_suspicion(self, edits: list[Edit], engine: str) -> tuple[list[Edit], int]:
        """And how many of the first are named by the explanation, or are likeliest without it."""
        named = next((term.difference for term in self.explanation if term.difference), None)

        def score(edit: Edit) -> float:
            name = option_name(long_name_of(edit, engine))
            return math.inf if name == named else self._scores.get(name, 0.0)

        ordered = sorted(edits, key=score, reverse=True)
        most = score(ordered[0])
        return ordered, sum(score(one) == most for one in edits) * (most > 0)

    def _is_slow(self, starts: Starts, good: Starts, bad: Starts) -> bool | None:
        """Whether it is nearer to the bad one."""
        if not starts.runs:
            return None
        if starts is good or starts is bad:
            return starts is bad
        return self.starter.settle((good, starts, bad), (-0.5, 1, -0.5), _STEP_CONFIDENCE).value > 0

    def _is_still_slow(self, good: Starts, mended: Starts, whole: float) -> bool:
        pair = good, mended
        if self.starter.estimate(pair, (-1, 1), CONFIDENCE).value < _WORTH_SEARCHING * whole:
            self.left = self._ratio(*pair)
            return False
        found = self.starter.settle(pair, (-1, 1), CONFIDENCE)
        self.left = self._ratio(*pair)
        return bool(found.low and found.low > 0)

    def _note(self, said: Sequence[str], names: Sequence[str], good: Starts, slow: Starts) -> None:
        if not slow.runs:
            self.warnings.append(f"{' and '.join(said)} did not start alone: {slow.error}")
            return
        found = self.starter.settle((good, slow), (-1, 1), CONFIDENCE)
        alone = ratio_of(found, 1.0)
        assert alone.low and alone.high
        change = " and ".join(said)
        self.culprits.append(Culprit(change, tuple(names), alone.ratio, alone.low, alone.high))

    def _ratio(self, a: Starts, b: Starts) -> Ratio:
        found = self.starter.estimate((a, b), (-1, 1), CONFIDENCE)
        return replace(ratio_of(found, self.starter.figure(a)), b=self.starter.figure(b))
