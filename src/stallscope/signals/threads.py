"""The server's threads, and which of them do the engine's work."""

import re
from dataclasses import dataclass

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import Process, Role, ThreadState, ThreadTime
from stallscope.signals.series import Ints, Total, groups, row_times_s, settle_backwards

_MAX_CPUS = 8192


@dataclass(frozen=True)
class Thread:
    """`seen_on_cpus` is the CPU that it had last run on, at each sample."""

    pid: int
    tid: int
    name: str
    in_engine: bool
    allowed_cpus: str
    seen_on_cpus: Ints
    run_s: Total
    wait_s: Total

    @property
    def demand_s(self) -> Total:
        """Time on a CPU or in the run queue."""
        return Total(self.run_s.times, self.run_s.values + self.wait_s.values)


def engine_processes(run: Run) -> list[Process]:
    processes = run.rows(Process)
    return [row for row in processes if row.role in (Role.ENGINE, Role.WORKER)] or processes


def read_threads(run: Run) -> list[Thread]:
    engine_pids = {process.pid for process in engine_processes(run)}
    times_s = row_times_s(run, ThreadTime)
    run_s, wait_s = (run.column(ThreadTime, name) / NS_PER_S for name in ("run_ns", "wait_ns"))
    pids, cpus = run.column(ThreadTime, "pid"), run.column(ThreadState, "cpu")
    names, allowed = run.column(ThreadState, "name"), run.column(ThreadState, "allowed_cpus")
    states = groups(run.column(ThreadState, "tid"))
    threads = []
    for tid, rows in groups(run.column(ThreadTime, "tid")).items():
        if len(rows) < 2:
            continue
        described = states.get(tid, np.zeros(0, np.int64))
        ran, waited = np.diff(run_s[rows]).clip(min=0), np.diff(wait_s[rows]).clip(min=0)
        off_cpu = (np.diff(times_s[rows]) - ran).clip(min=0)
        threads.append(
            Thread(
                pid=int(pids[rows[0]]),
                tid=tid,
                name=str(names[described[-1]]) if len(described) else "",
                in_engine=int(pids[rows[0]]) in engine_pids,
                allowed_cpus=str(allowed[described[len(described) // 2]]) if len(described) else "",
                seen_on_cpus=cpus[described],
                run_s=Total.of_slices(times_s[rows], ran),
                wait_s=Total.of_slices(times_s[rows], settle_backwards(waited, off_cpu)),
            )
        )
    return threads


def parse_cpu_list(text: str) -> set[int]:
    """The kernel's list format, such as `0-3,8`."""
    ranges = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    return {
        cpu for low, high in ranges for cpu in range(int(low), min(int(high or low) + 1, _MAX_CPUS))
    }
