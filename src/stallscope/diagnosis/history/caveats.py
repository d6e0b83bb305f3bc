"""What a history leaves in doubt, and what it cannot show."""

from collections.abc import Iterator, Sequence

from stallscope.diagnosis.history.replica import ReplicaHistory
from stallscope.diagnosis.watch.results import Incident
from stallscope.run.history import HistoryManifest, HostSignal
from stallscope.timeline.history.host import throttled_share
from stallscope.units import counted, long_duration

_OFTEN_THROTTLED = 0.25
_EXPORTERS = {
    HostSignal.CPU_USED: "CPU quotas: no series of cAdvisor fits the replicas' pod or container",
    HostSignal.NODE_BUSY: "busy hosts: no series of node-exporter fits the replicas' node or host",
    HostSignal.GPU_CLOCK: "GPU clocks: no series of DCGM fits the replicas' pod, node or host",
}


def warnings(manifest: HistoryManifest, replicas: Sequence[ReplicaHistory]) -> Iterator[str]:
    yield from manifest.warnings
    if manifest.step_s >= 2 * manifest.scrape_s:
        yield (
            f"The series were read every {long_duration(manifest.step_s)}, so shorter incidents "
            "may be missed. For every scrape, ask for less time or fewer replicas."
        )
    shares = {one.replica.name: throttled_share(one.rest[0].on_host.now) for one in replicas}
    if often := [name for name, share in shares.items() if share >= _OFTEN_THROTTLED]:
        worst = max(often, key=shares.__getitem__)
        yield (
            f"Even in normal periods, the container of {worst} was throttled in "
            f"{shares[worst]:.0%} of its CPU periods"
            + f", and {counted(len(often) - 1, 'other')} often too" * (len(often) > 1)
            + ". `stallscope watch` on its host shows what that costs."
        )


def not_seen(replicas: Sequence[ReplicaHistory], incidents: Sequence[Incident]) -> Iterator[str]:
    yield (
        "what is slow at all times: each replica is only set against its own normal periods; run "
        "`stallscope diagnose URL`"
    )
    if lacking := [one for one in replicas if one.normal is None and one.rest[0].total_s]:
        yield f"the speed of {counted(len(lacking), 'replica')}: too few tokens were counted"
    columns = {name for one in replicas for name in one.slices.scrapes.columns}
    if any(one.slowdown for one in incidents):
        yield from (said for signal, said in _EXPORTERS.items() if signal not in columns)
    yield "client, network and proxy: the engine does not time them"
