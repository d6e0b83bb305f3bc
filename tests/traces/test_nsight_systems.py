import gzip
import sqlite3
from contextlib import closing

import pytest

from stallscope.errors import InputError
from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_tables import GRAPH_PREFIX, HostSpan, SpanKind, TracedDevice

FIRST, SECOND = (1 << 48 | pid << 24 for pid in (100, 200))
WORK = "start, end, deviceId, streamId, correlationId, globalPid"
EXPORT = {
    "StringIds(id, value)": [(1, "gemm<8>"), (2, "cudaGraphLaunch_v10000"), (3, "decode")],
    "TARGET_INFO_SESSION_START_TIME(utcEpochNs)": [(1000,)],
    "TARGET_INFO_GPU(id, name, computeMajor, computeMinor, memoryBandwidth)": [
        (0, "A100", 8, 0, 2 * 10**12),
        (1, "H100", 9, 0, 3 * 10**12),
    ],
    "TARGET_INFO_CUDA_DEVICE(gpuId, cudaId, pid)": [(1, 0, 200)],
    f"CUPTI_ACTIVITY_KIND_KERNEL({WORK}, demangledName)": [
        (10, 20, 0, 7, 1, FIRST, 1),
        (30, 29, 0, 7, 2, FIRST, 1),
        ("?", None, 0, 7, 3, FIRST, 1),
    ],
    f"CUPTI_ACTIVITY_KIND_MEMCPY({WORK}, bytes, copyKind, srcKind, dstKind)": [
        (20, 25, 0, 7, None, FIRST, 64, 1, 0, 2)
    ],
    f"CUPTI_ACTIVITY_KIND_MEMSET({WORK}, bytes, memKind)": [(25, 26, 0, 7, 4, FIRST, 4, 2)],
    f"CUPTI_ACTIVITY_KIND_GRAPH_TRACE({WORK}, graphId)": [(40, 90, 0, 7, 1, SECOND, 5)],
    "CUPTI_ACTIVITY_KIND_RUNTIME(start, end, globalTid, correlationId, nameId)": [
        (31, 35, SECOND + 200, 1, 2)
    ],
    "NVTX_EVENTS(start, end, globalTid, text, textId)": [
        (30, 36, SECOND + 200, None, 3),
        (1, 2, FIRST + 100, "aten::mm, seq = 4, op_id = 9", None),
        (5, None, FIRST + 100, "a mark", None),
    ],
}


def export(path, tables):
    with closing(sqlite3.connect(path)) as database, database:
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table}")
            database.executemany(
                f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows
            )
    return path


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_export_of_two_processes(tmp_path, imported, saved, pack):
    run = imported(saved(pack(export(tmp_path / "plain", EXPORT).read_bytes()), "a #1?.sqlite"))
    assert run.rows(Kernel) == [
        Kernel(0, "gemm<8>", 0, 7, 1, 1010, 1020),
        Kernel(0, "Memcpy HtoD (Pageable -> Device)", 0, 7, -1, 1020, 1025, 64),
        Kernel(0, "Memset (Device)", 0, 7, 4, 1025, 1026, 4),
        Kernel(1, f"{GRAPH_PREFIX}5", 0, 7, 1, 1040, 1090, 0),
    ]
    assert run.rows(HostSpan) == [
        HostSpan(1, 0, SpanKind.CALL, "cudaGraphLaunch", 1031, 1035, 1),
        HostSpan(1, 0, SpanKind.ANNOTATION, "decode", 1030, 1036),
        HostSpan(0, 1, SpanKind.ANNOTATION, "aten::mm", 1001, 1002),
    ]
    assert [process.devices for process in run.manifest.processes] == [
        (TracedDevice(0, "A100", "8.0", bytes_per_s=2e12),),
        (TracedDevice(0, "H100", "9.0", bytes_per_s=3e12),),
    ]
    assert run.manifest.files[0].skipped_events == 2
    assert all(file.suffix in (".arrows", ".json") for file in (tmp_path / "run0").iterdir())


def test_optional_tables_and_columns_may_be_missing(tmp_path, imported):
    tables = {
        "StringIds(id, value)": [(1, "gemm")],
        "CUPTI_ACTIVITY_KIND_KERNEL(start, end, shortName)": [(1, 2, 1)],
        "CUPTI_ACTIVITY_KIND_RUNTIME(start, end, globalTid, nameId)": [(0, 1, FIRST, 9)],
    }
    run = imported(export(tmp_path / "rank3.sqlite", tables))
    assert run.rows(Kernel) == [Kernel(0, "gemm", 0, 0, -1, 1, 2)]
    assert [process.rank for process in run.manifest.processes] == [3]


def test_another_database_and_a_cut_one_are_named(tmp_path, imported, saved):
    with pytest.raises(InputError, match="no export of Nsight Systems"):
        imported(export(tmp_path / "other.db", {"users(name)": [("a",)]}))
    whole = export(tmp_path / "whole", EXPORT).read_bytes()
    with pytest.raises(InputError, match="cut off or damaged"):
        imported(saved(whole[: len(whole) // 2]))
