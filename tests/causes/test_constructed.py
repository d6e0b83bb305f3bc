"""Causes that need other hardware: constructed readings, added to a real healthy recording."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import asdict

from stallscope.diagnosis.load.analysis import Analysis
from stallscope.report.document import Text, walk
from stallscope.report.results.load import document
from stallscope.run.memory_tables import MemoryTraffic, NumaNode
from stallscope.run.reader import read_run
from stallscope.run.schema import arrow_schema
from stallscope.run.tables import Chunk, GpuLink
from support import causes, checked, unpack


@pytest.fixture
def healthy(tmp_path):
    return read_run(unpack("llama-healthy", tmp_path))


def diagnosed(run, rows):
    kind = type(rows[0])
    table = pa.Table.from_pylist([asdict(row) for row in rows], arrow_schema(kind))
    return checked(Analysis(replace(run, tables=run.tables | {kind: table}), "").diagnose())


def nodes(engine_cpus, other_cpus, local_bytes, remote_bytes):
    return [
        NumaNode(0, 0, engine_cpus, "10 21", local_bytes),
        NumaNode(0, 1, other_cpus, "21 10", remote_bytes),
    ]


def test_memory_on_the_other_socket_is_named_without_a_promise(healthy):
    (finding,) = diagnosed(healthy, nodes("0-1", "2-3", 10**8, 9 * 10**8)).findings
    assert (finding.cause, finding.predicted_speedup_low) == ("numa-remote", 1)
    assert "90%" in finding.evidence and "numactl" in finding.advice
    assert 1.3 < finding.predicted_speedup < 1 + 0.9 * 1.1


def test_memory_that_is_mostly_near_is_ruled_out(healthy):
    diagnosis = diagnosed(healthy, nodes("0-1", "2-3", 19 * 10**8, 10**8))
    assert not diagnosis.findings
    assert "numa-remote" in [item.cause for item in diagnosis.ruled_out]


def test_a_broken_table_of_distances_is_not_used(healthy):
    assert not diagnosed(
        healthy, [NumaNode(0, 0, "0-1", "10", 1), NumaNode(0, 1, "2", "x", 9)]
    ).findings


def traffic(run, crowded_from_ns):
    times_ns = np.arange(run.manifest.started_ns, run.column(Chunk, "time_ns").max(), 280_000_000)
    moved = np.cumsum(np.where(times_ns > crowded_from_ns, 20 * 10**9, 2 * 10**9))
    return [MemoryTraffic(*row) for row in zip(times_ns.tolist(), moved.tolist(), strict=True)]


def slowed_from(run, from_ns, factor):
    """Everything after that moment takes longer, and the engine is on its CPU throughout."""

    def stretched(table):
        for place, name in enumerate(table.column_names):
            values = table[name].to_numpy()
            if name in ("time_ns", "asked_ns", "scheduled_ns", "sent_ns", "end_ns"):
                later = values + ((values - from_ns).clip(min=0) * (factor - 1)).astype(np.int64)
                table = table.set_column(place, table.field(name), pa.array(later))
        if "server_decode_ns" in table.column_names:
            place, unknown = table.column_names.index("server_decode_ns"), [-1] * len(table)
            table = table.set_column(place, table.field(place), pa.array(unknown))
        return table

    kept = {"requests", "chunks", "outcomes", "metrics", "processes", "thread_states"}
    tables = {k: stretched(t) if k.table in kept else t.slice(0, 0) for k, t in run.tables.items()}
    (times,) = (kind for kind in run.tables if kind.table == "thread_times")
    table = stretched(run.tables[times])
    main = table["tid"].to_numpy() == table["pid"].to_numpy()
    table = table.filter(main)
    table = table.set_column(
        table.column_names.index("run_ns"), table.field("run_ns"), table["time_ns"]
    )
    return replace(run, tables=tables | {times: table})


def test_steps_that_slow_while_others_move_memory(healthy):
    middle_ns = int(np.quantile(healthy.column(Chunk, "time_ns"), 0.4))
    slowed = slowed_from(healthy, middle_ns, 1.6)
    (finding,) = diagnosed(slowed, traffic(slowed, middle_ns)).findings
    assert finding.cause == "host-memory-bandwidth"
    assert 1.15 < finding.predicted_speedup < 1.5
    assert not diagnosed(slowed, traffic(slowed, 0)).findings


def test_traffic_that_slows_nothing_is_no_finding(healthy):
    middle_ns = int(np.median(healthy.column(Chunk, "time_ns")))
    assert causes(diagnosed(healthy, traffic(healthy, middle_ns))) == []


def test_a_link_is_shown_at_its_best_under_load(tmp_path):
    run = read_run(unpack("h200-8b-healthy", tmp_path))
    during_ns = int(np.median(run.column(Chunk, "time_ns")))
    readings = [(0, 5, 16), (during_ns, 1, 8), (during_ns + 1, 4, 8)]
    diagnosis = diagnosed(run, [GpuLink(t, 0, g, w, 5, 16, -1, "1:SYS") for t, g, w in readings])
    lines = [block.text for block in walk(document(diagnosis)) if isinstance(block, Text)]
    assert "GPU 0: PCIe 4.0 x8 under load (it can do 5.0 x16), to the others 1:SYS." in lines
