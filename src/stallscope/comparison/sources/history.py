"""A history, or a span of it, as a side of a comparison."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from stallscope.comparison.conditions import stated_conditions
from stallscope.comparison.parts import Setup, add
from stallscope.comparison.samples import RunSample
from stallscope.comparison.sources.counters import BLOCKS, sample_watch
from stallscope.diagnosis.history.analysis import HistoryAnalysis
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.errors import InputError
from stallscope.run.manifest import Option, Server
from stallscope.timeline.budget import Phase
from stallscope.timeline.replicas.data_parallel import EngineTotals


def sample_history(analysis: HistoryAnalysis, name: str) -> RunSample:
    """Its batch is that of one replica."""
    every = list(analysis.replicas.values())
    if len(kinds := {(one.replica.engine, one.replica.model) for one in every}) != 1:
        problem = "several engines or models; read one with --match" if kinds else "no replica"
        raise InputError(f"{name} has {problem}")
    diagnosis, totals = (
        analysis.diagnose(name, whole=True),
        WatchTotals(gains=analysis.counted.gains),
    )
    for line in diagnosis.budget:
        sums = {Phase.OUTSIDE: totals.outside, Phase.QUEUE: totals.queue}.get(
            line.phase, totals.running
        )
        sums[line.state] = sums.get(line.state, 0.0) + line.seconds
    periods = [one.slices.work.where(one.within).summed() for one in every]
    totals.busy_s = math.fsum(period.busy_share * period.length_s for period in periods)
    # Normal periods show what slowed the engine, as its host would.
    totals.saw_host = True
    blocks = [
        EngineTotals(add([one.slices.gains(one.slices.during(*span_s)) for one in every]))
        for span_s in pairwise(np.linspace(*analysis.span_s, BLOCKS + 1).tolist())
    ]
    server, settings = _server(analysis)
    in_effect = tuple(Option(setting, setting, value) for setting, value in settings.items())
    setup, conditions = Setup(server, resolved=in_effect), stated_conditions(server, settings)
    sample = sample_watch(diagnosis, totals, blocks, setup, conditions, source="a history")
    return replace(sample, conditions=sample.conditions | {"replicas": str(len(every))})


def _server(analysis: HistoryAnalysis) -> tuple[Server, dict[str, str]]:
    """As it last was within the span."""
    replicas = [one.replica for one in analysis.replicas.values()]
    facts = (fact for one in replicas for fact in one.facts if fact.time_s < analysis.span_s[1])
    latest = {fact.name: fact for fact in sorted(facts, key=lambda fact: fact.time_s)}.values()
    server = Server(
        url="",
        engine=replicas[0].engine,
        models=(replicas[0].model,) * bool(replicas[0].model),
        version=" ".join(fact.value for fact in latest if fact.is_version) or None,
    )
    return server, {fact.name: fact.value for fact in latest if not fact.is_version}
