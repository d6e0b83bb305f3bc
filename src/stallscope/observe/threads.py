"""Run time, run-queue wait and state of every thread of the server."""

import re
from dataclasses import dataclass

from stallscope.observe import files
from stallscope.observe.procstat import parse_stat, ticks_to_ns
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.tables import UNKNOWN, Emit, ThreadState, ThreadTime

# Most of an engine's threads never wake. They are read once in a sweep, and their counters
# are cumulative, so only the timing of a sudden wake-up is coarser.
_SWEEP_EVERY = 10
_BUSY_SHARE = 0.02
_STAYS_BUSY_NS = 3 * NS_PER_S
_STATES_PER_SWEEP = 8
# A thread's state is read if it was runnable for less than this share of the last tick.
_AWAKE_SHARE = 0.95
_STATE_READS_PER_TICK = 8

_STATUS = re.compile(r"\n(Cpus_allowed_list|(?:non)?voluntary_ctxt_switches):\s*(\S+)")


def has_schedstat(pid: int) -> bool:
    return files.read(f"/proc/{pid}/schedstat").split()[:1] not in ([], ["0"])


@dataclass(slots=True)
class _Thread:
    pid: int
    tid: int
    read_ns: int
    run_ns: int = 0
    wait_ns: int = 0
    recorded: bool = False
    share: float = 0.0
    busy_until_ns: int = 0
    described_ns: int = 0
    described_run_ns: int = UNKNOWN
    major_faults: int = UNKNOWN


class Threads:
    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._threads: dict[int, _Thread] = {}
        self._busy: list[_Thread] = []
        self._samples = 0
        self._swept_ns = 0
        self.waited_ns = 0
        self.major_faults = 0

    def sample(self, emit: Emit) -> None:
        if self._samples % _SWEEP_EVERY == 0:
            self.sweep(emit)
        else:
            for thread in self._busy:
                self._read_times(thread, emit)
            if self._busy and self._samples % 3 == 0:
                self._describe(max(self._busy, key=lambda thread: thread.share), emit)
        self._sample_blocked(emit)
        self._samples += 1

    def sweep(self, emit: Emit) -> None:
        """Read every thread, new ones too."""
        self._threads = {
            tid: self._threads.get(tid) or _Thread(pid, tid, read_ns=self._swept_ns)
            for pid in self._tree.members
            for tid in files.numbered_entries(f"/proc/{pid}/task")
        }
        threads = self._threads.values()
        for thread in threads:
            self._read_times(thread, emit)
        self._swept_ns = now_ns()
        self._busy = [t for t in threads if t.tid == t.pid or t.busy_until_ns > self._swept_ns]
        self._busy.sort(key=lambda thread: -thread.run_ns)
        stale = [thread for thread in threads if thread.run_ns != thread.described_run_ns]
        stale.sort(key=lambda thread: (thread.described_ns, thread.busy_until_ns == 0))
        for thread in stale[:_STATES_PER_SWEEP] if self._samples else stale:
            self._describe(thread, emit)

    def _sample_blocked(self, emit: Emit) -> None:
        """A stopped thread moves no counter, so only its state shows it."""
        inactive = [thread for thread in self._busy if thread.share < _AWAKE_SHARE]
        # The threads of a frozen v2 cgroup look asleep.
        frozen = {pid for pid in {t.pid for t in inactive} if self._tree.is_frozen(pid)}
        for thread in inactive[:_STATE_READS_PER_TICK]:
            stat, wchan = stat_and_wchan = _read_stat_and_wchan(thread)
            state = stat.rpartition(")")[2][1:2]
            if state in ("T", "t", "D") or "freez" in wchan or thread.pid in frozen:
                thread.busy_until_ns = now_ns() + _STAYS_BUSY_NS
                self._describe(thread, emit, stat_and_wchan, thread.pid in frozen)

    def _describe(
        self,
        thread: _Thread,
        emit: Emit,
        stat_and_wchan: tuple[str, str] | None = None,
        frozen: bool = False,
    ) -> None:
        if (
            row := _read_state(
                thread.pid, thread.tid, frozen, *stat_and_wchan or _read_stat_and_wchan(thread)
            )
        ) is None:
            return
        if thread.major_faults != UNKNOWN:
            self.major_faults += row.major_faults - thread.major_faults
        thread.described_ns, thread.described_run_ns = row.time_ns, thread.run_ns
        thread.major_faults = row.major_faults
        emit(row)

    def _read_times(self, thread: _Thread, emit: Emit) -> None:
        fields = files.read(f"/proc/{thread.pid}/task/{thread.tid}/schedstat").split()
        if not fields:
            return
        time_ns, run_ns, wait_ns = now_ns(), int(fields[0]), int(fields[1])
        demand_ns = run_ns + wait_ns - thread.run_ns - thread.wait_ns
        if demand_ns:
            if thread.read_ns:
                self._note_demand(thread, time_ns, demand_ns, wait_ns - thread.wait_ns)
            if thread.read_ns and not thread.recorded:
                # Where the idle period ended, or the change would be spread over all of it.
                emit(
                    ThreadTime(
                        thread.read_ns, thread.pid, thread.tid, thread.run_ns, thread.wait_ns
                    )
                )
            emit(ThreadTime(time_ns, thread.pid, thread.tid, run_ns, wait_ns))
        else:
            thread.share /= 2
        thread.read_ns, thread.run_ns, thread.wait_ns = time_ns, run_ns, wait_ns
        thread.recorded = bool(demand_ns)

    def _note_demand(self, thread: _Thread, time_ns: int, demand_ns: int, wait_ns: int) -> None:
        thread.share = demand_ns / (time_ns - thread.read_ns)
        if thread.share > _BUSY_SHARE:
            thread.busy_until_ns = time_ns + _STAYS_BUSY_NS
            self.waited_ns += wait_ns


def _read_stat_and_wchan(thread: _Thread) -> tuple[str, str]:
    """Its `stat` and its `wchan`, in quick succession: a wait for a page is short."""
    task = f"/proc/{thread.pid}/task/{thread.tid}"
    return files.read(f"{task}/stat"), files.read(f"{task}/wchan")


def _read_state(pid: int, tid: int, frozen: bool, stat_text: str, wchan: str) -> ThreadState | None:
    task, stat = f"/proc/{pid}/task/{tid}", parse_stat(stat_text)
    if stat is None:
        return None
    status = dict(_STATUS.findall(files.read(f"{task}/status")))
    io = files.counters(files.read(f"{task}/io"))
    return ThreadState(
        now_ns(),
        pid,
        tid,
        stat.name,
        stat.state,
        wchan=wchan.removeprefix("0"),
        cpu=stat.cpu,
        allowed_cpus=status.get("Cpus_allowed_list", ""),
        voluntary_switches=int(status.get("voluntary_ctxt_switches", UNKNOWN)),
        involuntary_switches=int(status.get("nonvoluntary_ctxt_switches", UNKNOWN)),
        minor_faults=stat.minor_faults,
        major_faults=stat.major_faults,
        read_bytes=io.get("read_bytes", UNKNOWN),
        written_bytes=io.get("write_bytes", UNKNOWN),
        system_ns=ticks_to_ns(stat.system_ticks),
        frozen=frozen,
    )
