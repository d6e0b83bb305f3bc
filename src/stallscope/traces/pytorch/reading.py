"""Reads one file of the PyTorch profiler."""

import re
from pathlib import Path

from stallscope.errors import InputError
from stallscope.run.trace_tables import HostSpan, SpanKind, TracedDevice, TracedProcess, TraceFile
from stallscope.traces.naming import rank_of_file
from stallscope.traces.pytorch.metadata import Metadata, read_metadata
from stallscope.traces.pytorch.rows import RowMaker
from stallscope.traces.pytorch.stream import EventStream
from stallscope.traces.pytorch.threads import same_threads
from stallscope.traces.source import TRUNCATED_AT_START, NoTraceError, Source
from stallscope.traces.store import FileInfo, Store

# Kineto begins with a few events for each device and thread, not this many.
_MAX_FOREIGN_EVENTS = 100_000
_FOREIGN = (
    "is JSON with no event of `torch.profiler`; give the file that its `export_chrome_trace` wrote"
)
_AXIS = re.compile(r"([TP]P)(\d{1,4})")


def read_pytorch(source: Source, store: Store) -> FileInfo:
    stream, rows = EventStream(source), RowMaker(store)
    _read_events(source.path, stream, rows)
    skipped = stream.skipped + rows.skipped
    if skipped and not rows.kept:
        raise InputError(
            f"no event of {source.path} has a name, and a time and a duration in microseconds "
            f"that are plausible ({skipped:,} were skipped); record it again"
        )
    metadata = read_metadata(stream.metadata)
    with_stacks = "python_function" in rows.categories
    file = TraceFile(
        source.name, "pytorch", source.size_bytes, stream.cut_short, skipped, with_stacks
    )
    aliases = same_threads(
        rows.threads[SpanKind.CALL],
        rows.threads[SpanKind.OPERATOR],
        lambda: store.of_this_file(HostSpan),
    )
    return FileInfo(file, _processes(source.path, rows, metadata), metadata.base_ns, aliases)


def _read_events(path: Path, stream: EventStream, rows: RowMaker) -> None:
    events = 0
    for block in stream:
        rows.add(block)
        events += len(block)
        if not rows.categories and events + stream.skipped > _MAX_FOREIGN_EVENTS:
            raise NoTraceError(path, _FOREIGN)
    if not rows.categories and b'"schemaVersion"' not in stream.metadata:
        raise NoTraceError(
            path, TRUNCATED_AT_START if stream.cut_short and not events else _FOREIGN
        )


def _processes(path: Path, rows: RowMaker, metadata: Metadata) -> tuple[TracedProcess, ...]:
    labels = list(rows.labels) or [""]
    rank, world_size = metadata.distributed.rank, metadata.distributed.world_size
    if rank is None or not 0 <= rank < 2**31:
        rank = rank_of_file(path)
    devices: list[list[TracedDevice]] = [[] for _ in labels]
    for pid, index in sorted(rows.devices):
        devices[pid].append(metadata.devices.get(index, TracedDevice(index)))
    ranks = _merged_ranks(labels) if any(labels) else [rank]
    return tuple(
        TracedProcess(0, rank, world_size, tuple(used))
        for rank, used in zip(ranks, devices, strict=True)
    )


def _merged_ranks(labels: list[str]) -> list[int | None]:
    """SGLang numbers the tensor ranks within each stage of a pipeline."""
    coordinates = [{axis: int(at) for axis, at in _AXIS.findall(label)} for label in labels]
    width = 1 + max(at_axes.get("TP", 0) for at_axes in coordinates)
    return [
        at_axes.get("PP", 0) * width + at_axes["TP"] if "TP" in at_axes else None
        for at_axes in coordinates
    ]
