"""Opens a run, complete or truncated, and merges the parts that other hosts recorded."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from stallscope.errors import InputError
from stallscope.run.catalogue import CLIENT_TABLES, TABLES
from stallscope.run.clock_map import SAME_CLOCK, ClockMap, fit_clock
from stallscope.run.fleet_tables import ClockReading
from stallscope.run.manifest import Ending, Manifest, Part, part_folder
from stallscope.run.schema import empty_table, record_batch
from stallscope.run.stored import Tables, conform, load_tables, read_manifest
from stallscope.run.tables import WORKER_LOST, Chunk, Outcome, Request, Row
from stallscope.run.trace_reader import is_trace_run


@dataclass(frozen=True)
class Run(Tables):
    """A run in memory. `damaged` names the tables whose files were later truncated or changed.

    Its tables have the requests of every worker. `clocks` has one entry for each of the manifest's
    hosts.
    """

    manifest: Manifest
    tables: dict[type[Row], pa.Table]
    damaged: tuple[str, ...] = ()
    clocks: tuple[ClockMap | None, ...] = ()
    engines: tuple["EnginePart", ...] = ()


@dataclass(frozen=True)
class EnginePart:
    """One host's recording of one replica, with its times mapped to the whole run's clock."""

    part: Part
    run: Run
    clock: ClockMap
    # A data-parallel engine's label in the metrics, and in the requests that were sent to it.
    label: str = ""


def read_run(path: Path) -> Run:
    if is_trace_run(path):
        raise InputError(
            f"{path} was read from a profiler's trace and has no requests; "
            "open it with `stallscope report`"
        )
    run = read_tables(path)
    return _with_parts(run, path) if run.manifest.hosts or run.manifest.parts else run


def read_tables(path: Path) -> Run:
    """Reads one run's own tables, without merging its parts."""
    manifest = read_manifest(path, Manifest)
    return Run(manifest, *load_tables(path, TABLES, manifest.tables, _join, may_grow=True))


def _join(file: Path, batches: Iterable[pa.RecordBatch], row_type: type[Row]) -> pa.Table:
    empty, stored = empty_table(row_type), list(batches)
    return conform(file, pa.Table.from_batches(stored), row_type, empty.schema) if stored else empty


def _with_parts(run: Run, path: Path) -> Run:
    hosts = run.manifest.hosts
    if any(part.host >= (len(hosts) or bool(part.replica)) for part in run.manifest.parts):
        raise InputError(f"the manifest of {path} has a part on a host that it does not list")
    clocks, damaged, engines = _fit_clocks(run), list(run.damaged), []
    parts = list(run.manifest.parts)
    of_client = {row_type: [run.tables[row_type]] for row_type in CLIENT_TABLES}
    for number, part in enumerate(run.manifest.parts):
        folder, clock = part_folder(number), clocks[part.host] if hosts else SAME_CLOCK
        try:
            own = read_tables(path / folder)
        except InputError:
            own = None
        if own is None or clock is None:
            # Not damaged if its host, or the driver, was gone before any of it arrived.
            damaged += [folder] * (not part.lost and run.manifest.ending is Ending.COMPLETE)
            continue
        damaged += [f"{folder}/{table}" for table in own.damaged]
        own = Run(own.manifest, _without_unsure_outcomes(own))
        ended = _with_failures(own) if part.lost and not part.replica else own.tables
        tables = {kind: clock.mapped(table) for kind, table in ended.items()}
        if part.replica:
            start = {name: getattr(run.manifest, name) for name in ("started_ns", "wall_clock")}
            engines.append(EnginePart(part, Run(replace(own.manifest, **start), tables), clock))
        else:
            # Only a part that was closed lists its tables, so the rest has been copied in.
            parts[number] = replace(part, left_in="") if own.manifest.tables else part
            for row_type, pieces in of_client.items():
                pieces.append(tables[row_type])
    merged = {row_type: pa.concat_tables(pieces) for row_type, pieces in of_client.items()}
    manifest = replace(run.manifest, parts=tuple(parts))
    return Run(manifest, run.tables | merged, tuple(damaged), clocks, tuple(engines))


def _fit_clocks(run: Run) -> tuple[ClockMap | None, ...]:
    host, *times = (run.column(ClockReading, name) for name in ClockReading.__struct_fields__)
    order = np.argsort(host, kind="stable")
    ends = np.searchsorted(host[order], np.arange(len(run.manifest.hosts) + 1))
    return tuple(
        fit_clock(*(column[rows] for column in times)) if len(rows) else None
        for rows in np.split(order, ends)[1:-1]
    )


def _without_unsure_outcomes(part: Run) -> dict[type[Row], pa.Table]:
    """Drops the outcomes whose chunks may have been lost to damage."""
    if Chunk.table not in part.damaged:
        return part.tables
    whole = part.column(Outcome, "end_ns") <= part.column(Chunk, "time_ns").max(initial=0)
    return part.tables | {Outcome: part.tables[Outcome].filter(whole)}


def _with_failures(worker: Run) -> dict[type[Row], pa.Table]:
    """Marks a lost worker's requests in flight as failed, at the time of its last row."""
    sent = worker.column(Request, "request")
    last_ns = max(
        worker.column(Request, "sent_ns").max(initial=0),
        worker.column(Chunk, "time_ns").max(initial=0),
    )
    open_ids = sent[~np.isin(sent, worker.column(Outcome, "request"))].tolist()
    failed = record_batch(Outcome, [Outcome(one, int(last_ns), WORKER_LOST) for one in open_ids])
    outcomes = pa.concat_tables([worker.tables[Outcome], pa.Table.from_batches([failed])])
    return worker.tables | {Outcome: outcomes}
