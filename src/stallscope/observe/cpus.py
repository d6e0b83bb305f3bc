"""How busy each CPU is, and which processes outside the server keep it so."""

import heapq
import os
import re
import time
from collections.abc import Callable

from stallscope.observe import files
from stallscope.observe.procstat import parse_stat, ticks_to_ns
from stallscope.observe.threads import Threads
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import now_ns
from stallscope.run.tables import CpuTime, Emit, Neighbour, RecorderTime

_CPU_LINE = re.compile(r"\ncpu(\d+) ([\d ]+)")
_NOTABLE_WAIT_NS = 50_000_000
_TOP_NEIGHBOURS = 16
# A scan reads every process of the host, so the next waits this many times its duration.
_BACKOFF_FACTOR = 300


def sample_cpu_times(workers_ns: Callable[[], int], emit: Emit) -> None:
    """`workers_ns` gives the CPU time of the recorder's other processes."""
    time_ns = now_ns()
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    emit(RecorderTime(time_ns, time.process_time_ns() + workers_ns(), allowed))
    for cpu, ticks in _CPU_LINE.findall(files.read("/proc/stat")):
        user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, ticks.split()[:8])
        busy = user + nice + system + irq + softirq
        emit(CpuTime(time_ns, int(cpu), ticks_to_ns(busy), ticks_to_ns(steal)))


class Neighbours:
    """Other processes' CPU time. It is scanned only while the server's threads wait for a CPU."""

    def __init__(self, tree: ProcessTree, threads: Threads) -> None:
        self._tree = tree
        self._threads = threads
        self._waited_ns = 0
        self._run_ticks: dict[int, int] = {}
        self._scanned_ns = 0
        self._next_scan_ns = 0

    def sample(self, emit: Emit) -> None:
        waited_ns = self._threads.waited_ns - self._waited_ns
        self._waited_ns += waited_ns
        if self._scanned_ns and (waited_ns < _NOTABLE_WAIT_NS or now_ns() < self._next_scan_ns):
            return
        started_ns = now_ns()
        stats = {
            pid: stat
            for pid in files.numbered_entries("/proc")
            if pid not in self._tree.members
            and (stat := parse_stat(files.read(f"/proc/{pid}/stat")))
        }
        if self._scanned_ns:
            used = {
                pid: stat.run_ticks - self._run_ticks.get(pid, 0) for pid, stat in stats.items()
            }
            for pid in heapq.nlargest(_TOP_NEIGHBOURS, used, key=used.__getitem__):
                if used[pid] > 0:
                    name, cpu, run_ns = stats[pid].name, stats[pid].cpu, ticks_to_ns(used[pid])
                    emit(Neighbour(self._scanned_ns, started_ns, pid, name, cpu, run_ns))
            self._next_scan_ns = started_ns + (now_ns() - started_ns) * _BACKOFF_FACTOR
        self._run_ticks = {pid: stat.run_ticks for pid, stat in stats.items()}
        self._scanned_ns = started_ns
