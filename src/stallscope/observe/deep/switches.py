"""Each context switch of an engine's thread: who preempted it, or which system call blocked."""

import os
import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from stallscope.observe import files
from stallscope.observe.deep import perf
from stallscope.observe.poller import Poller
from stallscope.run.clock import now_ns
from stallscope.run.deep_tables import OffCpu
from stallscope.run.tables import Emit

SWITCHES_SIGNAL = "scheduler switches and blocking system calls"

_RING_BYTES = 2**20
_OUT, _PREEMPTED = 1 << 13, 1 << 14
# Rings are read one after the other, so the newest records of some may not have been read yet.
_SETTLED_NS = 20_000_000
_CHAIN_WITHIN_NS = 1_000_000
_SWITCHES = perf.Event(
    perf.SOFTWARE,
    perf.DUMMY,
    perf.SAMPLE_TID | perf.SAMPLE_TIME,
    perf.SWITCH_RECORDS | perf.SAMPLE_ID_ALL,
)
# The kernel's stack at a switch names the call, and costs nothing in calls that do not block.
_CHAINS = perf.Event(
    perf.SOFTWARE,
    perf.CONTEXT_SWITCHES,
    perf.SAMPLE_TIME | perf.SAMPLE_CALLCHAIN,
    perf.EXCLUDE_CALLCHAIN_USER,
)
_ENTRY = re.compile(r"(?:__(?:x64|arm64|do|se)_sys|ksys|do_sys)_(\w+)|do_(futex|epoll_wait|select)")
_OTHER_ENTRIES = {"handle_mm_fault": "page fault", "do_signal_stop": "stop signal"}


class Switch(NamedTuple):
    time_ns: int
    tid: int
    flags: int
    other_pid: int


def find_switches(data: bytes, pid: int) -> Iterator[Switch]:
    """Those of a process's main thread. A CPU has too many others' to read them one by one.

    The words of a record are its header, the other task, this task and the time.
    """
    words = np.frombuffer(data, np.uint64)
    for at in np.flatnonzero(words[2:-1] == (pid << 32 | pid)).tolist():
        header, other, _, time_ns = words[at : at + 4].tolist()
        if header & 0xFFFF_0000_FFFF_FFFF == 32 << 48 | perf.RECORD_SWITCH_CPU_WIDE:
            yield Switch(time_ns, pid, header >> 32 & 0xFFFF, other & 0x7FFF_FFFF)


class KernelSymbols:
    def __init__(self, listing: str) -> None:
        found = re.findall(r"^([0-9a-f]+) [tTwW] (\w+)", listing, re.MULTILINE)
        self._symbols = sorted((int(address, 16), name) for address, name in found)

    @cached_property
    def _addresses(self) -> list[int]:
        return [address for address, _ in self._symbols]

    def entry_of(self, chain: tuple[int, ...]) -> str:
        """How the thread came into the kernel. Empty if the kernel hides its addresses."""
        if self._symbols and self._addresses[-1]:
            for address in reversed(chain):
                name = self._symbols[bisect_right(self._addresses, address - 1) - 1][1]
                if entry := _ENTRY.fullmatch(name):
                    return entry[1] or entry[2]
                if name in _OTHER_ENTRIES:
                    return _OTHER_ENTRIES[name]
        return ""


class Switches(Poller):
    every_s = 0.1

    def __init__(self, pids: list[int]) -> None:
        super().__init__()
        self._pids = pids
        self._cpus: list[perf.Ring] = []
        self._threads: dict[int, perf.Ring] = {}
        self._unsettled: list[Switch] = []
        self._left: dict[int, Switch] = {}
        self._chains: dict[int, list[tuple[int, str]]] = {pid: [] for pid in pids}
        self._name_of = cache(files.process_name)

    def open(self) -> bool:
        try:
            for cpu in set().union(*map(os.sched_getaffinity, self._pids)):
                self._cpus.append(perf.Ring(_RING_BYTES, cpu=cpu))
                self._cpus[-1].add(_SWITCHES)
            for pid in self._pids:
                self._threads[pid] = perf.Ring(_RING_BYTES, tid=pid)
                self._threads[pid].add(_CHAINS)
        except OSError as error:
            self.note_missing(SWITCHES_SIGNAL, *perf.explain_error(error))
            self._detach()
            return False
        self._entry_of = cache(KernelSymbols(files.read_all("/proc/kallsyms")).entry_of)
        return True

    def poll(self, emit: Emit, settled_ns: int = _SETTLED_NS) -> None:
        until_ns = now_ns() - settled_ns
        for ring in self._cpus:
            data = ring.take()
            self._unsettled += (s for pid in self._pids for s in find_switches(data, pid))
        for pid, ring in self._threads.items():
            self._chains[pid] += self._read_chains(ring.take())
        self._unsettled.sort()
        settled = bisect_left(self._unsettled, until_ns, key=lambda switch: switch.time_ns)
        for switch in self._unsettled[:settled]:
            if switch.flags & _OUT:
                self._left[switch.tid] = switch
            elif left := self._left.pop(switch.tid, None):
                emit(self._describe(left, switch.time_ns))
        del self._unsettled[:settled]
        for pid, chains in self._chains.items():
            needed_ns = self._left[pid].time_ns if pid in self._left else until_ns
            del chains[: bisect_left(chains, (needed_ns - _CHAIN_WITHIN_NS, ""))]

    def close(self, emit: Emit) -> None:
        self.poll(emit, settled_ns=0)
        self._detach()

    def _read_chains(self, data: bytes) -> Iterator[tuple[int, str]]:
        for kind, at in perf.records(data):
            if kind == perf.RECORD_SAMPLE:
                time_ns, depth = struct.unpack_from("<QQ", data, at)
                # The first word only says that the kernel's frames follow.
                yield time_ns, self._entry_of(struct.unpack_from(f"<{depth}Q", data, at + 16)[1:])

    def _describe(self, left: Switch, end_ns: int) -> OffCpu:
        preempted, chains = bool(left.flags & _PREEMPTED), self._chains[left.tid]
        at = bisect_left(chains, (left.time_ns + 1, "")) - 1
        own_chain = not preempted and at >= 0 and left.time_ns - chains[at][0] < _CHAIN_WITHIN_NS
        name = self._name_of(left.other_pid) if preempted and left.other_pid else ""
        blocked_in = chains[at][1] if own_chain else ""
        return OffCpu(left.tid, left.time_ns, end_ns, preempted, left.other_pid, name, blocked_in)

    def _detach(self) -> None:
        for ring in (*self._cpus, *self._threads.values()):
            ring.close()
