"""What a verdict on several replicas says beside its findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from stallscope.diagnosis.findings import RuledOut
from stallscope.diagnosis.fleet.charges import OF_A_RANK, Examined
from stallscope.diagnosis.load import caveats
from stallscope.diagnosis.load.conclusion import format_duration
from stallscope.diagnosis.results import Finding
from stallscope.run.manifest import Manifest
from stallscope.timeline.replicas.replicas import Fleet

_SLOWER = 1.3


def whereabouts(fleet: Fleet, examined: Sequence[Examined], first: Finding | None) -> Iterator[str]:
    named = first.replica if first else None
    one = max(examined, key=lambda o: (o.replica.name == named, o.total_s / o.requests))
    others = [other for other in examined if other is not one]
    own_s, times = one.total_s / one.requests, ""
    others_s = sum(o.total_s for o in others) / max(sum(o.requests for o in others), 1)
    if others and own_s >= _SLOWER * others_s:
        times = f", where they take {format_duration(own_s)}"
        times += f" against {format_duration(others_s)} elsewhere"
    if first and (
        len(fleet.replicas) > 1 or one.replica.ranks or not one.replica.parts[0].part.direct
    ):
        yield f"The first cause is {first.cause}, {first.where}{times}."
    elif times:
        yield f"The slowest replica is {one.replica.name}{times}."
    if broken := [replica.name for replica in fleet.replicas if not replica.whole]:
        yield f"Not seen to the end: {', '.join(broken)}."


def doubts(fleet: Fleet, examined: Sequence[Examined], ok: int, *, pinned: bool) -> Iterator[str]:
    if fleet.assumed:
        name = fleet.replicas[0].name
        yield f"No request was seen to reach {name}, the only replica. All are taken as its."
    if pinned:
        yield (
            "Each request was sent to the data-parallel engine that had the fewest of ours, so "
            "the server's own balancing was not tested. With the probe, the server chooses."
        )
    if idle := fleet.bystanders:
        yield f"{len(idle)} engine(s), such as {idle[0]}, got no request and are left out."
    if unplaced := ok - sum(one.requests for one in examined):
        yield (
            f"{unplaced} of {ok} requests were not seen on a replica, and their time counts as "
            "unexplained: they went to a host that was not recording, or were too short."
        )
    yield from _of_each(fleet, {one.replica.name: one.examination.doubts for one in examined})


def unplaced(evidence: str | None, engines: int) -> str:
    if evidence:
        return (
            f"Several engines seem to answer behind this URL, as replicas behind a gateway do: "
            f"{evidence}. Nothing is drawn from their counters or slots. Diagnose each replica at "
            "its own address, or all with --ray."
        )
    return (
        f"The server has {engines} data-parallel engines, and it is not known which served each "
        "request, so a cause on one of them is charged to all. The probe tells them apart."
    )


def not_seen(manifest: Manifest, fleet: Fleet, examined: Sequence[Examined]) -> Iterator[str]:
    for part in manifest.parts:
        if part.lost:
            who = f"the replica {part.replica}" if part.replica else f"worker {part.worker}"
            host = manifest.hosts[part.host].name
            yield f"{who} on {host}, once it was lost ({part.lost}; see the warnings)"
    lines = {one.replica.name: one.diagnosis.not_seen for one in examined}
    for replica in fleet.replicas:
        if replica.name not in lines:
            lines[replica.name] = caveats.not_seen(replica.run, None, None)
    yield from _of_each(fleet, lines)


def ruled_out_by_all(
    examined: Sequence[Examined], focus: Examined, host: str
) -> Iterator[RuledOut]:
    """In the words of the `focus`, whose diagnosis was made from that `host`."""
    cleared = Counter(item.cause for one in examined for item in one.diagnosis.ruled_out)
    of_one_rank = len(focus.replica.parts) > 1 or focus.replica.odd is not None
    for item in focus.diagnosis.ruled_out:
        if cleared[item.cause] >= len(examined):
            where = f"on {host}, " * bool(host and of_one_rank and item.cause in OF_A_RANK)
            yield RuledOut(item.cause, where + item.reason)


def _of_each(fleet: Fleet, lines: dict[str, tuple[str, ...]]) -> Iterator[str]:
    """A line names its replicas, unless it holds for all."""
    whose = defaultdict(list)
    for name, own in lines.items():
        for line in own:
            whose[line].append(name)
    for line, names in whose.items():
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        yield line if len(names) == len(fleet.replicas) else f"{names[0]}{more}: {line}"
