"""The state of one start-up of a server, built as its log is read."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stallscope.engines.logs.slots import Slots
from stallscope.engines.logs.tally import Tally
from stallscope.run.startup import LogFacts, Phase, Setting

_DAY_S = 86400
# A stamp this far ahead is really a little behind: processes write out of order.
_BEHIND_S = _DAY_S - 3600
_MAX_DURATIONS = 4096


class Line(NamedTuple):
    """`stamp_s` is the time of day, or with `since_launch` the process's age.

    Dates are not used, since some engines leave out the year. `engine` is the number of the
    data-parallel engine that the writing process belongs to, and `origin` the source file that
    wrote it, if the line says.
    """

    message: str
    stamp_s: float | None = None
    since_launch: bool = False
    writer: str = ""
    engine: str = ""
    origin: str = ""


@dataclass
class Start:
    line: Line = field(default_factory=lambda: Line(""))
    # Seconds from the first line to this one, and to the last that belongs to the start-up.
    now_s: float | None = None
    end_s: float = 0.0
    opened: bool = False
    answering: bool = False
    marks_s: dict[str, float] = field(default_factory=dict)
    phases_s: dict[Phase, float] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Setting] = field(default_factory=dict)
    # Fields of LogFacts.
    facts: dict[str, Any] = field(default_factory=dict)
    # Fields of Deployment, and what a format keeps from one line to a later one.
    deployed: dict[str, Any] = field(default_factory=dict)
    noted: dict[str, Any] = field(default_factory=dict)
    # What holds for every start in the log, such as its devices. The starts share it.
    machine: dict[str, Any] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    slots: Slots = field(default_factory=Slots)
    _stamp_s: float = 0.0
    _since_launch: bool = False
    _amounts: set[tuple[str, str, str, float]] = field(default_factory=set)
    _last_engine: str = ""
    _reporting_ranks: dict[tuple[str, str], str] = field(default_factory=dict)

    def advance(self, line: Line) -> None:
        self.line = line
        if line.stamp_s is None or (self._since_launch and not line.since_launch):
            return
        if line.since_launch:
            self._since_launch, self.now_s = True, line.stamp_s
        elif self.now_s is None:
            self.now_s, self._stamp_s = 0.0, line.stamp_s
        elif (step_s := (line.stamp_s - self._stamp_s) % _DAY_S) < _BEHIND_S:
            self.now_s, self._stamp_s = self.now_s + step_s, line.stamp_s

    def mark(self, name: str) -> None:
        """Records the time of the first occurrence."""
        if self.now_s is not None and len(self.marks_s) < _MAX_DURATIONS:
            self.marks_s.setdefault(name, self.now_s)
            self.end_s = max(self.end_s, self.marks_s[name])

    def between(self, first: str, last: str) -> float | None:
        if first not in self.marks_s or last not in self.marks_s:
            return None
        return max(self.marks_s[last] - self.marks_s[first], 0.0)

    def answer(self) -> None:
        self.answering = True
        self.mark("answering")

    def end(self, *, crashed: bool) -> None:
        self.facts.setdefault("crashed", crashed)

    def add(self, name: str, amount: float) -> None:
        """A repeated line counts once, and a later reload of the weights does not count."""
        if not self.answering and len(self._amounts) < _MAX_DURATIONS:
            self._amounts.add((name, self.line.engine, self.line.writer, amount))
            self._last_engine = self.line.engine
            self.end_s = max(self.end_s, self.now_s or 0.0)

    def most(self, name: str, join: Callable[[list[float]], float] = sum) -> float | None:
        """The largest total of any one process, since ranks run in parallel.

        Among data-parallel engines, only the one that was ready last counts.
        """
        every = sorted(noted[1:] for noted in self._amounts if noted[0] == name)
        amounts: dict[str, list[float]] = defaultdict(list)
        for _, writer, amount in [a for a in every if a[0] == self._last_engine] or every:
            amounts[writer].append(amount)
        return max(map(join, amounts.values()), default=None)

    def is_reporting_rank(self, subject: str) -> bool:
        """Every rank of an engine logs the same message, so only the first rank counts."""
        key, writer = (subject, self.line.engine), self.line.writer
        if len(self._reporting_ranks) < _MAX_DURATIONS:
            self._reporting_ranks.setdefault(key, writer)
        return self._reporting_ranks.get(key) == writer

    def since(self, subject: str) -> float | None:
        """Seconds since it was last asked about that subject, if both lines have times."""
        last_s = self.noted.get(subject)
        if len(self.noted) < _MAX_DURATIONS:
            self.noted[subject] = self.now_s
        return None if last_s is None or self.now_s is None else max(self.now_s - last_s, 0)

    def phase(self, phase: Phase, seconds: float | None) -> None:
        if seconds is not None:
            self.phases_s[phase] = max(seconds, 0.0)

    def uses(self, name: str, value: str, *, fell_back: bool = False, slow: bool = False) -> None:
        asked, before = self.asked.get(name), self.settings.get(name)
        fell_back |= bool(before and before.fell_back and before.in_effect == value)
        self.settings[name] = Setting(name, value, asked, fell_back, slow or fell_back)

    def close(self, engine: str, starts: int) -> LogFacts:
        phases_s = {phase: self.phases_s[phase] for phase in Phase if phase in self.phases_s}
        if phases_s and self.now_s is not None:
            phases_s[Phase.OTHER] = max(self.end_s - sum(phases_s.values()), 0.0)
        reports = self.tally.reports()
        several = len(reports) > 1
        return LogFacts(
            engine=engine,
            starts=starts,
            phases_s={phase: round(seconds, 3) for phase, seconds in phases_s.items()},
            answering_after_s=self.marks_s.get("answering") if self.opened else None,
            settings=tuple(self.settings.values()),
            reports=None if several else next(iter(reports.values()), None),
            reports_by_engine=reports if several else {},
            statuses=dict(sorted(self.tally.statuses.items())),
            aborted=self.tally.aborted,
            timings=self.tally.timings(),
            preemptions=self.tally.preemptions,
            compiles_while_serving=self.tally.compiles,
            prefix_hit_share=None if several else self.tally.prefix_hit_share,
            **self.facts,
        )
