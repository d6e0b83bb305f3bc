"""What the host took from the engine in each slice of the timeline."""

from dataclasses import dataclass

import numpy as np

from stallscope.analysis.quotas import Quota, find_quotas
from stallscope.analysis.series import Floats, Total, around, groups, ratio, run_seconds
from stallscope.analysis.threads import Thread, engine_processes, parse_cpu_list, read_threads
from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import CpuTime, Gpu

# Below this share of the requests' time on a CPU, the process is a proxy and not the engine.
_ENGINE_MIN_SHARE = 0.25
# Counters that are read once a second, or in ticks, are compared over this much time each way.
_REACH_S = 0.75
_TICK_TOLERANCE = 1.25
_IDLE_WEIGHT = 0.02


@dataclass(frozen=True)
class HostLoss:
    """Seconds in each slice. No second is in two of them."""

    throttled: Floats
    contended: Floats
    own_threads: Floats
    stolen: Floats
    unexplained: Floats

    def total(self) -> Floats:
        return self.throttled + self.contended + self.own_threads + self.stolen + self.unexplained


@dataclass(frozen=True)
class Host:
    """`run_s` and `wait_s` are those of the threads that set the engine's pace in each slice."""

    loss: HostLoss
    main_thread: Thread
    cpus: set[int]
    run_s: Floats
    wait_s: Floats
    quotas: list[Quota]
    # The least time that each slice's work can take under the quotas.
    quota_floor_s: Floats
    uses_accelerator: bool
    gpu_busy_s: Floats | None


class _Slicer:
    """Spreads a counter's growth over the slices, mostly over those in which we had a request.

    Readings are 100 ms apart, and an even spread would lose part of a short request to idleness.
    """

    def __init__(self, edges: Floats, busy_s: Floats) -> None:
        self.edges, self.busy_s, self.length_s = edges, busy_s, np.diff(edges)
        self._weight = Total.of_slices(edges, busy_s + _IDLE_WEIGHT * (self.length_s - busy_s))

    def __call__(self, counter: Total) -> Floats:
        outside_s = counter.times - np.clip(counter.times, self.edges[0], self.edges[-1])
        axis = self._weight.at(counter.times) + outside_s
        amounts = Total(axis, counter.values).per_slice(self._weight.values)
        return np.where(self.busy_s > 0, amounts.clip(min=0), 0.0)

    def share(self, part: Floats, whole: Floats, tolerance: float = 1.0) -> Floats:
        """How much of `whole` the amount of `part` nearby can account for, at most all."""
        nearby = around(self.edges, part, _REACH_S), around(self.edges, whole, _REACH_S)
        return np.minimum(ratio(*nearby) * tolerance, 1.0)


def explain_host(run: Run, edges: Floats, busy_s: Floats) -> Host | None:
    """None if no thread was seen doing the engine's work."""
    slicer = _Slicer(edges, busy_s)
    threads = read_threads(run)
    processes = engine_processes(run)
    accelerated = any(process.uses_accelerator for process in processes)
    demands = [
        (thread, float(_demand_s(thread, slicer).sum())) for thread in threads if thread.in_engine
    ]
    if not demands:
        return None
    main, most_s = max(demands, key=lambda pair: pair[1])
    if not accelerated and sum(pair[1] for pair in demands) < _ENGINE_MIN_SHARE * busy_s.sum():
        return None
    workers = [thread for thread, demand_s in demands if demand_s >= 0.02 * most_s]
    run_s, wait_s = _pace_setters(workers, slicer)
    leaders = [thread for thread, demand_s in demands if demand_s >= 0.5 * most_s]
    cpus = set().union(*(parse_cpu_list(thread.allowed_cpus) for thread in leaders))
    quotas = find_quotas(run, {process.cpu_cgroup for process in processes}, edges[0], edges[-1])
    gpu_busy_s = _gpu_busy_s(run, slicer)
    loss = _split_loss(run, slicer, threads, cpus, quotas, run_s, wait_s, accelerated)
    engine_run_s = sum((slicer(thread.run_s) for thread in workers), np.zeros_like(busy_s))
    floors = [ratio(engine_run_s, quota.cpus_over_time.at(edges[:-1])) for quota in quotas]
    return Host(
        loss=loss if gpu_busy_s is None else _while_gpu_idle(loss, gpu_busy_s, slicer),
        main_thread=main,
        cpus=cpus,
        run_s=run_s,
        wait_s=wait_s,
        quotas=quotas,
        quota_floor_s=np.max([np.zeros_like(busy_s), *floors], axis=0),
        uses_accelerator=accelerated,
        gpu_busy_s=gpu_busy_s,
    )


