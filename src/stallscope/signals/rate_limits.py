"""The requests of a load that a server turned away, and what it accepted meanwhile."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import RATE_LIMITED, REST_AFTER_FAILURE_S, Outcome
from stallscope.signals.requests import Requests, ends_s
from stallscope.signals.series import Level, ratio


@dataclass(frozen=True)
class RateLimits:
    """`statuses` counts those that were turned away, of all `sent`.

    They took `lost_s` until they could be sent again, and those that succeeded took `served_s`.
    `retry_after_s` is the median of what the server asked for, if it did.
    """

    statuses: dict[int, int]
    sent: int
    lost_s: float
    served_s: float
    retry_after_s: float | None
    # Of the stages in which it turned some away.
    accepted_per_s: float
    most_accepted: int

    @property
    def count(self) -> int:
        return sum(self.statuses.values())


def find_rate_limits(run: Run, sent: Requests) -> RateLimits | None:
    load = sent.load()
    if not (limited := load.failure == RATE_LIMITED).any():
        return None
    ended = run.column(Outcome, "request")
    order = np.argsort(ended)
    rows = order[np.searchsorted(ended, load.id[limited], sorter=order)]
    asked_s = run.column(Outcome, "retry_after_ns")[rows] / NS_PER_S
    end_s, stages = ends_s(run, load), np.unique(load.stage[limited])
    lost_s = length_s = 0.0
    for number, stage in enumerate(run.manifest.workload.stages):
        if number not in stages:
            continue
        own = load.stage == number
        refused_s, told_s = end_s[own & limited], asked_s[own[limited]]
        last_s = end_s[own].max()
        length_s += last_s - load.scheduled_s[own].min()
        if stage.closed_loop:
            rest_s = told_s.clip(min=REST_AFTER_FAILURE_S)
        else:
            accepted_s = np.append(np.sort(load.sent_s[own & load.ok]), last_s)
            following_s = accepted_s[np.searchsorted(accepted_s, refused_s)]
            rest_s = np.where(told_s >= 0, told_s, following_s - refused_s)
        lost_s += (refused_s + rest_s - load.scheduled_s[own & limited]).sum()
    accepted = load.where(load.ok & np.isin(load.stage, stages))
    at_once = Level.of_intervals(accepted.sent_s, accepted.last_s).levels if len(accepted) else [0]
    return RateLimits(
        statuses=dict(Counter(run.column(Outcome, "http_status")[rows].tolist()).most_common()),
        sent=len(load),
        lost_s=float(lost_s),
        served_s=float((load.last_s - load.scheduled_s)[load.ok].sum()),
        retry_after_s=float(np.median(asked_s[asked_s >= 0])) if (asked_s >= 0).any() else None,
        accepted_per_s=float(ratio(len(accepted), length_s)),
        most_accepted=round(max(at_once)),
    )
