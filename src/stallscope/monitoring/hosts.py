"""Joins the series of cAdvisor, node-exporter and DCGM to the replicas that they are about."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import or_

import numpy as np

from stallscope.monitoring import counters
from stallscope.monitoring.identity import POD_LABELS, address_of, machine_of, namespace_of
from stallscope.monitoring.identity import scraper_of as scraper
from stallscope.monitoring.replicas import Found, versions_of
from stallscope.monitoring.samples import Samples
from stallscope.run.history import HostSignal
from stallscope.signals.series import Floats, ratio

CPU_USED = "container_cpu_usage_seconds_total"
FAULTS = "container_memory_failures_total"
NODE_CPU = "node_cpu_seconds_total"
GPU_CLOCK = "DCGM_FI_DEV_SM_CLOCK"
# By which a container is known outside Kubernetes.
CONTAINER_LABELS = ("container", "name", "container_label_com_docker_compose_service", "image")

_QUOTA, _PERIOD = "container_spec_cpu_quota", "container_spec_cpu_period"
_CONTAINER_RATES = {
    CPU_USED: HostSignal.CPU_USED,
    "container_cpu_cfs_periods_total": HostSignal.PERIODS,
    "container_cpu_cfs_throttled_periods_total": HostSignal.THROTTLED_PERIODS,
    "container_cpu_cfs_throttled_seconds_total": HostSignal.THROTTLED,
    "container_pressure_cpu_waiting_seconds_total": HostSignal.CPU_WAITING,
    FAULTS: HostSignal.MAJOR_FAULTS,
}
_NODE_RATES = {
    "node_pressure_cpu_waiting_seconds_total": HostSignal.NODE_WAITING,
    "node_vmstat_pgmajfault": HostSignal.NODE_MAJOR_FAULTS,
}
_GPU_BUSY, _GPU_HEAT = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_GPU_TEMP"
OF_CONTAINERS = (*_CONTAINER_RATES, _QUOTA, _PERIOD)
OF_NODES = (NODE_CPU, *_NODE_RATES)
OF_GPUS = (GPU_CLOCK, _GPU_BUSY, _GPU_HEAT)
HOST_NAMES = (*OF_CONTAINERS, *OF_NODES, *OF_GPUS)

# Work of low priority yields the CPU to an engine.
_BUSY_MODES = ("user", "system", "irq", "softirq")
# An idle GPU lowers its clock by itself.
_BUSY_PERCENT = 10


def container_words(found: Found) -> set[str]:
    """What its container may be called, if it is in no pod."""
    return {found.engine.partition(".")[0], found.job, found.server.host} - {""}


def join_containers(replicas: Sequence[Found], series: Iterable[Samples]) -> None:
    sources = _sources(series, OF_CONTAINERS, _container_key)
    by_pod = defaultdict(list)
    for own in sources:
        by_pod[own[0].label(*POD_LABELS)].append(own)
    for found in replicas:
        if pod := found.server.pod:
            near = [own for own in by_pod[pod] if _in_namespace(found, own[0])]
        else:
            near = _by_name(found, replicas, sources)
        # The cgroup of a whole pod has no container's name, and uses as much as all of them.
        if near := [own for own in near if own[0].label("container") not in ("", "POD")] or near:
            _add_container(found, max(near, key=_cpu_used_s))


def join_nodes(replicas: Sequence[Found], series: Iterable[Samples], *, only: bool) -> None:
    """With `only`, the series are of the only machine that is monitored."""
    sources = _sources(series, OF_NODES, lambda one: (machine_of(one), scraper(one)))
    for found in replicas:
        if near := [own for own in sources if only or found.machine.is_same(machine_of(own[0]))]:
            own, time_s = max(near, key=len), found.scrapes.time_s
            columns = {signal: _rate(own, name, time_s) for name, signal in _NODE_RATES.items()}
            columns[HostSignal.NODE_CPUS] = _rate(own, NODE_CPU, time_s)
            for signal, modes in (
                (HostSignal.NODE_BUSY, _BUSY_MODES),
                (
                    HostSignal.NODE_STOLEN,
                    ("steal",),
                ),
            ):
                in_modes = [one for one in own if one.label("mode") in modes]
                columns[signal] = _rate(in_modes, NODE_CPU, time_s)
            _add(found, columns)


def join_gpus(replicas: Sequence[Found], series: Iterable[Samples], *, only: bool) -> None:
    """A replica has the GPUs of its pod, or else all of its machine that no other pod has."""
    sources = _sources(series, OF_GPUS, lambda one: tuple(sorted(one.labels.items())))
    pods = {found.server.pod for found in replicas} - {""}
    for found in replicas:
        near = [own for own in sources if own[0].label(*POD_LABELS) == found.server.pod != ""]
        near = [own for own in near if _in_namespace(found, own[0])] or [
            own
            for own in sources
            if (only or found.machine.is_same(machine_of(own[0])))
            and own[0].label(*POD_LABELS) not in pods
        ]
        if near:
            clocks, busy, heat = (
                np.array([_level(own, name, found.scrapes.time_s) for own in near])
                for name in OF_GPUS
            )
            lowest = np.fmin.reduce(np.where(busy < _BUSY_PERCENT, np.nan, clocks))
            lowest = np.where(np.isnan(lowest), 0 * np.fmax.reduce(clocks), lowest)
            hottest = np.fmax.reduce(heat)
            _add(found, {HostSignal.GPU_CLOCK: lowest, HostSignal.GPU_TEMPERATURE: hottest})


def _sources(
    series: Iterable[Samples], names: Sequence[str], key: Callable[[Samples], object]
) -> list[list[Samples]]:
    sources = defaultdict(list)
    for one in series:
        if one.name in names:
            sources[key(one)].append(one)
    return list(sources.values())


def _container_key(series: Samples) -> object:
    """Stays the same when a pod's container restarts."""
    pod = series.label(*POD_LABELS)
    name = series.label("container") if pod else series.label("container", "name", "id")
    is_sandbox = bool(pod and not name and series.label("image"))
    where = "" if pod else address_of(series)[0]
    return namespace_of(series), pod, name, is_sandbox, where, scraper(series)


