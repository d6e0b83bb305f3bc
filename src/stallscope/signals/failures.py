"""The requests that got no whole answer: of a load, or by an engine's own counters."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.reader import Run
from stallscope.run.startup import LogFacts
from stallscope.run.tables import WORKER_LOST, ClientTime, Outcome
from stallscope.signals.counters import Counters
from stallscope.signals.requests import UNFINISHED, Requests, ends_s
from stallscope.signals.series import row_times_s

# From this share of its requests on, a server is failing. Fewer are still reported first.
FAILING_SHARE = 0.01
_TOO_MANY_REQUESTS = 429
ABORTED = "aborted"
FAILURES = (
    *(Signal.FAILED_ANSWERS, Signal.REFUSED_ANSWERS),
    *(Signal.FAILED_STREAMS, Signal.ABORTED_STREAMS),
)

# Clients cancel and send bad requests to a healthy server too, so it takes more of those.
_MANY_SHARE, _MANY = 0.1, 3
_CLIENT_SIDE = ("client-limit", WORKER_LOST)
# A request that was open when the run was cut had hung, if it had been silent for so long, and for
# so many times what the slowest success took.
_HUNG_S, _HUNG_FACTOR = 10.0, 3.0


@dataclass(frozen=True)
class Failures:
    """`kinds` counts them, most frequent first; an HTTP error goes by its status.

    `waited_s` is how long one took to fail, on average.
    """

    ok: int
    kinds: dict[str, int]
    waited_s: float

    @property
    def count(self) -> int:
        return sum(self.kinds.values())

    @property
    def share(self) -> float:
        return self.count / max(self.count + self.ok, 1)

    @property
    def failing(self) -> bool:
        """Not for what this host's limits or a lost worker caused."""
        theirs = sum(count for kind, count in self.kinds.items() if kind not in _CLIENT_SIDE)
        return theirs >= max(FAILING_SHARE * (self.count + self.ok), 1)


@dataclass(frozen=True)
class FailureCounts:
    """By kind: the server's `errors`, and the `others`, which a client may have caused."""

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


def find_failures(run: Run, sent: Requests) -> Failures:
    load = sent.load()
    end_s, kinds = ends_s(run, load), load.failure.copy()
    statuses = dict(zip(*(run.column(Outcome, n) for n in ("request", "http_status")), strict=True))
    for place in np.flatnonzero(kinds == "http-error"):
        if (status := statuses[load.id[place]]) > 0:
            kinds[place] = f"HTTP {status}"
    if not run.damaged:
        cut_s = row_times_s(run, ClientTime).max(initial=0)
        slowest_s = (load.last_s - load.sent_s)[load.ok].max(initial=0)
        hung = (kinds == UNFINISHED) & (cut_s - end_s > max(_HUNG_S, _HUNG_FACTOR * slowest_s))
        kinds[hung], end_s[hung] = "hung", cut_s
    failed = (kinds != "") & (kinds != UNFINISHED)
    return Failures(
        ok=int(load.ok.sum()),
        kinds=dict(Counter(map(str, kinds[failed])).most_common()),
        waited_s=float((end_s - load.sent_s)[failed].mean()) if failed.any() else 0.0,
    )


def counted_failures(counters: Counters, finished: float) -> FailureCounts:
    failed = counters.gained(Signal.FAILED_ANSWERS)
    # An error in the engine gives a 5xx as well, unless the answer was a stream.
    broken = max(counters.gained(Signal.FAILED_STREAMS) - failed, 0)
    refused, aborted = map(counters.gained, (Signal.REFUSED_ANSWERS, Signal.ABORTED_STREAMS))
    return FailureCounts(
        max(counters.gained(Signal.ANSWERS), finished),
        {"HTTP 5xx or 429": failed, "error in the engine": broken},
        {"HTTP 4xx": refused, ABORTED: aborted},
    )


def log_failures(log: LogFacts) -> FailureCounts:
    """Aborts have no share to be judged by if the log has no line for each answer."""
    errors, others = {}, {ABORTED: log.aborted} if log.statuses else {}
    for status, count in log.statuses.items():
        if status >= 500 or status == _TOO_MANY_REQUESTS:
            errors[f"HTTP {status}"] = count
        elif status >= 400:
            others[f"HTTP {status}"] = count
    return FailureCounts(sum(log.statuses.values()), errors, others)
