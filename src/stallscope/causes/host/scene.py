"""What a cause on the host is given to look at, and what it reports back."""

from collections.abc import Callable
from dataclasses import dataclass

from stallscope.engines.engine import Advice
from stallscope.run.reader import Run
from stallscope.signals.series import Floats, Total
from stallscope.timeline.host import Host
from stallscope.timeline.state import Activity
from stallscope.timeline.thread_states import thread_total
from stallscope.whatif.gains import Gain


@dataclass(frozen=True)
class HostScene:
    """`seconds` has what each activity took of `busy_s`, in the slices between the `edges`."""

    run: Run
    host: Host
    edges: Floats
    busy_s: Floats
    seconds: dict[Activity, Floats]
    advice: Advice

    def total_s(self, activity: Activity) -> float:
        return float(self.seconds[activity].sum()) if activity in self.seconds else 0.0

    def share(self, activity: Activity) -> float:
        return self.total_s(activity) / max(float(self.busy_s.sum()), 1e-9)

    def gained(self, total: Total) -> float:
        return float(total.between(self.edges[0], self.edges[-1]))

    def counted(self, *columns: str) -> float:
        """What the leading threads added to these columns of `thread_states`."""
        tids = {thread.tid for thread in self.host.leaders}
        return self.gained(thread_total(self.run, tids, *columns))


@dataclass(frozen=True)
class Charge:
    """A cause that could be looked for, whose seconds are those of `activity`."""

    cause: str
    activity: Activity
    evidence: str
    advice: str
    # Why it is no finding, if it is none.
    alibi: str | None
    culprit: str | None = None
    # Widens the interval by what the replay cannot know about this cause.
    doubt: Callable[[Gain], Gain] = lambda gain: gain
