"""What a verdict on several replicas says beside its findings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from stallscope.diagnosis.engine import caveats
from stallscope.diagnosis.engine.analysis import EngineAnalysis
from stallscope.diagnosis.fleet.model import mean_request_s
from stallscope.diagnosis.results import Finding
from stallscope.run.manifest import Manifest
from stallscope.timeline.replicas.replicas import Fleet
from stallscope.units import counted, duration

_SLOWER = 1.3


def whereabouts(
    fleet: Fleet, engines: Mapping[int, EngineAnalysis], first: Finding | None
) -> Iterator[str]:
    named = first.replica if first else None
    place = max(
        engines, key=lambda p: (fleet.replicas[p].name == named, mean_request_s([engines[p]]))
    )
    replica, others = fleet.replicas[place], [one for p, one in engines.items() if p != place]
    own_s, others_s, times = mean_request_s([engines[place]]), mean_request_s(others), ""
    if others and own_s >= _SLOWER * others_s:
        times = f", where they take {duration(own_s)} against {duration(others_s)} elsewhere"
    if first and (len(fleet.replicas) > 1 or replica.ranks or not replica.parts[0].part.direct):
        yield f"The first cause is {first.cause}, {first.where}{times}."
    elif times:
        yield f"The slowest replica is {replica.name}{times}."
    if broken := [replica.name for replica in fleet.replicas if not replica.whole]:
        yield f"Not seen to the end: {', '.join(broken)}."


def warnings(
    fleet: Fleet, engines: Mapping[int, EngineAnalysis], ok: int, *, pinned: bool
) -> Iterator[str]:
    if fleet.assumed:
        name = fleet.replicas[0].name
        yield f"No request was seen to reach {name}, the only replica. All are taken as its."
    if pinned:
        yield (
            "Each request was sent to the data-parallel engine that had the fewest of ours, so "
            "the server's own balancing was not tested. With the probe, the server chooses."
        )
    if idle := fleet.unused:
        yield f"Left out: {counted(len(idle), 'engine')}, such as {idle[0]}, that got no request."
    if unplaced := ok - sum(len(one.served) for one in engines.values()):
        yield (
            f"{unplaced} of {ok} requests were not seen on a replica, and their time counts as "
            "unexplained: they went to a host that was not recording, or were too short."
        )
    yield from _of_each(fleet, {fleet.replicas[p].name: one.warnings for p, one in engines.items()})


def not_seen(
    manifest: Manifest, fleet: Fleet, engines: Mapping[int, EngineAnalysis]
) -> Iterator[str]:
    for part in manifest.parts:
        if part.lost and manifest.hosts:
            who = f"the replica {part.replica}" if part.replica else f"worker {part.worker}"
            host = manifest.hosts[part.host].name
            yield f"{who} on {host}, once it was lost ({part.lost}; see the warnings)"
    lines = {fleet.replicas[place].name: one.not_seen for place, one in engines.items()}
    for replica in fleet.replicas:
        if replica.name not in lines:
            lines[replica.name] = caveats.not_seen(replica.run, None, None)
    yield from _of_each(fleet, lines)


def _of_each(fleet: Fleet, lines: dict[str, tuple[str, ...]]) -> Iterator[str]:
    """A line names its replicas, unless it holds for all."""
    whose = defaultdict(list)
    for name, own in lines.items():
        for line in own:
            whose[line].append(name)
    for line, names in whose.items():
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        yield line if len(names) == len(fleet.replicas) else f"{names[0]}{more}: {line}"
