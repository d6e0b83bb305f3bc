"""The requests that failed, by the counters of pages or the lines of a log."""

from dataclasses import dataclass

from stallscope.analysis.failures import FAILING_SHARE
from stallscope.analysis.saved.phases import finished
from stallscope.analysis.saved.window import Window
from stallscope.engines.engine import Signal
from stallscope.run.startup import LogFacts

_ABORTED = "aborted"
_TOO_MANY_REQUESTS = 429
# Clients cancel and send bad requests on a good day too, so it takes more of those.
_MANY_SHARE, _MANY = 0.1, 3


@dataclass(frozen=True)
class Counted:
    """By kind: the server's `errors`, and the `others`, which a client may have brought about."""

    requests: float
    errors: dict[str, float]
    others: dict[str, float]

    @property
    def kinds(self) -> dict[str, float]:
        """The most frequent first."""
        every = (self.errors | self.others).items()
        return dict(sorted((kind for kind in every if kind[1] >= 1), key=lambda kind: -kind[1]))

    @property
    def failing(self) -> bool:
        many_errors = sum(self.errors.values()) >= max(FAILING_SHARE * self.requests, 1)
        return many_errors or sum(self.kinds.values()) >= max(_MANY_SHARE * self.requests, _MANY)


def page_failures(window: Window) -> Counted:
    failed, refused = window.gained(Signal.FAILED_ANSWERS), window.gained(Signal.REFUSED_ANSWERS)
    aborted = window.gained(Signal.ABORTED_STREAMS)
    # An error in the engine gives a 5xx as well, unless the answer was a stream.
    broken = max(window.gained(Signal.FAILED_STREAMS) - aborted - failed, 0)
    return Counted(
        max(window.gained(Signal.ANSWERS), finished(window)),
        {"HTTP 5xx or 429": failed, "error in the engine": broken},
        {"HTTP 4xx": refused, _ABORTED: aborted},
    )


def log_failures(log: LogFacts) -> Counted:
    """Aborts have no share to be judged by if the log has no line for each answer."""
    errors, others = {}, {_ABORTED: log.aborted} if log.statuses else {}
    for status, count in log.statuses.items():
        if status >= 500 or status == _TOO_MANY_REQUESTS:
            errors[f"HTTP {status}"] = count
        elif status >= 400:
            others[f"HTTP {status}"] = count
    return Counted(sum(log.statuses.values()), errors, others)
