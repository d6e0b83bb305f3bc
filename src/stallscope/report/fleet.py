"""The hosts, replicas and ranks of a run of several engines, as sections of text."""

from collections.abc import Sequence

from stallscope.diagnosis.fleet.results import HostResult, ReplicaResult
from stallscope.diagnosis.results import Diagnosis, Measurement
from stallscope.report.sheets import Section, Sheet, number

_BRIEF_ROWS = 12


def sections(result: Measurement, *, brief: bool) -> list[Section]:
    """`brief` leaves the rows past the first few, which are the worst, to the page and the JSON."""
    most = _BRIEF_ROWS if brief else None
    replicas = result.replicas if isinstance(result, Diagnosis) else ()
    detailed = result.detailed_replica if isinstance(result, Diagnosis) else None
    every = [
        _replicas(replicas if len(replicas) > 1 else (), detailed, most),
        _ranks(replicas, most),
        _hosts(result.hosts, most),
    ]
    return [section for section in every if section.sheet and section.sheet.rows]


def _replicas(replicas: Sequence[ReplicaResult], detailed: str | None, most: int | None) -> Section:
    rows = [
        (
            replica.name,
            str(replica.requests),
            f"{replica.time_share:.0%}",
            *map(number, (replica.ttft_ms, replica.tpot_ms, replica.e2e_ms)),
            "-" if replica.step_slowness is None else f"{replica.step_slowness:.1f}x",
            "-" if replica.kv_usage is None else f"{replica.kv_usage:.0%}",
            ", ".join(replica.causes) or "-",
        )
        for replica in sorted(replicas, key=lambda r: (not r.causes, -(r.e2e_ms or 0)))
    ]
    headings = ("Replica", "OK", "Time", "TTFT", "TPOT", "E2E", "Step", "KV", "Causes")
    lines = [
        "Step is its net time for a step over the usual replica's, for the same batch. KV is the "
        "most of its cache that was in use."
    ]
    lines += [f"The engine's details below are those of {detailed}."] * bool(detailed)
    return _section("Replicas", headings, rows, most, lines)


def _ranks(replicas: Sequence[ReplicaResult], most: int | None) -> Section:
    ranks = [(replica.name, rank) for replica in replicas for rank in replica.ranks]
    ranks.sort(key=lambda pair: -pair[1].lost_share - (pair[1].late_share or 0))
    rows = [
        (
            name,
            "-" if rank.rank is None else str(rank.rank),
            rank.host,
            str(rank.pid),
            f"{rank.lost_share:.0%}",
            "-" if rank.late_share is None else f"{rank.late_share:.0%}",
        )
        for name, rank in ranks
    ]
    headings = ("Replica", "Rank", "Host", "Pid", "Lost to\nits host", "Others\nwaited")
    return _section("Ranks", headings, rows, most, ["Both shares are of the engine's busy time."])


def _hosts(hosts: Sequence[HostResult], most: int | None) -> Section:
    rows = [
        (
            host.name,
            number(host.clock_error_ms),
            str(host.workers),
            str(len(host.replicas)),
            "yes" if host.lost else "no",
        )
        for host in sorted(hosts, key=lambda host: not host.lost)
    ]
    headings = ("Host", "Clock error ms", "Workers", "Replicas", "Lost")
    return _section("Hosts", headings, rows, most, [])


def _section(
    title: str,
    headings: tuple[str, ...],
    rows: Sequence[tuple[str, ...]],
    most: int | None,
    lines: list[str],
) -> Section:
    more = [f"--json has all {len(rows)}."] * (len(rows[:most]) < len(rows))
    return Section(title, Sheet(headings, rows[:most]), more + lines)
