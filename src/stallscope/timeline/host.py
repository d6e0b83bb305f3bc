"""What the host took from the engine in each slice of the timeline."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import Role
from stallscope.signals.quotas import Quota, find_quotas
from stallscope.signals.series import Floats, ratio
from stallscope.signals.slicer import Slicer, cpu_times_s, least_gpu_busy_s, recorder_run_s
from stallscope.signals.threads import Thread, engine_processes, parse_cpu_list, read_threads
from stallscope.timeline.pool import OversubscribedPool, find_oversubscribed_pool
from stallscope.timeline.state import HOST_LOSSES, State
from stallscope.timeline.thread_states import ThreadSamples, read_thread_samples, thread_total

# Below this share of the requests' time on a CPU, the process is a proxy and not the engine.
_ENGINE_MIN_SHARE = 0.25
# CPU time is counted in ticks, so it may fall short of the waits that it caused.
_TICK_TOLERANCE = 1.25
_MOST_FAULT_CPU_S = 0.005


@dataclass(frozen=True)
class Host:
    """`run_s` and `wait_s` are those of the engine's busiest threads in each slice.

    `loss` has seconds for each of `HOST_LOSSES`, and no second is in two of them.
    """

    loss: dict[State, Floats]
    main_thread: Thread
    # Those that do at least half as much as the main one.
    hot_threads: list[Thread]
    samples: ThreadSamples
    cpus: set[int]
    run_s: Floats
    wait_s: Floats
    pool: OversubscribedPool | None
    quotas: list[Quota]
    # The least time that each slice's work can take under the quotas.
    quota_floor_s: Floats
    uses_accelerator: bool
    gpu_busy_s: Floats | None

    @property
    def lost_s(self) -> Floats:
        return np.asarray(np.sum(list(self.loss.values()), axis=0))

    def with_stalls(self, slicer: Slicer, stalled_s: Floats) -> dict[State, Floats]:
        """`loss`, and more that the engine's progress shows, named by its threads' states."""
        stalls = self.samples.attribute(slicer, stalled_s)
        return {kind: lost_s + stalls.get(kind, 0.0) for kind, lost_s in self.loss.items()}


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
    # A rank sleeps while it waits for the others, as any engine does for its device.
    may_sleep = accelerated or {process.role for process in processes} == {Role.WORKER}
    demands = [(t, float(slicer(t.demand_s).sum())) for t in threads if t.in_engine]
    if not demands:
        return None
    main, most_s = max(demands, key=lambda pair: pair[1])
    hot_threads = [thread for thread, demand_s in demands if demand_s >= 0.5 * most_s]
    samples = read_thread_samples(run, {thread.tid for thread in hot_threads})
    free_s = busy_s.sum() - sum(slicer(total).sum() for total in samples.seconds.values())
    if not may_sleep and sum(pair[1] for pair in demands) < _ENGINE_MIN_SHARE * free_s:
        return None
    workers = [thread for thread, demand_s in demands if demand_s >= 0.02 * most_s]
    run_s, wait_s, any_waiting_s = _slowest_thread_s(workers, slicer)
    cpus = set().union(*(parse_cpu_list(thread.allowed_cpus) for thread in hot_threads))
    quotas = find_quotas(run, {process.cpu_cgroup for process in processes}, edges[0], edges[-1])
    gpu_busy_s = least_gpu_busy_s(run, slicer)
    loss = dict.fromkeys(HOST_LOSSES, np.zeros_like(busy_s))
    loss |= _split_wait(run, slicer, threads, cpus, quotas, run_s, wait_s)
    asleep_s, stolen_s = (busy_s - run_s - wait_s).clip(min=0), cpu_times_s(run, slicer, cpus)[1]
    for kind, lost_s in _split_sleep(slicer, samples, asleep_s, stolen_s, may_sleep).items():
        loss[kind] = loss[kind] + lost_s
    faulting_s, issuing_s = _in_kernel_s(run, slicer, main, run_s, loss[State.STORAGE])
    loss[State.PAGING] = loss[State.PAGING] + faulting_s
    loss[State.STORAGE] = loss[State.STORAGE] + issuing_s
    working_s = run_s - faulting_s - issuing_s
    pool = None if accelerated else find_oversubscribed_pool(run, slicer, main, workers, cpus)
    if pool:
        # Waiting for the pool's other threads is the engine's work, but for what they waste.
        in_pool_s = np.minimum(
            loss[State.OWN_THREADS], (pool.run_s - run_s).clip(min=0) * _TICK_TOLERANCE
        )
        loss[State.OWN_THREADS] = loss[State.OWN_THREADS] - in_pool_s
        loss[State.OVERSUBSCRIBED] = (working_s + in_pool_s) * pool.wasted_share
        any_waiting_s = wait_s
    # Neighbours stop a pool's threads at different times, and each stop blocks all the others.
    at_barriers_s = np.minimum((any_waiting_s - wait_s).clip(min=0), working_s)
    loss[State.CPU_WAIT] = loss[State.CPU_WAIT] * (1 + ratio(at_barriers_s, wait_s))
    engine_run_s = sum((slicer(thread.run_s) for thread in workers), np.zeros_like(busy_s))
    floors = [ratio(engine_run_s, quota.cpus_over_time.at(edges[:-1])) for quota in quotas]
    if gpu_busy_s is not None and not device_timed:
        # Host time that overlaps the GPU's work costs nothing.
        kept = slicer.share(busy_s - gpu_busy_s, np.sum(list(loss.values()), axis=0))
        loss = {kind: lost_s * kept for kind, lost_s in loss.items()}
    return Host(
        loss=loss,
        main_thread=main,
        hot_threads=hot_threads,
        samples=samples,
        cpus=cpus,
        run_s=run_s,
        wait_s=wait_s,
        pool=pool,
        quotas=quotas,
        quota_floor_s=np.max([np.zeros_like(busy_s), *floors], axis=0),
        uses_accelerator=accelerated,
        gpu_busy_s=gpu_busy_s,
    )


def _slowest_thread_s(threads: list[Thread], slicer: Slicer) -> tuple[Floats, Floats, Floats]:
    """Run and wait of the engine's slowest thread, and the time for which any of them waited."""
    none_waiting = np.ones_like(slicer.busy_s)
    most_s, wait_s = np.zeros_like(slicer.busy_s), np.zeros_like(slicer.busy_s)
    for thread in threads:
        most_s = np.maximum(most_s, slicer(thread.demand_s))
    for thread in threads:
        working = slicer(thread.demand_s) >= 0.5 * most_s
        waited_s = slicer(thread.wait_s) * working
        wait_s = np.maximum(wait_s, waited_s)
        none_waiting *= 1 - ratio(waited_s, np.maximum(most_s, slicer.busy_s))
    scale = np.minimum(ratio(slicer.busy_s, most_s), 1.0)
    return (most_s - wait_s) * scale, wait_s * scale, slicer.busy_s * (1 - none_waiting)


