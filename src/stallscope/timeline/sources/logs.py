"""The timeline of a log or a benchmark: a slice for each report, request or result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stallscope.engines.option_kinds import Kind as OptionKind
from stallscope.engines.option_kinds import kind_of
from stallscope.run.served import Benchmark, Deployment, Log
from stallscope.run.startup import Setting
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.budget import BudgetLine, Phase, add_lines
from stallscope.timeline.logged.expectation import Expected, expect
from stallscope.timeline.logged.ledger import Ledger
from stallscope.timeline.logged.queue import Queue, book_benchmarked, book_reported
from stallscope.timeline.logged.speed import Pace, Slowness, SpeedCheck
from stallscope.timeline.logged.stalls import Stalls, book_stalls
from stallscope.timeline.logged.work import Kind, Work, of_reports, of_requests
from stallscope.timeline.state import State
from stallscope.timeline.timeline import LONG_PROMPT_TOKENS, Timeline, every_state


@dataclass(frozen=True, kw_only=True)
class LogTimeline(Timeline):
    work: Work
    ledger: Ledger
    deployment: Deployment
    expected: Expected | None
    pace: Pace | None
    slowness: Slowness | None
    queue: Queue
    stalls: Stalls | None
    benchmark: Benchmark | None

    @property
    def budget(self) -> tuple[BudgetLine, ...]:
        return add_lines((*line, seconds.sum()) for line, seconds in self.ledger.lines.items())

    @property
    def total_s(self) -> float:
        return float(sum(seconds.sum() for seconds in self.ledger.lines.values()))

    @property
    def first_token_s(self) -> float:
        return self.before_first_token_s(*State)

    def before_first_token_s(self, *states: State) -> float:
        early = (b for b in self.budget if b.phase in (Phase.QUEUE, Phase.PREFILL))
        return sum(line.seconds for line in early if line.state in states)

    def lost_s(self, state: State) -> Floats:
        return self.ledger.of(state)


def debugging(settings: Sequence[Setting]) -> list[str]:
    return [one.name for one in settings if kind_of(one.name) is OptionKind.DEBUG]


def work_of(log: Log) -> dict[str, Work]:
    """By the data-parallel engine's rank."""
    if log.requests.rows:
        return {"": of_requests(log.requests)}
    return {n: of_reports(own, log.deployment) for n, own in log.reports.items() if own.rows}


def log_timeline(
    work: Work, log: Log | None, peers: Sequence[Work] = (), benchmark: Benchmark | None = None
) -> LogTimeline:
    """`log` describes the server, and `peers` are the work of its like replicas."""
    deployment = log.deployment if log else Deployment()
    ledger, expected = Ledger(work), expect(work, deployment)
    stalls, queue, free = None, Queue(float(work.batch.max())), np.ones(len(work.seconds), bool)
    if work.kind is Kind.REPORTS:
        stalls = book_stalls(work, ledger, deployment, expected)
        free = ~(stalls.thrashing | stalls.prefilling)
    elif work.kind is Kind.REQUESTS:
        reread, prefilled = work.columns["reread_tokens"], work.columns["prefilled_tokens"]
        share = ratio(reread * (reread >= LONG_PROMPT_TOKENS), prefilled)
        ledger.book_with_queue(Phase.PREFILL, State.PREFIX_MISS, work.prefill_s * share)
    check = SpeedCheck(
        work, deployment, expected, free, bool(log and debugging(log.facts.settings))
    )
    slowness = check.book(ledger, peers)
    if stalls:
        queue = book_reported(work, ledger, deployment, stalls)
    elif benchmark:
        queue = book_benchmarked(benchmark, work, ledger)
        if slowness:
            queue_s = ledger.lines[Phase.QUEUE, State.WAITING]
            ledger.book(Phase.QUEUE, slowness.state, queue_s * (1 - 1 / slowness.times))
    return LogTimeline(
        edges=np.append(0, work.seconds.cumsum()),
        busy_s=work.seconds,
        seconds=every_state({State.DECODE: work.seconds}),
        host=None,
        work=work,
        ledger=ledger,
        deployment=deployment,
        expected=expected,
        pace=check.pace,
        slowness=slowness,
        queue=queue,
        stalls=stalls,
        benchmark=benchmark,
    )
