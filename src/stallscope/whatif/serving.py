"""Plays one stage: clients send the jobs, a router deals them, and engines serve them."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Literal

from stallscope.whatif.api_server import Inbox
from stallscope.whatif.jobs import Job, Limits, Pace, Served, StepTimes
from stallscope.whatif.scheduler import schedule

Routing = Literal["least-requests", "round-robin", "random", "prefix"]


@dataclass(frozen=True)
class Clients:
    """`in_flight` conversations at a time, none of which sends after `end_s`."""

    closed_loop: bool
    in_flight: int
    end_s: float = math.inf


@dataclass(frozen=True)
class Engines:
    limits: Limits
    times: StepTimes
    pace: Pace | None = None
    count: int = 1
    routing: Routing = "least-requests"


@dataclass(frozen=True)
class Played:
    """A job that was never sent has NaN for its times."""

    scheduled_s: list[float]
    engine: list[int]
    served: Served


def play(jobs: Sequence[Job], clients: Clients, engines: Engines) -> Played:
    played = Played([math.nan] * len(jobs), [0] * len(jobs), Served(len(jobs), engines.count))
    sender = _Sender(jobs, clients, engines, played.scheduled_s)
    if engines.count > 1:
        _route(jobs, engines, sender, played)
    else:
        given = jobs, engines.limits, engines.times, engines.pace, sender.sent, played.served
        next(schedule(*given, 0, sender.ended if sender.has_more else None), None)
    return played


class _Sender:
    def __init__(
        self, jobs: Sequence[Job], clients: Clients, engines: Engines, scheduled_s: list[float]
    ) -> None:
        self.sent: Inbox = []
        self._jobs, self._clients, self._scheduled_s = jobs, clients, scheduled_s
        self._pace, self._return_s = engines.pace, engines.times.return_s
        self._elsewhere_free_s = -math.inf
        openers = [0, *(number + 1 for number, job in enumerate(jobs[:-1]) if not job.continues)]
        self._openers = iter(openers[clients.in_flight :])
        for index in openers[: min(clients.in_flight, len(jobs))]:
            self._send(index, jobs[index].scheduled_s, jobs[index].scheduled_s)
        self.has_more = len(self.sent) < len(jobs)

    def ended(self, index: int, last_s: float) -> None:
        jobs, clients = self._jobs, self._clients
        free_s, continues = last_s + jobs[index].return_s + self._return_s, jobs[index].continues
        following = index + 1 if continues else next(self._openers, None)
        if following is None:
            return
        job = jobs[following]
        if not (continues or clients.closed_loop):
            self._send(following, job.scheduled_s, max(job.scheduled_s, free_s))
        elif (due_s := free_s + job.turnaround_s) < clients.end_s:
            self._send(following, due_s, due_s)
        elif not clients.closed_loop and (following := next(self._openers, None)) is not None:
            due_s = jobs[following].scheduled_s
            self._send(following, due_s, max(due_s, free_s))

    def _send(self, index: int, scheduled_s: float, sent_s: float) -> None:
        job, self._scheduled_s[index] = self._jobs[index], scheduled_s
        arrived_s = sent_s + job.transit_s
        if job.prefilled_elsewhere and (pace := self._pace):
            prefill_s = job.prefill_s * pace.time_s[-1] / pace.work_s[-1]
            arrived_s = self._elsewhere_free_s = max(arrived_s, self._elsewhere_free_s) + prefill_s
        heappush(self.sent, (arrived_s, index))


def _route(jobs: Sequence[Job], engines: Engines, sender: _Sender, played: Played) -> None:
    """Goes on with what is earliest: a request's arrival, or the end of an engine's steps."""
    in_flight = [0] * engines.count

    def ended(index: int, last_s: float) -> None:
        in_flight[played.engine[index]] -= 1
        sender.ended(index, last_s)

    choose = _router(engines.routing, jobs, in_flight)
    inboxes: list[Inbox] = [[] for _ in in_flight]
    given = jobs, engines.limits, engines.times, None
    each = [schedule(*given, inbox, played.served, n, ended) for n, inbox in enumerate(inboxes)]
    due_s = [next(engine) for engine in each]
    while (next_s := min(due_s)) < math.inf or sender.sent:
        arrives = bool(sender.sent) and sender.sent[0][0] < next_s
        if arrives:
            arrival = heappop(sender.sent)
            played.engine[arrival[1]] = number = choose(arrival[1])
            in_flight[number] += 1
            heappush(inboxes[number], arrival)
        else:
            number = due_s.index(next_s)
        due_s[number] = each[number].send(arrives)


def _router(routing: Routing, jobs: Sequence[Job], in_flight: list[int]) -> Callable[[int], int]:
    """`prefix` keeps a conversation, and a shared prefix, on the replica that first got it."""
    draws, count, last = random.Random(0), len(in_flight), -1
    homes: dict[object, int] = {}

    def least() -> int:
        fewest = min(in_flight)
        later = in_flight[last + 1 :]
        return last + 1 + later.index(fewest) if fewest in later else in_flight.index(fewest)

    def choose(index: int) -> int:
        nonlocal last
        if routing == "random":
            return draws.randrange(count)
        last = (last + 1) % count if routing == "round-robin" else least()
        if routing != "prefix":
            return last
        keys = [index, *(key for key, _ in reversed(jobs[index].segments))]
        home = next((homes[key] for key in keys if key in homes), last)
        # As routers do, it gives the prefix up where that replica is much busier than another.
        home = home if in_flight[home] <= 1.5 * in_flight[last] + 4 else last
        homes.update(dict.fromkeys(keys, home))
        return home

    return choose
