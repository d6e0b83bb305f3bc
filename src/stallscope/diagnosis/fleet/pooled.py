"""Finds out whether several engines answer at a load's URL, and which served each request."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa

from stallscope.engines.catalogue import ROUTERS
from stallscope.engines.engine import Signal
from stallscope.run.reader import Run
from stallscope.run.schema import text_array
from stallscope.run.tables import Metric
from stallscope.signals.chunks import Streams
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.timeline.replicas.data_parallel import (
    EngineTotals,
    add_up,
    as_replicas,
    engine_runs,
)
from stallscope.timeline.replicas.gateway import as_seen_by_client, find_other_engines


@dataclass(frozen=True)
class Pooled:
    """Several engines that must be judged as one. `evidence` is of some that the counters miss."""

    evidence: str | None
    engines: dict[str, EngineTotals]

    def warnings(self, run: Run) -> Iterator[str]:
        if self.evidence:
            yield (
                "Several engines seem to answer behind this URL, as replicas behind a gateway do: "
                f"{self.evidence}. Nothing is drawn from their counters or slots. Name each "
                "replica with --metrics or --replicas, or use --ray."
            )
        elif run.manifest.command != "bench" or not len(run.tables[Metric]):
            yield (
                f"The server has {len(self.engines)} data-parallel engines, and it is not known "
                "which served each request, so a cause on one of them is charged to all. The probe "
                "tells them apart."
            )


def _with_cache_hits(run: Run) -> Run:
    """Of the replicas' counters, only these mean the same when they are added up."""
    tables = []
    for one in run.engines:
        names = Signal.CACHE_HIT_TOKENS.value, Signal.CACHE_QUERY_TOKENS.value
        own = one.run.tables[Metric].filter(np.isin(one.run.column(Metric, "name"), names))
        labels = text_array([f"{one.part.replica}/{e}" for e in own["engine"].to_pylist()])
        tables.append(own.set_column(own.column_names.index("engine"), "engine", labels))
    return replace(run, tables=run.tables | {Metric: pa.concat_tables(tables)})


def separate_engines(run: Run, sent: Requests, streams: Streams) -> tuple[Run, Pooled | None]:
    """The run with a part for each engine, or else without what would mislead about several."""
    if run.engines:
        return (run if run.manifest.hosts else _with_cache_hits(run)), None
    metrics = Metrics(run)
    evidence = find_other_engines(run, sent, streams, metrics)
    if run.manifest.server.engine in ROUTERS:
        evidence = f"it is a router ({run.manifest.server.engine})"
    engines = {} if metrics.server_changes() else engine_runs(run, metrics)
    if engines and not evidence and (split := as_replicas(run, sent, engines)):
        return split, None
    if not (evidence or engines):
        return run, None
    pooled = Pooled(evidence, {label: add_up(Metrics(own)) for label, own in engines.items()})
    if evidence:
        return as_seen_by_client(run), pooled
    server = msgspec.structs.replace(run.manifest.server, slots=None)
    return replace(run, manifest=msgspec.structs.replace(run.manifest, server=server)), pooled