def _demand_s(thread: Thread, slicer: _Slicer) -> Floats:
    return slicer(thread.run_s) + slicer(thread.wait_s)


def _pace_setters(threads: list[Thread], slicer: _Slicer) -> tuple[Floats, Floats]:
    """Run and wait of the engine. A pool meets at barriers, so its slowest member counts."""
    most_s, wait_s = np.zeros_like(slicer.busy_s), np.zeros_like(slicer.busy_s)
    for thread in threads:
        most_s = np.maximum(most_s, _demand_s(thread, slicer))
    for thread in threads:
        working = _demand_s(thread, slicer) >= 0.5 * most_s
        wait_s = np.maximum(wait_s, slicer(thread.wait_s) * working)
    scale = np.minimum(ratio(slicer.busy_s, most_s), 1.0)
    return (most_s - wait_s) * scale, wait_s * scale


def _split_loss(
    run: Run,
    slicer: _Slicer,
    threads: list[Thread],
    cpus: set[int],
    quotas: list[Quota],
    run_s: Floats,
    wait_s: Floats,
    accelerated: bool,
) -> HostLoss:
    nothing = np.zeros_like(wait_s)
    # The kernel counts throttled time as run-queue wait too; only the cgroup tells them apart.
    throttling_s = np.max([nothing, *(slicer(quota.throttled_s) for quota in quotas)], axis=0)
    throttled = wait_s * slicer.share(throttling_s, wait_s)
    queued_s = wait_s - throttled

    server_s = sum((slicer(thread.run_s) * _share_on(thread, cpus) for thread in threads), nothing)
    busy_s, stolen_s = _cpu_times(run, slicer, cpus)
    # A wait is a neighbour's doing only as far as someone else really ran on those CPUs.
    contended = queued_s * slicer.share(busy_s - server_s, queued_s, _TICK_TOLERANCE).clip(min=0)
    left_s = queued_s - contended
    own_threads = left_s * slicer.share(server_s - run_s, left_s, _TICK_TOLERANCE).clip(min=0)

    # An engine with a device sleeps while the device works, which is no loss.
    asleep_s = nothing if accelerated else (slicer.busy_s - run_s - wait_s).clip(min=0)
    stolen = asleep_s * slicer.share(stolen_s, asleep_s)
    return HostLoss(
        throttled, contended, own_threads, stolen, left_s - own_threads + asleep_s - stolen
    )


def _share_on(thread: Thread, cpus: set[int]) -> float:
    return (
        float(np.isin(thread.seen_on_cpus, list(cpus)).mean()) if len(thread.seen_on_cpus) else 1.0
    )


def _cpu_times(run: Run, slicer: _Slicer, cpus: set[int]) -> tuple[Floats, Floats]:
    """Busy time summed over `cpus`, and the most that the hypervisor took from one of them."""
    times_s = run_seconds(run, run.column(CpuTime, "time_ns"))
    busy, stolen = (run.column(CpuTime, name) / NS_PER_S for name in ("busy_ns", "stolen_ns"))
    busy_s, stolen_s = np.zeros_like(slicer.busy_s), np.zeros_like(slicer.busy_s)
    for cpu, rows in groups(run.column(CpuTime, "cpu")).items():
        if cpu in cpus:
            busy_s += slicer(Total(times_s[rows], busy[rows]))
            stolen_s = np.maximum(stolen_s, slicer(Total(times_s[rows], stolen[rows])))
    return busy_s, stolen_s


def _gpu_busy_s(run: Run, slicer: _Slicer) -> Floats | None:
    """Of the least busy GPU: the others spin in a collective while they wait for its rank."""
    times_s = run_seconds(run, run.column(Gpu, "time_ns"))
    percent = run.column(Gpu, "busy_percent")
    each = []
    for rows in groups(run.column(Gpu, "gpu")).values():
        rows = rows[percent[rows] >= 0]
        if len(rows) >= 2:
            busy_s = np.diff(times_s[rows]) * percent[rows[1:]] / 100
            each.append(np.minimum(slicer(Total.of_slices(times_s[rows], busy_s)), slicer.busy_s))
    return min(each, key=np.sum, default=None)


def _while_gpu_idle(loss: HostLoss, gpu_busy_s: Floats, slicer: _Slicer) -> HostLoss:
    """Host time that overlaps the GPU's work costs nothing."""
    kept = slicer.share(slicer.busy_s - gpu_busy_s, loss.total())
    return HostLoss(*(part * kept for part in vars(loss).values()))
