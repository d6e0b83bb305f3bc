"""What the host took from the engine in each slice of the timeline."""

from dataclasses import dataclass, replace

import numpy as np

from stallscope.analysis.quotas import Quota, find_quotas
from stallscope.analysis.readings import Slicer, cpu_times_s, least_gpu_busy_s, recorder_run_s
from stallscope.analysis.series import Floats, ratio
from stallscope.analysis.threads import Thread, engine_processes, parse_cpu_list, read_threads
from stallscope.run.reader import Run

# Below this share of the requests' time on a CPU, the process is a proxy and not the engine.
_ENGINE_MIN_SHARE = 0.25
# CPU time is counted in ticks, so it may fall short of the waits that it caused.
_TICK_TOLERANCE = 1.25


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


def explain_host(
    run: Run, edges: Floats, busy_s: Floats, *, device_timed: bool = False
) -> Host | None:
    """None if no thread was seen doing the engine's work.

    A caller that has the device's own times takes out what overlapped its work.
    """
    slicer = Slicer(edges, busy_s)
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
    run_s, wait_s, any_waiting_s = _pace_setters(workers, slicer)
    leaders = [thread for thread, demand_s in demands if demand_s >= 0.5 * most_s]
    cpus = set().union(*(parse_cpu_list(thread.allowed_cpus) for thread in leaders))
    quotas = find_quotas(run, {process.cpu_cgroup for process in processes}, edges[0], edges[-1])
    gpu_busy_s = least_gpu_busy_s(run, slicer)
    loss = _split_loss(run, slicer, threads, cpus, quotas, run_s, wait_s, accelerated)
    # Neighbours stop a pool's threads at different times, and each stop holds up all the others.
    at_barriers_s = np.minimum((any_waiting_s - wait_s).clip(min=0), run_s)
    at_barriers_s *= ratio(loss.contended, wait_s)
    loss = replace(loss, contended=loss.contended + at_barriers_s)
    engine_run_s = sum((slicer(thread.run_s) for thread in workers), np.zeros_like(busy_s))
    floors = [ratio(engine_run_s, quota.cpus_over_time.at(edges[:-1])) for quota in quotas]
    return Host(
        loss=loss
        if device_timed or gpu_busy_s is None
        else _while_gpu_idle(loss, gpu_busy_s, slicer),
        main_thread=main,
        cpus=cpus,
        run_s=run_s,
        wait_s=wait_s,
        quotas=quotas,
        quota_floor_s=np.max([np.zeros_like(busy_s), *floors], axis=0),
        uses_accelerator=accelerated,
        gpu_busy_s=gpu_busy_s,
    )


def _demand_s(thread: Thread, slicer: Slicer) -> Floats:
    return slicer(thread.run_s) + slicer(thread.wait_s)


def _pace_setters(threads: list[Thread], slicer: Slicer) -> tuple[Floats, Floats, Floats]:
    """Run and wait of the engine's slowest thread, and the time for which any of them waited."""
    none_waiting = np.ones_like(slicer.busy_s)
    most_s, wait_s = np.zeros_like(slicer.busy_s), np.zeros_like(slicer.busy_s)
    for thread in threads:
        most_s = np.maximum(most_s, _demand_s(thread, slicer))
    for thread in threads:
        working = _demand_s(thread, slicer) >= 0.5 * most_s
        waited_s = slicer(thread.wait_s) * working
        wait_s = np.maximum(wait_s, waited_s)
        none_waiting *= 1 - ratio(waited_s, np.maximum(most_s, slicer.busy_s))
    scale = np.minimum(ratio(slicer.busy_s, most_s), 1.0)
    return (most_s - wait_s) * scale, wait_s * scale, slicer.busy_s * (1 - none_waiting)


def _split_loss(
    run: Run,
    slicer: Slicer,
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
    server_s = server_s + recorder_run_s(run, slicer, cpus)
    busy_s, stolen_s = cpu_times_s(run, slicer, cpus)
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


def _while_gpu_idle(loss: HostLoss, gpu_busy_s: Floats, slicer: Slicer) -> HostLoss:
    """Host time that overlaps the GPU's work costs nothing."""
    kept = slicer.share(slicer.busy_s - gpu_busy_s, loss.total())
    return HostLoss(*(part * kept for part in vars(loss).values()))
