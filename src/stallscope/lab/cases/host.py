"""Faults on the engine's host."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from stallscope.lab import cgroups, faults
from stallscope.lab.cases.loads import step_s, with_model
from stallscope.lab.cases.setup import LLAMA, PROBED, Kind, Setup, Target, Variants
from stallscope.lab.gpu_servers import LARGE
from stallscope.lab.page_cache import page_out, rows_per_s
from stallscope.lab.processes import spare_cpu
from stallscope.lab.timing import draw_timing, switched
from stallscope.load.background import Background
from stallscope.units import counted

_NEIGHBOURS = {"spinning": faults.SPINNING, "copying": faults.COPYING, "calling": faults.CALLING}


def neighbours(rng: Random, setup: Setup) -> Variants:
    count, doing = rng.choice([1, 1, 2, 3]), rng.choice(list(_NEIGHBOURS))
    timing = draw_timing(rng, setup.span_s)

    @contextmanager
    def inject(target: Target) -> Iterator[None]:
        with faults.busy_loops(spare_cpu(), count, _NEIGHBOURS[doing]) as pids:
            stop = faults.stopper(pids)
            with switched(lambda on: stop(not on), timing, target.began):
                yield

    return Variants(
        f"{counted(count, f'{doing} loop')} on its CPU {timing}", setup.with_fault(inject), setup
    )


def quota(rng: Random, setup: Setup) -> Variants:
    cpus, on_parent = round(rng.uniform(0.25, 0.65), 2), rng.random() < 0.3
    period_us, timing = rng.choice([50_000, 100_000, 250_000]), draw_timing(rng, setup.span_s)

    @contextmanager
    def inject(target: Target) -> Iterator[None]:
        limited = cgroups.quota(target.server.pid, cpus, on_parent=on_parent, period_us=period_us)
        with limited as switch, switched(switch, timing, target.began):
            yield

    how = f"{cpus} CPU in periods of {period_us // 1000} ms{' on the parent' * on_parent} {timing}"
    return Variants(how, setup.with_fault(inject), setup)


def stopped(rng: Random, setup: Setup) -> Variants:
    timing, whole = draw_timing(rng, setup.span_s, constant=False), rng.random() < 0.5

    @contextmanager
    def inject(target: Target) -> Iterator[None]:
        tree = cgroups.tree_of(target.server.pid)
        chosen = tree if whole else [max(tree, key=lambda process: process.memory_info().rss)]
        with switched(faults.stopper([process.pid for process in chosen]), timing, target.began):
            yield

    how = f"SIGSTOP to the {'whole server' if whole else 'engine'} {timing}"
    return Variants(how, setup.with_fault(inject), setup)


def frozen(rng: Random, setup: Setup) -> Variants:
    timing = draw_timing(rng, setup.span_s, constant=False)

    @contextmanager
    def inject(target: Target) -> Iterator[None]:
        with cgroups.freezer(target.server.pid) as switch, switched(switch, timing, target.began):
            yield

    return Variants(f"a frozen cgroup {timing}", setup.with_fault(inject), setup)


def too_many_threads(rng: Random, setup: Setup) -> Variants:
    threads = rng.randint(4, 10)
    return Variants(f"{threads} threads on one CPU", setup.with_server(threads=threads), setup)


def memory_limit(rng: Random, setup: Setup) -> Variants:
    share = rng.uniform(0.6, 0.9)

    @contextmanager
    def inject(target: Target) -> Iterator[None]:
        with cgroups.memory_limit(target.server.pid, round(share * target.model().stat().st_size)):
            page_out(target.server.pid, target.model())
            yield

    return Variants(f"room for {share:.0%} of the model", setup.with_fault(inject), setup)


def evictions(rng: Random, setup: Setup) -> Variants:
    every_s = rng.uniform(0.15, 0.4)

    def inject(target: Target) -> Background:
        async def evict() -> None:
            while True:
                page_out(target.server.pid, target.model())
                await asyncio.sleep(every_s)

        return Background(evict)

    return Variants(f"the model paged out every {every_s:.2f} s", setup.with_fault(inject), setup)


def cold_table(rng: Random, setup: Setup) -> Variants:
    setup = with_model(setup, LARGE)
    wait_s = rng.uniform(0.6, 1.2) * step_s(setup)

    def gathering(prefetch: str) -> Setup:
        return setup.with_fault(
            lambda at: faults.worker_fault(
                at.server, "gather_rows", *_rows(at, wait_s, "read"), prefetch
            )
        )

    how = f"{wait_s * 1000:.0f} ms of rows a step from a cold mapped table; fixed by prefetching"
    return Variants(how, gathering(""), gathering("prefetch"))


def disk_in_step(rng: Random, setup: Setup) -> Variants:
    how, wait_s = rng.choice(["read", "write"]), rng.uniform(0.6, 1.5) * step_s(setup)
    faulty = setup.with_fault(
        lambda at: faults.worker_fault(at.server, "use_disk", *_rows(at, wait_s, how), how)
    )
    return Variants(f"{wait_s * 1000:.0f} ms of synchronous {how}s a step", faulty, setup)


def _rows(target: Target, wait_s: float, how: str) -> tuple[Path, int]:
    return target.table(), math.ceil(wait_s * rows_per_s(target.table(), how))


KINDS = (
    Kind("neighbours", "cpu-contention", neighbours),
    Kind("quota", "cpu-quota", quota, needs=("a cpu cgroup",)),
    Kind("stopped", "process-paused", stopped),
    Kind("frozen", "process-paused", frozen, needs=("a freezer",)),
    Kind("threads", "thread-oversubscription", too_many_threads, (LLAMA,)),
    Kind("evictions", "page-faults", evictions, (LLAMA,), ("root",)),
    Kind("memory-limit", "page-faults", memory_limit, (LLAMA,), ("a v1 memory cgroup",)),
    Kind("cold-table", "page-faults", cold_table, PROBED),
    Kind("disk-in-step", "storage-latency", disk_in_step, PROBED),
)
