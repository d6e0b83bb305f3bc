"""The state of a running watch. The recorder's thread writes it, and any thread may read it."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.units import counted

if TYPE_CHECKING:
    from stallscope.diagnosis.watch.counters import Totals
    from stallscope.diagnosis.watch.results import Incident
    from stallscope.diagnosis.watch.totals import WatchTotals
    from stallscope.run.manifest import Server
    from stallscope.timeline.budget import BudgetLine


class Status:
    """Each field is replaced whole and never changed, so that a reader needs no lock."""

    def __init__(self) -> None:
        self.server: Server | None = None
        self.problem: str | None = None
        self.is_up: Callable[[], bool] = lambda: False
        self.lost_replicas: Callable[[], list[str]] = list
        # With the time up to which they were looked for.
        self.incidents: tuple[tuple[Incident, ...], float] = (), 0.0
        self.budget: tuple[BudgetLine, ...] = ()
        self.totals: Totals | None = None
        self.started_ns = now_ns()
        self._analysed_s, self._count = 0.0, 0

    @property
    def elapsed_s(self) -> float:
        return (now_ns() - self.started_ns) / NS_PER_S

    @property
    def age_s(self) -> float:
        """Of the newest moment in `totals`."""
        return max(self.elapsed_s - self._analysed_s, 0.0)

    def settle(self, summed: WatchTotals) -> None:
        """With closed segments only, whose figures are final."""
        from stallscope.diagnosis.watch.counters import take_totals

        self.totals, self._analysed_s = take_totals(summed, self.totals), summed.until_s
        self.preview(summed)

    def preview(self, summed: WatchTotals) -> None:
        from stallscope.diagnosis.watch.analysis import watch_budget

        self.budget = watch_budget(summed)
        self.incidents, self._count = (
            (tuple(summed.incidents), summed.until_s),
            summed.incident_count,
        )

    def line(self, duration_s: float | None) -> str:
        of = f" of {_clock(duration_s)}" if duration_s else ""
        parts = [f"{'Waiting' if self.problem else 'Watching'}: {_clock(self.elapsed_s)}{of}"]
        if self.problem:
            return f"{parts[0]}; {self.problem}"
        if not self.is_up():
            parts.append("no answer from the server")
        if self._count:
            parts.append(counted(self._count, "incident"))
        if not duration_s:
            parts.append("Ctrl-C gives the verdict")
        return "; ".join(parts)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
