"""The collectives, sends and receives of one process, on its device or on its host."""

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_reader import TraceRun
from stallscope.run.trace_tables import Message
from stallscope.signals.series import Floats, Intervals, Ints, next_time_s
from stallscope.timeline.trace.events import Codes, Process, Spans, look_up
from stallscope.timeline.trace.names import Call, Family, short_name

_ON_HOST = re.compile(r"^(gloo|mpi):")


class Pattern(IntEnum):
    # No rank finishes before all have arrived.
    ALL = 0
    # A broadcast, reduce, gather or scatter: the others wait for the root by design.
    ROOTED = 1
    SEND = 2
    RECEIVE = 3


@dataclass(frozen=True)
class CommOps(Intervals):
    """In the order of their starts. Those of different ranks belong together only under one `key`.

    `operation` is the kernel, or -1 on the host. A size that is not known is -1.
    """

    key: NDArray[np.object_]
    pattern: Codes
    operation: Ints
    thread: Codes
    size_bytes: Ints
    group_size: Ints


def find_comm_ops(run: TraceRun, process: Process) -> CommOps:
    operations, spans = process.operations, process.annotations.named(_ON_HOST)
    kernels = np.flatnonzero(operations.are(Family.COLLECTIVE))
    rows = np.flatnonzero(run.column(Message, "pid") == process.pid)
    stated_ns = run.column(Message, "start_ns")[rows]
    message = np.append(rows, -1)[
        np.concatenate(
            [
                look_up(run.column(Kernel, "start_ns")[operations.row[kernels]], stated_ns),
                look_up(_whole_ns(spans.start_s), _whole_ns(process.seconds(stated_ns))),
            ]
        )
    ]
    short = {code: short_name(operations.names[code]) for code in set(operations.name[kernels])}
    names = [short[code] for code in operations.name[kernels]]
    names += [spans.names[code] for code in spans.name]
    what, group = (_texts(run, column, message) for column in ("operation", "group"))
    patterns = {name: _pattern(name) for name in {*names, *what}}
    arrived_s, left_s = _without_staging(process, spans)
    start_s = np.concatenate([operations.start_s[kernels], arrived_s])
    order = np.argsort(start_s, kind="stable")
    return CommOps(
        key=np.array([f"{what[i] or names[i]}\n{group[i]}" for i in order], object),
        pattern=np.array([patterns[what[i] or names[i]] for i in order], np.int8),
        operation=np.concatenate([kernels, np.full(len(spans), -1)])[order],
        thread=np.concatenate([np.full(len(kernels), -1), spans.thread])[order],
        size_bytes=np.append(run.column(Message, "size_bytes"), -1)[message[order]],
        group_size=np.append(run.column(Message, "group_size"), -1)[message[order]],
        start_s=start_s[order],
        end_s=np.concatenate([operations.end_s[kernels], left_s])[order],
    )


def _whole_ns(times_s: Floats) -> Ints:
    return np.rint(times_s * 1e9).astype(np.int64)


def _texts(run: TraceRun, column: str, message: Ints) -> list[str]:
    codes, names = run.names(Message, column)
    return [names[codes[row]] if row >= 0 else "" for row in message]


def _pattern(name: str) -> Pattern:
    word = re.sub(r"[^a-z]", "", name.lower())
    if ("send" in word) != ("recv" in word):
        return Pattern.SEND if "send" in word else Pattern.RECEIVE
    if re.search(r"all|reducescatter|barrier|crossdevice|sendrecv|generic", word):
        return Pattern.ALL
    return Pattern.ROOTED if re.search("broadcast|reduce|gather|scatter", word) else Pattern.ALL


def _without_staging(process: Process, spans: Spans) -> tuple[Floats, Floats]:
    """With a GPU's tensor, gloo first waits for its copy to the host, and ends by copying back."""
    calls, arrived_s, left_s = process.calls, spans.start_s.copy(), spans.end_s.copy()
    for thread in np.unique(spans.thread):
        ours, mine, kind = calls.thread == thread, spans.thread == thread, process.call_kind
        start_s, end_s = arrived_s[mine], left_s[mine]
        drained_s = next_time_s(calls.end_s[ours & (kind == Call.SYNCHRONISE)], start_s)
        arrived_s[mine] = start_s = np.where(drained_s < end_s, drained_s, start_s)
        copied_s = next_time_s(calls.start_s[ours & (kind == Call.COPY)], start_s)
        left_s[mine] = np.minimum(copied_s, end_s)
    return arrived_s, left_s