def _in_namespace(found: Found, series: Samples) -> bool:
    return len({found.server.namespace, namespace_of(series)} - {""}) < 2


def _by_name(
    found: Found, replicas: Sequence[Found], sources: list[list[Samples]]
) -> list[list[Samples]]:
    """The container that has its host name, or else the only one on its machine that may be its."""

    def names(own: list[Samples]) -> list[str]:
        return [own[0].label(label) for label in (*CONTAINER_LABELS, *POD_LABELS)]

    if named := [own for own in sources if found.server.host in filter(None, names(own))]:
        return named
    near = [
        own
        for own in sources
        if found.machine.is_same(machine_of(own[0]))
        and any(word in name for word in container_words(found) for name in names(own))
    ]
    servers = {one.server for one in replicas if one.machine.is_same(found.machine)}
    return near if len(near) == len(servers) == 1 else []


def _cpu_used_s(own: list[Samples]) -> float:
    return sum(float(np.ptp(one.values)) for one in own if one.name == CPU_USED)


def _add_container(found: Found, own: list[Samples]) -> None:
    time_s = found.scrapes.time_s
    own = [
        one
        for one in own
        if one.label("failure_type") in ("", "pgmajfault") and one.label("scope") != "hierarchy"
    ]
    columns = {signal: _rate(own, name, time_s) for name, signal in _CONTAINER_RATES.items()}
    quota = _level(own, _QUOTA, time_s)
    columns[HostSignal.CPU_LIMIT] = 0 * quota + ratio(quota, _level(own, _PERIOD, time_s))
    _add(found, columns)
    found.machine = reduce(or_, map(machine_of, own), found.machine)
    found.facts += versions_of(one for one in own if one.name == CPU_USED)


def _rate(own: list[Samples], name: str, time_s: Floats) -> Floats:
    each = [counters.rates(one, time_s) for one in own if one.name == name] or [np.nan * time_s]
    return np.where(np.isnan(each).all(axis=0), np.nan, np.nansum(each, axis=0))


def _level(own: list[Samples], name: str, time_s: Floats) -> Floats:
    each = [counters.levels(one, time_s) for one in own if one.name == name]
    return np.asarray(np.fmax.reduce([np.nan * time_s, *each]))


def _add(found: Found, columns: dict[HostSignal, Floats]) -> None:
    """To what other spans of time gave."""
    stored = found.scrapes.columns
    for signal, values in columns.items():
        if not np.isnan(values).all():
            both = np.where(np.isnan(values), stored.get(signal.value, np.nan), values)
            stored[signal.value] = both.astype(np.float32)
