"""Ranks each engine of a server, by whichever of its pages, log and benchmarks shows most."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from stallscope.causes import slow_replica
from stallscope.causes.base.evidence import LogEvidence, SavedEvidence
from stallscope.causes.base.logged import is_slowed
from stallscope.causes.base.registry import detect_all
from stallscope.diagnosis.accounts import SumsModel
from stallscope.diagnosis.rank import Ranking, rank
from stallscope.diagnosis.saved.servers import SavedServer
from stallscope.diagnosis.startup.analysis import judge_startup, slow_settings
from stallscope.engines.catalogue import WITH_METRICS, engine_named
from stallscope.engines.labels import engine_title, in_engine_order
from stallscope.run.served import Benchmark
from stallscope.timeline.budget import Phase
from stallscope.timeline.logged.speed import Basis
from stallscope.timeline.logged.work import Work, of_benchmark, of_pages
from stallscope.timeline.sources.counters import CounterTimeline, counter_timelines
from stallscope.timeline.sources.logs import LogTimeline, log_timeline, work_of
from stallscope.timeline.state import State
from stallscope.whatif.counters import counter_savings
from stallscope.whatif.logs import log_savings

_MOST_PEERS = 8


@dataclass(frozen=True)
class Part:
    """`replica` is None for the only engine of the only server. `title` is for evidence."""

    timeline: CounterTimeline | LogTimeline
    ranking: Ranking
    replica: str | None
    title: str | None

    @property
    def first_token_s(self) -> float | None:
        """None where reports do not tell prefill from decode."""
        timeline = self.timeline
        untold = isinstance(timeline, LogTimeline) and not timeline.work.prefill_s.any()
        return None if untold else timeline.first_token_s


def rank_server(
    server: SavedServer, others: Sequence[SavedServer], benchmarks: Sequence[Benchmark]
) -> list[list[Part]]:
    """The parts of each source that times something, with the source to go by first.

    A slow engine or a full cache goes before the plain queue that another source makes of it.
    """
    log, window = server.log, server.window
    advice = engine_named(server.engine).advice
    if not (log or window):
        flags = (f"{one.advice.more_slots.partition(',')[0]} in {one.name}" for one in WITH_METRICS)
        advice = dataclasses.replace(advice, more_slots=", or ".join(flags))
    settings = slow_settings(judge_startup(log.facts)) if log else ()

    def name(engine: str | None) -> str | None:
        return ", ".join(filter(None, (server.name, engine))) or None

    def logged(timeline: LogTimeline, replica: str | None, title: str | None = None) -> Part:
        part = Part(timeline, Ranking(), replica, title or replica)
        return _ranked(part, LogEvidence(timeline, advice, settings))

    paged, timed = [], []
    for own in counter_timelines(window) if window else ():
        own = dataclasses.replace(own, engine=name(own.engine))
        part = Part(own, Ranking(), own.engine, own.engine)
        paged.append(_ranked(part, SavedEvidence(own, advice, settings)))
        phases = own.split.prefill_s, own.split.phases[Phase.DECODE], own.queue_s
        if log and (work := of_pages(own.window, *phases)).measured.any():
            timed.append(logged(log_timeline(work, log), own.engine))
    works = work_of(log) if log else {}
    alike = islice((one.log for one in others if one.log and one.is_like(server)), _MOST_PEERS)
    peers = [work for one in alike for work in work_of(one).values()]
    lines = []
    for label in in_engine_order(works):
        siblings = [*(work for other, work in works.items() if other != label), *peers]
        timeline = log_timeline(works[label], log, siblings[:_MOST_PEERS])
        lines.append(logged(timeline, name(engine_title(label) if len(works) > 1 else None)))
    results = [
        logged(log_timeline(work, log, (), one), None, f"result {n}" * (len(benchmarks) > 1))
        for n, one in enumerate(benchmarks, 1)
        if _has_time(work := of_benchmark(one))
    ]
    sources = (
        paged,
        [one for one in lines if one.timeline.total_s],
        results,
        timed * _is_slow(timed),
    )
    return sorted(filter(None, sources), key=_weight, reverse=True)


def _has_time(work: Work) -> bool:
    return bool(work.running_s.any() and work.seconds.any())


def _is_slow(parts: Sequence[Part]) -> bool:
    return any(isinstance(p.timeline, LogTimeline) and is_slowed(p.timeline) for p in parts)


def _weight(parts: Sequence[Part]) -> tuple[bool, ...]:
    found = [one for part in parts for one in part.ranking.confirmed]
    beyond_a_queue = any(State.WAITING not in one.scenario.removed for one in found)
    return _is_slow(parts), beyond_a_queue, bool(found)


def _ranked(part: Part, seen: SavedEvidence | LogEvidence) -> Part:
    timeline, candidates = seen.timeline, []
    for found in detect_all(seen):
        removed = found.scenario.removed
        if isinstance(timeline, CounterTimeline):
            savings = counter_savings(timeline, removed)
        else:
            savings = log_savings(timeline, removed, assumed=bool(found.assumed))
            slowness = timeline.slowness
            if State.SLOW_STEPS in removed and slowness and slowness.basis is Basis.PEERS:
                found = dataclasses.replace(found, cause=slow_replica.CAUSE.id)
        assumed = (*found.assumed, *savings.assumed)
        candidates.append(dataclasses.replace(found, savings=savings, assumed=assumed))
    model = SumsModel(timeline.total_s or 1.0, first_token_s=part.first_token_s)
    return dataclasses.replace(part, ranking=rank(candidates, model))
