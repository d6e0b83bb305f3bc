"""The replicas, ranks and hosts of a run of several engines, the worst first."""

import itertools
from collections.abc import Sequence

from stallscope.diagnosis.replicas import HostResult, ReplicaResult
from stallscope.diagnosis.results import Diagnosis, Measurement
from stallscope.report.document import Section, Table, Text, off_screen
from stallscope.report.results.latency import number

_BRIEF_ROWS = range(12)


def sections(result: Measurement) -> list[Section]:
    if not isinstance(result, Diagnosis):
        return _hosts(result.hosts)
    several = result.replicas if len(result.replicas) > 1 else ()
    engines = [*_replicas(several, result.detailed_replica), *_ranks(result.replicas)]
    return [*engines, *_hosts(result.hosts)]


def _replicas(replicas: Sequence[ReplicaResult], detailed: str | None) -> list[Section]:
    rows = [
        (
            f"{replica.name} ({replica.role})" if replica.role else replica.name,
            # An engine that counts no requests has taken time all the same.
            "-" if replica.time_share and not replica.requests else str(replica.requests),
            f"{replica.time_share:.0%}",
            *map(number, (replica.ttft_ms, replica.tpot_ms, replica.e2e_ms)),
            "-" if replica.step_slowness is None else f"{replica.step_slowness:.1f}x",
            "-" if replica.kv_usage is None else f"{replica.kv_usage:.0%}",
            ", ".join(replica.causes) or ("not read" if replica.lost else "-"),
        )
        for replica in sorted(replicas, key=lambda r: (not r.causes, -(r.e2e_ms or 0)))
    ]
    headings = ("Replica", "OK", "Time", "TTFT", "TPOT", "E2E", "Step", "KV", "Causes")
    legend = (
        "Times are means, in ms. Step is its step time over the typical replica's for the same "
        "work; where each request's replica is known, without what its causes cost. "
        "KV is its peak KV cache usage."
    )
    details = f"The engine's details below are those of {detailed}." if detailed else ""
    differences = (f"{r.name} has {', '.join(r.differences)}." for r in replicas if r.differences)
    between = (
        f"On {r.name}, a request takes {r.kv_transfer_ms:,.1f} ms between prefill and decode."
        for r in replicas
        if r.kv_transfer_ms is not None
    )
    notes = itertools.islice(itertools.chain(between, differences), len(_BRIEF_ROWS))
    return _section("Replicas", headings, rows, legend, *notes, details)


def _ranks(replicas: Sequence[ReplicaResult]) -> list[Section]:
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
    return _section("Ranks", headings, rows, "Both shares are of the engine's busy time.")


def _hosts(hosts: Sequence[HostResult]) -> list[Section]:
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
    return _section("Hosts", headings, rows)


def _section(
    title: str, headings: tuple[str, ...], rows: Sequence[tuple[str, ...]], *notes: str
) -> list[Section]:
    table = Table(headings, rows, brief_rows=_BRIEF_ROWS)
    return [Section(title, [table, *off_screen([Text(note) for note in notes])])] if rows else []
