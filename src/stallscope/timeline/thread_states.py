"""When the server's threads were sampled stopped, or waiting for a page or a disk."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stallscope.run.reader import Run
from stallscope.run.tables import TICK_S, ThreadState
from stallscope.signals.series import Flags, Floats, Intervals, Total, row_times_s
from stallscope.signals.slicer import Slicer
from stallscope.timeline.state import State

# Some kernels inline the freezer's trap. A thread stopped there by a signal is in state T or t.
_IN_FREEZER = re.compile(r"freez|refrigerator|^get_signal$")
_FOR_A_PAGE = re.compile(r"fault|swap|reclaim|shrink|over_high|congestion")
# A driver's lock is an uninterruptible sleep too, so `wchan` must name I/O.
_FOR_A_DISK = re.compile(
    r"folio|page|io_sched|io_wait|_dio|bio|blk|rq_qos|wbt|buffer|jbd2|ext4|xfs|xlog|btrfs|nfs|rpc"
    r"|fuse|request_wait|balance_dirty|wait_for_completion_io"
)
_NEARBY_S = 0.4
# Sampling may have caught only this small a part of a wait that is there.
_SAMPLING_TOLERANCE = 3.0


@dataclass(frozen=True)
class ThreadSamples:
    """For each kind, its rows of `thread_states`, and the time that they stand for."""

    rows: dict[State, Flags]
    seconds: dict[State, Total]

    def attribute(self, slicer: Slicer, lost_s: Floats) -> dict[State, Floats]:
        """Splits lost time by the states that were sampled near it. The rest is unexplained."""
        shares = {
            kind: slicer.share(total.per_slice(slicer.edges), lost_s, _SAMPLING_TOLERANCE)
            for kind, total in self.seconds.items()
        }
        fits = 1 / np.maximum(np.sum(list(shares.values()), axis=0), 1)
        named = {kind: lost_s * share * fits for kind, share in shares.items()}
        return named | {State.UNEXPLAINED: (lost_s - sum(named.values())).clip(min=0)}


def read_thread_samples(run: Run, hot_tids: Collection[int]) -> ThreadSamples:
    """Any stopped thread counts. Waits count only in threads that the others wait for."""
    times_s = row_times_s(run, ThreadState)
    state, wchan = run.column(ThreadState, "state"), run.column(ThreadState, "wchan")
    paused = paused_rows(run)
    blocked = (state == "D") & ~paused & np.isin(run.column(ThreadState, "tid"), list(hot_tids))

    def grew(*columns: str) -> Flags:
        total = thread_total(run, hot_tids, *columns)
        return np.asarray(total.between(times_s - _NEARBY_S, times_s + _NEARBY_S) > 0)

    for_page = _matches(wchan, _FOR_A_PAGE)
    # `wchan` is hidden from other users, and the thread may have woken before it was read.
    for_disk = _matches(wchan, _FOR_A_DISK) | ((wchan == "") & grew("read_bytes", "written_bytes"))
    faulting = grew("major_faults") & (for_disk | (wchan == ""))
    paging = blocked & (for_page | faulting)
    rows = {
        State.PAUSED: paused,
        State.PAGING: paging,
        State.STORAGE: blocked & for_disk & ~paging,
    }
    return ThreadSamples(rows, {kind: _covered(times_s[chosen]) for kind, chosen in rows.items()})


def time_stopped(run: Run) -> Total:
    """The time for which any thread was seen stopped or frozen."""
    return _covered(row_times_s(run, ThreadState)[paused_rows(run)])


def thread_total(run: Run, tids: Collection[int], *columns: str) -> Total:
    """The growth of counters in `thread_states`, summed over these threads."""
    times_s = row_times_s(run, ThreadState)
    values = np.sum([run.column(ThreadState, column).clip(min=0) for column in columns], axis=0)
    tid = run.column(ThreadState, "tid")
    rows = np.flatnonzero(np.isin(tid, list(tids)))
    rows = rows[np.argsort(tid[rows], kind="stable")]
    between, grown = Intervals(times_s[rows[:-1]], times_s[rows[1:]]), np.diff(values[rows])
    moved = (np.diff(tid[rows]) == 0) & (grown > 0) & (between.length_s > 0)
    return between.where(moved).level(grown[moved] / between.length_s[moved]).integral()


def frozen_rows(run: Run) -> Flags:
    trapped = _matches(run.column(ThreadState, "wchan"), _IN_FREEZER) & ~_stopped_rows(run)
    return np.asarray(trapped | run.column(ThreadState, "frozen"))


def _stopped_rows(run: Run) -> Flags:
    return np.isin(run.column(ThreadState, "state"), ["T", "t"])


def paused_rows(run: Run) -> Flags:
    return _stopped_rows(run) | frozen_rows(run)


def _covered(times_s: Floats) -> Total:
    return Intervals(times_s - TICK_S / 2, times_s + TICK_S / 2).covered()


def _matches(texts: NDArray[np.object_], pattern: re.Pattern[str]) -> Flags:
    found = [text for text in set(texts.tolist()) if pattern.search(text)]
    return np.isin(texts, found) if found else np.zeros(len(texts), bool)
