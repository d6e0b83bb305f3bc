"""The requests that failed, by the counters of pages or the lines of a log."""

from stallscope.run.startup import LogFacts
from stallscope.signals.failures import ABORTED, FailureCounts, counted_failures
from stallscope.signals.pages.window import Window
from stallscope.timeline.counters.phases import finished

_TOO_MANY_REQUESTS = 429


def page_failures(window: Window) -> FailureCounts:
    return counted_failures(window, finished(window))


def log_failures(log: LogFacts) -> FailureCounts:
    """Aborts have no share to be judged by if the log has no line for each answer."""
    errors, others = {}, {ABORTED: log.aborted} if log.statuses else {}
    for status, count in log.statuses.items():
        if status >= 500 or status == _TOO_MANY_REQUESTS:
            errors[f"HTTP {status}"] = count
        elif status >= 400:
            others[f"HTTP {status}"] = count
    return FailureCounts(sum(log.statuses.values()), errors, others)