def _split_wait(
    run: Run,
    slicer: Slicer,
    threads: list[Thread],
    cpus: set[int],
    quotas: list[Quota],
    run_s: Floats,
    wait_s: Floats,
) -> dict[State, Floats]:
    """Why the engine waited in the run queue."""
    nothing = np.zeros_like(wait_s)
    # The kernel counts throttled time as run-queue wait too; only the cgroup tells them apart.
    throttling_s = np.max([nothing, *(slicer(quota.throttled_s) for quota in quotas)], axis=0)
    throttled = wait_s * slicer.share(throttling_s, wait_s)
    queued_s = wait_s - throttled

    server_s = sum((slicer(thread.run_s) * _share_on(thread, cpus) for thread in threads), nothing)
    server_s = server_s + recorder_run_s(run, slicer, cpus)
    busy_s, _ = cpu_times_s(run, slicer, cpus)
    # A wait is contention only as far as another process really ran on those CPUs.
    contended = queued_s * slicer.share(busy_s - server_s, queued_s, _TICK_TOLERANCE).clip(min=0)
    left_s = queued_s - contended
    own_threads = left_s * slicer.share(server_s - run_s, left_s, _TICK_TOLERANCE).clip(min=0)
    return {
        State.THROTTLED: throttled,
        State.CPU_WAIT: contended,
        State.OWN_THREADS: own_threads,
        State.UNEXPLAINED: left_s - own_threads,
    }


def _split_sleep(
    slicer: Slicer, samples: ThreadSamples, asleep_s: Floats, stolen_s: Floats, may_sleep: bool
) -> dict[State, Floats]:
    """Why the engine slept although it had work."""
    if not may_sleep:
        stolen = asleep_s * slicer.share(stolen_s, asleep_s)
        return samples.attribute(slicer, asleep_s - stolen) | {State.STOLEN: stolen}
    # Its sleep is no loss in itself: only what was seen counts.
    named = {}
    for kind, total in samples.seconds.items():
        seen_s = total.per_slice(slicer.edges)
        brief = kind is not State.PAUSED
        named[kind] = (
            asleep_s * slicer.share(seen_s, asleep_s) if brief else seen_s.clip(0, asleep_s)
        )
        asleep_s = asleep_s - named[kind]
    return named


def _in_kernel_s(
    run: Run, slicer: Slicer, main: Thread, run_s: Floats, on_storage_s: Floats
) -> tuple[Floats, Floats]:
    """The CPU time of major faults, and of issuing I/O, which counts up to the wait for it."""
    faults, system_ns = (
        slicer(thread_total(run, {main.tid}, column)) for column in ("major_faults", "system_ns")
    )
    in_kernel_s = run_s * slicer.share(system_ns / NS_PER_S, run_s)
    faulting_s = in_kernel_s * slicer.share(faults * _MOST_FAULT_CPU_S, in_kernel_s)
    left_s = in_kernel_s - faulting_s
    return faulting_s, left_s * slicer.share(on_storage_s, left_s)


def _share_on(thread: Thread, cpus: set[int]) -> float:
    seen = thread.seen_on_cpus
    return float(np.isin(seen, list(cpus)).mean()) if len(seen) else 1.0
