"""The run of `history`: each replica's signals over time, as a monitoring system kept them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stallscope.errors import InputError
from stallscope.run.documents import replace_file
from stallscope.run.manifest import FORMAT_VERSION, MANIFEST_FILE, FileChecksum
from stallscope.run.schema import numbers_of
from stallscope.run.stored import read_batches, read_manifest, reading
from stallscope.run.writer import creating_run
from stallscope.units import LAST_UNIX_S

HISTORY_COMMAND = "history"
SCRAPES_FILE = "scrapes.arrows"
# 1 at the first reading after a restart; and the seconds for which scrapes failed before a reading.
RESTARTED, DOWN_S = "restarted", "down_s"

UnixTime = Annotated[float, msgspec.Meta(ge=0, le=LAST_UNIX_S)]
_TIME = "time_s"


class HostSignal(StrEnum):
    """Means since the reading before. What a counter gave is per second."""

    CPU_USED = "container_cpus"
    CPU_LIMIT = "container_cpu_limit"
    CPU_WAITING = "container_cpu_pressure"
    PERIODS = "container_periods"
    THROTTLED_PERIODS = "container_throttled_periods"
    THROTTLED = "container_throttled"
    MAJOR_FAULTS = "container_major_faults"
    NODE_CPUS = "node_cpus"
    NODE_BUSY = "node_busy_cpus"
    NODE_STOLEN = "node_stolen_cpus"
    NODE_WAITING = "node_cpu_pressure"
    NODE_MAJOR_FAULTS = "node_major_faults"
    # Of the busy GPU with the lowest clock, or 0 if all are idle; and of the hottest.
    GPU_CLOCK = "gpu_clock_mhz"
    GPU_TEMPERATURE = "gpu_temperature_c"


class Fact(msgspec.Struct, frozen=True):
    """A version or a setting, and when the replica was first seen with it."""

    time_s: UnixTime
    name: str
    value: str
    is_version: bool = False


class Replica(msgspec.Struct, frozen=True, kw_only=True):
    """Those of one `group` serve the same traffic."""

    name: str
    engine: str
    model: str = ""
    group: str = ""
    host: str = ""
    facts: tuple[Fact, ...] = ()


class HistoryManifest(msgspec.Struct, frozen=True, kw_only=True):
    """Readings before `start_s` only show what is normal. Gauges are means over a step, if that
    is longer than `scrape_s`."""

    format_version: int = FORMAT_VERSION
    command: str = HISTORY_COMMAND
    versions: dict[str, str] = {}
    url: str = ""
    files: tuple[str, ...] = ()
    start_s: UnixTime
    end_s: UnixTime
    step_s: Annotated[float, msgspec.Meta(ge=1e-3, le=1e9)]
    scrape_s: Annotated[float, msgspec.Meta(ge=1e-3, le=1e9)]
    replicas: tuple[Replica, ...] = ()
    warnings: tuple[str, ...] = ()
    written: FileChecksum = FileChecksum()


@dataclass(frozen=True)
class Scrapes:
    """One replica's readings. A counter's column has its gain since the reading before.

    A column is NaN where it was not read, and missing if it never was.
    """

    time_s: NDArray[np.float64]
    columns: dict[str, NDArray[np.float32]]

    def column(self, name: str) -> NDArray[np.float64]:
        return self.columns.get(name, np.nan * self.time_s).astype(float)


@dataclass(frozen=True)
class HistoryRun:
    """A damaged run has fewer `scrapes` than replicas."""

    manifest: HistoryManifest
    scrapes: Sequence[Scrapes]


def write_history(path: Path, run: HistoryRun) -> None:
    names = sorted({name for own in run.scrapes for name in own.columns})
    schema = pa.schema([(_TIME, pa.float64()), *((name, pa.float32()) for name in names)])
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, schema, options=options) as stream:
        for own in run.scrapes:
            missing = np.full(len(own.time_s), np.nan, np.float32)
            columns = [_array(own.columns.get(name, missing)) for name in names]
            stream.write_batch(pa.record_batch([_array(own.time_s), *columns], schema=schema))
    content = sink.getvalue()
    written = FileChecksum(len(content), zlib.crc32(content))
    with creating_run(path), (path / SCRAPES_FILE).open("xb") as file:
        file.write(content)
        file.flush()
        replace_file(
            path / MANIFEST_FILE,
            msgspec.structs.replace(run.manifest, written=written),
            pretty=True,
        )


def read_history(path: Path) -> HistoryRun:
    manifest = read_manifest(path, HistoryManifest)
    with reading(path):
        batches, _ = read_batches(path / SCRAPES_FILE, manifest.written, may_grow=False)
        scrapes = [_scrapes(path, batch) for batch in batches][: len(manifest.replicas)]
    if not scrapes:
        raise InputError(f"{path / SCRAPES_FILE} is missing or damaged; read the history again")
    return HistoryRun(manifest, scrapes)


def _scrapes(path: Path, batch: pa.RecordBatch) -> Scrapes:
    kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
    time_s = numbers_of(batch[_TIME]) if kinds.get(_TIME) == pa.float64() else np.zeros(0)
    if len(time_s) < 2 or not (np.diff(time_s, prepend=0, append=LAST_UNIX_S) > 0).all():
        raise InputError(f"{path / SCRAPES_FILE} is not a table of scrapes")
    columns = {name: numbers_of(batch[name]) for name in kinds if kinds[name] == pa.float32()}
    return Scrapes(time_s, {name: own for name, own in columns.items() if not np.isnan(own).all()})


def _array(values: NDArray[np.float32] | NDArray[np.float64]) -> pa.Array:
    """`pa.array` would import pandas."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
