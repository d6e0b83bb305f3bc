"""When a host waited for its device, and for which operation."""

import re
from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Flags, Floats, Intervals, Ints
from stallscope.timeline.trace.events import Codes, Process
from stallscope.timeline.trace.names import Call

# The clocks of host and device agree to about this.
_SKEW_S = 5e-6
_SHORTEST_WAIT_S = 25e-6
# A launch that takes this long, with this much queued before it, waited for room in the queue.
_LONG_LAUNCH_S = 100e-6
_BACKLOG_S = 1e-3
_STAGED = re.compile("Pageable")


@dataclass(frozen=True)
class Waits(Intervals):
    """Calls that may block. `awaited` is the operation that had to end first, or -1.

    From `start_s` on, no other thread of the process did anything either.
    """

    call: Ints
    awaited: Codes
    is_copy: Flags
    # Otherwise it is a launch that found the queue full.
    synchronises: Flags
    # When the awaited operation ended, or `start_s` if that is later.
    ready_s: Floats

    @property
    def blocked(self) -> Flags:
        return self.ready_s > self.start_s


def find_waits(process: Process) -> Waits:
    operations, calls, kind = process.operations, process.calls, process.call_kind
    copied = _blocking_copies(process)
    synchronises = (copied >= 0) | (kind == Call.SYNCHRONISE) | (kind == Call.EVENT_WAIT)
    call = np.flatnonzero(synchronises | _found_queue_full(process))
    end_s, by_end = calls.end_s[call], np.argsort(operations.end_s)
    last = np.searchsorted(operations.end_s[by_end], end_s + _SKEW_S) - 1
    awaited = np.where(copied[call] >= 0, copied[call], np.append(by_end, -1)[last])
    done_s = np.append(operations.end_s, -np.inf)[awaited]
    begin_s = blocked_since(process, calls.thread[call], calls.start_s[call], end_s)
    # An event that was already done may be of any earlier step, whatever ends during the call.
    passed = (kind[call] == Call.EVENT_WAIT) & (done_s < begin_s + _SHORTEST_WAIT_S)
    awaited[passed], done_s[passed] = -1, -np.inf
    ready_s = np.clip(done_s, begin_s, end_s)
    return Waits(begin_s, end_s, call, awaited, copied[call] >= 0, synchronises[call], ready_s)


def launch_times_s(process: Process, waits: Waits) -> Floats:
    """For each call, when it gave the device its work. NaN if it gave none."""
    calls, first_s = process.calls, _first_starts_s(process)
    issue_s = np.where(np.isfinite(first_s), np.clip(first_s, calls.start_s, calls.end_s), np.nan)
    copies = waits.call[waits.is_copy]
    issue_s[copies] = calls.start_s[copies]
    return issue_s


def _first_starts_s(process: Process) -> Floats:
    first_s = np.full(len(process.calls) + 1, np.inf)
    np.minimum.at(first_s, process.operations.call, process.operations.start_s)
    return first_s[:-1]


def _found_queue_full(process: Process) -> Flags:
    calls, first_s = process.calls, _first_starts_s(process)
    behind = np.isfinite(first_s) & (first_s - calls.end_s > _BACKLOG_S)
    slow = calls.length_s > _LONG_LAUNCH_S
    return np.asarray(slow & behind & (process.call_kind != Call.GRAPH_LAUNCH))


def blocked_since(process: Process, thread: Codes, start_s: Floats, end_s: Floats) -> Floats:
    """A waiting thread blocks its process only once the other threads are idle too."""
    begin_s = start_s.copy()
    for spans in (process.calls, process.operators):
        # The first of each run of one thread's spans comes just after another thread's span.
        changes = np.flatnonzero(np.diff(spans.thread, prepend=-1))
        if not len(changes):
            continue
        last = np.searchsorted(spans.start_s, end_s) - 1
        own = spans.thread[last] == thread
        last = np.where(own, changes[np.searchsorted(changes, last, side="right") - 1] - 1, last)
        ended_s = np.where(last >= 0, spans.end_s[last], -np.inf)
        begin_s = np.where(spans.start_s[last] < end_s, np.clip(ended_s, begin_s, end_s), begin_s)
    return begin_s


def _blocking_copies(process: Process) -> Codes:
    """For each call, the copy that it waited for, or -1. Pageable memory makes any copy block."""
    operations, calls = process.operations, process.calls
    staged = np.array([bool(_STAGED.search(name[:80])) for name in operations.names], bool)
    may_block = process.launched_by(Call.BLOCKING_COPY)
    may_block |= process.launched_by(Call.COPY) & staged[operations.name]
    chosen = np.flatnonzero(may_block)
    chosen = chosen[operations.start_s[chosen] < calls.end_s[operations.call[chosen]]]
    copied = np.full(len(calls), -1, np.int32)
    copied[operations.call[chosen]] = chosen
    return copied
