"""Reads one file of the PyTorch profiler."""

from stallscope.errors import InputError
from stallscope.run.trace_tables import TracedDevice, TracedProcess, TraceFile
from stallscope.traces.naming import rank_in
from stallscope.traces.pytorch.metadata import Metadata, read_metadata
from stallscope.traces.pytorch.rows import RowMaker
from stallscope.traces.pytorch.stream import EventStream
from stallscope.traces.source import NoTraceError, Source
from stallscope.traces.store import Reading, Store

# Kineto begins with a few events for each device and thread, not this many.
_MAX_FOREIGN_EVENTS = 100_000


def read_pytorch(source: Source, store: Store) -> Reading:
    stream, rows = EventStream(source), RowMaker(store)
    events = 0
    for block in stream:
        rows.add(block)
        events += len(block)
        if not rows.categories and events + stream.skipped > _MAX_FOREIGN_EVENTS:
            break
    skipped = stream.skipped + rows.skipped
    if not rows.categories and b'"schemaVersion"' not in stream.metadata:
        raise NoTraceError(
            source.path,
            "is JSON with no event of the PyTorch profiler; "
            "give the file that `export_chrome_trace` wrote",
        )
    if skipped and not rows.kept:
        raise InputError(
            f"none of the {skipped:,} events of {source.path} has a name, and a time and a "
            "duration in microseconds; record it again"
        )
    metadata = read_metadata(stream.metadata)
    with_stacks = "python_function" in rows.categories
    file = TraceFile(
        source.name, "pytorch", source.size_bytes, stream.cut_short, skipped, with_stacks
    )
    return Reading(file, _processes(source.name, rows, metadata), metadata.base_ns)


def _processes(file_name: str, rows: RowMaker, metadata: Metadata) -> tuple[TracedProcess, ...]:
    rank, world_size = metadata.distributed.rank, metadata.distributed.world_size
    if rank is None or not 0 <= rank < 2**31:
        rank = rank_in(file_name)
    return tuple(
        TracedProcess(
            file=0,
            rank=rank_in(label) if label else rank,
            world_size=world_size,
            devices=tuple(
                metadata.devices.get(index, TracedDevice(index))
                for index in sorted(rows.devices[pid])
            ),
        )
        for pid, label in enumerate(rows.labels or [""])
    )
