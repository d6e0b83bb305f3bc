"""Each replica as a run of its own: the requests that it served, and what its hosts recorded."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from stallscope.run.clock import NS_PER_S
from stallscope.run.fleet_tables import ENDED_SIGNAL
from stallscope.run.manifest import Manifest
from stallscope.run.probe_tables import PROBE_TABLES
from stallscope.run.reader import EnginePart, Run
from stallscope.run.tables import Chunk, ClientTime, Metric, Outcome, Purpose, Request, Row
from stallscope.signals.chunks import Streams
from stallscope.signals.requests import Requests, ends_s
from stallscope.signals.series import Floats, Level, groups
from stallscope.timeline.replicas.placing import UNPLACED, Placement, place_requests
from stallscope.timeline.replicas.ranks import Rank, compare_ranks, find_straggler, tables_of

_Tables = dict[type[Row], pa.Table]


@dataclass(frozen=True)
class Replica:
    """`run` has the data of one host, `shown`: that of the `straggler` rank, or else the server's.

    `error_s` is how far its times may be off the client's. It is `whole` if it was there, and was
    watched, until the end.
    """

    name: str
    parts: list[EnginePart]
    shown: EnginePart
    run: Run
    ranks: list[Rank]
    straggler: Rank | None
    error_s: float
    round_trip_s: float | None
    whole: bool


@dataclass(frozen=True)
class Fleet:
    """`assumed` if the only replica was given every request, though none was seen to reach it.

    `unused` are engines that got no request, and are not known to serve the model.
    """

    replicas: list[Replica]
    placement: Placement
    assumed: bool
    unused: list[str]


def split_replicas(run: Run, sent: Requests, streams: Streams) -> Fleet:
    """The run must have some engine's part."""
    named: dict[str, list[EnginePart]] = defaultdict(list)
    for engine in run.engines:
        named[engine.part.replica].append(engine)
    senders = (run.clocks[p.host] for p in run.manifest.parts if not p.replica)
    client_ns = max((clock.error_ns for clock in senders if clock), default=0)
    errors_s = [(client_ns + max(p.clock.error_ns for p in ps)) / NS_PER_S for ps in named.values()]
    servers = [parts[0].run for parts in named.values()]
    placement = place_requests(run, sent, streams, list(zip(servers, errors_s, strict=True)))
    for number, parts in enumerate(named.values()):
        if label := parts[0].label:
            placement.replica[sent.engine == label] = number
    direct = run.engines[0].part.direct
    assumed = len(named) == 1 and not direct and bool((placement.replica == UNPLACED).all())
    if direct or assumed:
        placement.replica[:] = 0
    unused = _unused_engines(run, named, placement)
    kept = np.array([name not in unused for name in named])
    placement.replica[:] = np.append(np.cumsum(kept) - 1, UNPLACED)[placement.replica]
    engines = list(itertools.compress(zip(named.values(), errors_s, strict=True), kept))
    shares, end_s = _split_tables(run, sent, placement, len(engines)), ends_s(run, sent)
    served, of_load, replicas = groups(placement.replica), sent.sent_for(Purpose.LOAD), []
    alone = len({part.replica for part in run.manifest.parts if part.replica}) <= 1
    manifest = run.manifest if alone else replace(run.manifest, log=None)
    for number, (parts, error_s) in enumerate(engines):
        own = served.get(number, np.zeros(0, np.int64))
        load = own[of_load[own]]
        busy = Level.of_intervals(sent.sent_s[load], end_s[load])
        client = Run(manifest, shares[number] | {ClientTime: run.tables[ClientTime]}, run.damaged)
        replicas.append(_replica(parts, client, busy, error_s, placement.round_trip_s[own]))
    return Fleet(replicas, placement, assumed, unused)


def _replica(
    parts: list[EnginePart], client: Run, busy: Level, error_s: float, round_trips_s: Floats
) -> Replica:
    """`client` has only the tables of its requests."""
    ranks = compare_ranks(parts, busy.occupied())
    straggler = find_straggler(ranks)
    shown = straggler.part if straggler else parts[0]
    tables = (tables_of(shown, straggler.pid) if straggler else shown.run.tables) | _engine_tables(
        parts, error_s
    )
    tables |= client.tables | _until_lost(client.tables, parts)
    manifest, timed_s = _manifest(client.manifest, parts, shown), round_trips_s[round_trips_s >= 0]
    ended = any(spot.signal == ENDED_SIGNAL for spot in manifest.missing)
    return Replica(
        parts[0].part.replica,
        parts,
        shown,
        Run(manifest, tables, client.damaged),
        ranks,
        straggler,
        error_s,
        round_trip_s=float(np.median(timed_s)) if len(timed_s) else None,
        whole=not (ended or any(part.part.lost for part in parts)),
    )


def _unused_engines(
    run: Run, named: dict[str, list[EnginePart]], placement: Placement
) -> list[str]:
    if not run.manifest.parts:
        return []
    used, model = set(np.unique(placement.replica).tolist()), run.manifest.workload.model
    idle = [
        name
        for number, (name, parts) in enumerate(named.items())
        if number not in used and model not in parts[0].run.manifest.server.models
    ]
    return idle if len(idle) < len(named) else []


def _split_tables(run: Run, sent: Requests, placement: Placement, count: int) -> list[_Tables]:
    shares: list[_Tables] = [{} for _ in range(count)]
    for kind in (Request, Chunk, Outcome):
        request = run.column(kind, "request")
        known = np.isin(request, sent.id)
        replica = np.full(len(request), UNPLACED)
        replica[known] = placement.replica[np.searchsorted(sent.id, request[known])]
        rows = groups(replica)
        for number, share in enumerate(shares):
            share[kind] = run.tables[kind].take(rows.get(number, np.zeros(0, np.int64)))
    return shares


def _until_lost(share: _Tables, parts: list[EnginePart]) -> _Tables:
    """Past the end of its recording, an engine would seem to be stalled."""
    heard_ns = min((p.part.heard_ns for p in parts if p.part.lost), default=None)
    if heard_ns is None:
        return share
    columns: dict[type[Row], str] = {Request: "sent_ns", Chunk: "time_ns", Outcome: "end_ns"}
    return {
        kind: share[kind].filter(share[kind][name].to_numpy() <= heard_ns)
        for kind, name in columns.items()
    }


def _engine_tables(parts: list[EnginePart], error_s: float) -> _Tables:
    """What is the engine's, whichever host recorded it. A scrape's window grows by the error."""
    tables: _Tables = {
        kind: pa.concat_tables(part.run.tables[kind] for part in parts) for kind in PROBE_TABLES
    }
    metrics, error_ns = parts[0].run.tables[Metric], round(error_s * NS_PER_S)
    for place, sign in enumerate((-1, 1)):
        widened = pa.array(metrics.column(place).to_numpy() + sign * error_ns)
        metrics = metrics.set_column(place, metrics.field(place), widened)
    return tables | {Metric: metrics}


def _manifest(whole: Manifest, parts: list[EnginePart], shown: EnginePart) -> Manifest:
    server, host = parts[0].run.manifest, shown.run.manifest
    missing = (spot for part in parts for spot in part.run.manifest.missing)
    return replace(
        whole,
        server=replace(server.server, ready_after_s=whole.server.ready_after_s),
        model=server.model,
        hardware=host.hardware,
        caches=host.caches,
        missing=tuple(dict.fromkeys((*whole.missing, *missing))),
        hosts=(),
        parts=(),
    )
