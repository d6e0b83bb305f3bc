"""Reads an SQLite export of Nsight Systems."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stallscope.run.probe_tables import Kernel
from stallscope.run.tables import UNKNOWN
from stallscope.run.trace_tables import GRAPH_PREFIX, HostSpan, SpanKind, TracedProcess, TraceFile
from stallscope.run.trace_writer import Columns
from stallscope.traces.limits import MAX_DURATION_NS, MAX_PROCESSES, MAX_THREADS, MAX_TIME_NS
from stallscope.traces.lookup import Lookup, Numbering
from stallscope.traces.naming import call_name, rank_of_file
from stallscope.traces.nsight.database import Database, open_database
from stallscope.traces.nsight.devices import Devices
from stallscope.traces.source import NoTraceError, Source
from stallscope.traces.store import FileInfo, Store

_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
_MEMSETS = "CUPTI_ACTIVITY_KIND_MEMSET"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
_RANGES = "NVTX_EVENTS"
_SESSION = "TARGET_INFO_SESSION_START_TIME"
_ON_DEVICE = (_KERNELS, _COPIES, _MEMSETS, _GRAPHS)

# By `copyKind`, of which the last three are migrations of managed memory, and by `srcKind`.
_DIRECTIONS = "Unknown HtoD DtoH HtoA AtoH AtoA AtoD DtoA DtoD HtoH PtoP HtoD DtoH DtoD"
_MEMORIES = "Pageable,Pinned,Device,Array,Managed,Device Static,Managed Static"
# `emit_nvtx` numbers every range, which would make each name unique.
_SERIAL = re.compile(r", (?:seq|op_id|sizes|input_op_ids) = .*", re.DOTALL)
# A global id has a thread in its lowest 24 bits, and a process in the 24 above them.
_ID_BITS = 24
_SIZES = ("gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ")


def read_nsight_systems(source: Source, store: Store) -> FileInfo:
    with open_database(source, store.folder) as database:
        if "StringIds" not in database.tables:
            raise NoTraceError(
                source.path,
                "is an SQLite database, but no export of Nsight Systems; "
                "make one with `nsys export --type sqlite FILE.nsys-rep`",
            )
        export = _Export(database, store, source.on_share)
        export.add_device_work()
        export.add_spans(_CALLS, SpanKind.CALL, call_name, "nameId")
        export.add_spans(_RANGES, SpanKind.ANNOTATION, _range_name, "text", "textId")
        processes = export.processes(rank_of_file(source.path))
        starts_ns = database.rows(_SESSION, [database.number(_SESSION, "utcEpochNs", 0)])
    base_ns = next((start for (start,) in starts_ns if 0 <= start < MAX_TIME_NS), 0)
    file = TraceFile(source.name, "nsight-systems", source.size_bytes, False, export.skipped)
    return FileInfo(file, processes, base_ns)


class _Export:
    def __init__(self, database: Database, store: Store, on_share: Callable[[float], None]) -> None:
        self.skipped = 0
        self._on_share = on_share
        self._read_rows = 0
        self._all_rows = sum(map(database.count, (*_ON_DEVICE, _CALLS, _RANGES)))
        self._database = database
        self._store = store
        self._devices: defaultdict[int, set[int]] = defaultdict(set)
        self._processes = Numbering("processes", MAX_PROCESSES)
        # Calls could not be matched with kernels that name no process.
        has_pids = all(
            "globalPid" in database.columns(each) for each in database.tables & {*_ON_DEVICE}
        )
        self._pids = Lookup[int](
            lambda key: self._processes[str(key >> _ID_BITS if has_pids else 0)]
        )
        threads = Numbering("threads", MAX_THREADS)
        self._threads = Lookup[int](lambda key: threads[str(key)])

    def add_device_work(self) -> None:
        database, number = self._database, self._database.number
        kernel = database.first_of(_KERNELS, "demangledName", "shortName", "mangledName")
        self._add_work(_KERNELS, kernel, database.text, UNKNOWN)
        kinds = [number(_COPIES, column, UNKNOWN) for column in ("copyKind", "srcKind", "dstKind")]
        self._add_work(_COPIES, " || ' ' || ".join(kinds), _copy_name, 0)
        self._add_work(_MEMSETS, number(_MEMSETS, "memKind", UNKNOWN), _memset_name, 0)
        self._add_work(_GRAPHS, number(_GRAPHS, "graphId", 0), f"{GRAPH_PREFIX}{{}}".format, 0)

    def add_spans(
        self, table: str, kind: SpanKind, normalise: Callable[[str], str], *named: str
    ) -> None:
        database, names = self._database, self._store.names(HostSpan)
        codes = Lookup[Any](lambda key: names[normalise(database.text(key))])
        numbers = {"owner": ("globalTid", 0), "correlation": ("correlationId", UNKNOWN)}
        for columns in self._blocks(table, database.first_of(table, *named), codes, numbers):
            threads = self._threads.each(columns["owner"].tolist())
            self._store.add(HostSpan, len(threads), thread=threads, kind=kind, **columns)

    def processes(self, rank: int | None) -> tuple[TracedProcess, ...]:
        """The rank in a file's name is that of its one process that used a GPU."""
        devices = Devices(self._database)
        working = list(self._devices) or [0]
        return tuple(
            TracedProcess(
                file=0,
                rank=rank if working == [pid] else None,
                devices=tuple(
                    devices.describe(int(key) % 2**_ID_BITS, index)
                    for index in sorted(self._devices[pid])
                ),
            )
            for pid, key in enumerate(self._processes or ["0"])
        )

    def _add_work(
        self, table: str, key: str, spell: Callable[[Any], str], least_bytes: int
    ) -> None:
        names = self._store.names(Kernel)
        codes = Lookup[Any](lambda value: names[spell(value)])
        numbers = {
            "owner": ("globalPid", 0),
            "device": ("deviceId", 0),
            "stream": ("streamId", 0),
            "correlation": ("correlationId", UNKNOWN),
            "copied_bytes": ("bytes", least_bytes),
            **{size: (size, 0) for size in _SIZES},
        }
        for columns in self._blocks(table, key, codes, numbers):
            for pid, device in zip(
                columns["pid"].tolist(), columns["device"].tolist(), strict=True
            ):
                self._devices[pid].add(device)
            columns["copied_bytes"] = np.maximum(columns["copied_bytes"], least_bytes)
            threads = np.prod([columns.pop(size) for size in _SIZES], axis=0)
            columns["threads"] = np.where(threads > 0, threads, UNKNOWN)
            self._store.add(Kernel, len(columns["pid"]), **columns)

    def _blocks(
        self, table: str, key: str, codes: Lookup[Any], numbers: dict[str, tuple[str, int]]
    ) -> Iterator[Columns]:
        """`numbers` gives each further column's name in the export, and its default."""
        database = self._database
        start, end = database.first_of(table, "start"), database.first_of(table, "end")
        valid = (
            f"typeof({start}) = 'integer' AND typeof({end}) = 'integer' AND {key} IS NOT NULL "
            f"AND {start} BETWEEN {-MAX_TIME_NS} AND {MAX_TIME_NS} "
            f"AND {end} - {start} BETWEEN 0 AND {MAX_DURATION_NS}"
        )
        values = [valid, key, start, end, *(database.number(table, *n) for n in numbers.values())]
        # NVTX's marks and the names of its threads have no end.
        for block in database.blocks(
            table, values, f"{end} IS NOT NULL" if table == _RANGES else "1"
        ):
            rows = [row for row in block if row[0]]
            self.skipped += len(block) - len(rows)
            self._read_rows += len(block)
            self._on_share(self._read_rows / self._all_rows)
            if rows:
                _, keys, *rest = zip(*rows, strict=True)
                arrays = (np.fromiter(column, np.int64, len(rows)) for column in rest)
                columns: Columns = dict(zip(("start_ns", "end_ns", *numbers), arrays, strict=True))
                pids = self._pids.each(columns["owner"].tolist())
                yield columns | {"name": codes.each(keys), "pid": pids}


def _range_name(text: str) -> str:
    return _SERIAL.sub("", text)


def _memory(kind: int) -> str:
    return dict(enumerate(_MEMORIES.split(","))).get(kind, "Unknown")


def _copy_name(kinds: str) -> str:
    copy, source, target = map(int, kinds.split())
    direction = dict(enumerate(_DIRECTIONS.split())).get(copy, "Unknown")
    return f"Memcpy {direction} ({_memory(source)} -> {_memory(target)})"


def _memset_name(kind: int) -> str:
    return f"Memset ({_memory(kind)})"
