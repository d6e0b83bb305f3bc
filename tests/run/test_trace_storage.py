import json

import numpy as np
import pyarrow as pa
import pytest

from stallscope.errors import InputError
from stallscope.run.manifest import Ending
from stallscope.run.probe_tables import Kernel
from stallscope.run.reader import read_run
from stallscope.run.trace_reader import is_trace_run, read_trace_run
from stallscope.run.trace_tables import HostSpan, TracedProcess, TraceFile, TraceManifest
from stallscope.run.trace_writer import writing_trace_run
from stallscope.run.writer import RunWriter
from support import manifest

KERNELS = [Kernel(0, name, 0, 0, 0, 0, 0, 0, 0) for name in "baab"]


@pytest.fixture
def stored(tmp_path):
    zeros = {name: np.zeros(2, int) for name in Kernel.__struct_fields__}
    batches = [zeros | {"name": np.array(codes)} for codes in ([1, 0], [0, 1])]
    files, processes = (TraceFile("t", "pytorch", 1),), (TracedProcess(0),)
    with writing_trace_run(tmp_path / "run") as writer:
        writer.write_table(Kernel, batches, {"name": ["a", "b"]})
        writer.write_manifest(TraceManifest(versions={}, files=files, processes=processes))
    return tmp_path / "run"


def test_batches_come_back_as_columns_that_are_not_copied(stored):
    run = read_trace_run(stored)
    codes, names = run.names(Kernel, "name")
    assert (run.rows(Kernel), run.damaged) == (KERNELS, ())
    assert (codes.dtype, codes.tolist(), names) == (np.int32, [1, 0, 0, 1], ["a", "b"])
    assert np.shares_memory(run.column(Kernel, "end_ns"), run.column(Kernel, "end_ns"))
    assert (run.names(HostSpan, "name")[1], len(run.column(HostSpan, "kind"))) == ([], 0)
    assert pa.ipc.open_stream(stored / "kernels.arrows").read_all() == run.tables[Kernel]


@pytest.mark.parametrize("kernels", [[], KERNELS[:1], KERNELS])
def test_a_recorded_run_has_names_too(tmp_path, kernels):
    writer = RunWriter(tmp_path / "live", manifest())
    for kernel in kernels:
        writer.emit(kernel)
        writer.flush()
    writer.close(Ending.COMPLETE)
    codes, names = read_run(writer.path).names(Kernel, "name")
    assert [names[code] for code in codes] == [kernel.name for kernel in kernels]
    assert not is_trace_run(writer.path)


def test_a_trace_is_not_taken_for_a_recording(stored):
    assert is_trace_run(stored)
    assert not is_trace_run(stored / "absent")
    with pytest.raises(InputError, match="profiler's trace"):
        read_run(stored)


def test_a_cut_or_changed_table_is_damaged(stored):
    file = stored / "kernels.arrows"
    data, lengths = file.read_bytes(), set()
    for changed in [*(data[:size] for size in range(0, len(data), 9)), data[:-1] + b"x", data * 2]:
        file.write_bytes(changed)
        run = read_trace_run(stored)
        kept = run.rows(Kernel)
        assert (kept, run.damaged) == (KERNELS[: len(kept)], ("kernels",))
        lengths.add(len(kept))
    assert {0, 2} <= lengths


def test_a_table_both_cut_and_changed_never_gives_a_traceback(stored):
    file = stored / "kernels.arrows"
    data = file.read_bytes()[:-1]
    for place in range(0, len(data), 3):
        file.write_bytes(data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :])
        try:
            run = read_trace_run(stored)
        except InputError:
            continue
        assert run.damaged
        run.rows(Kernel)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"processes": []}, "kernels of a process"),
        ({"files": []}, "a process of a file"),
        ({"files": 3}, "not a stallscope manifest"),
    ],
)
def test_an_edited_manifest_is_named(stored, edit, message):
    file = stored / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(InputError, match=message):
        read_trace_run(stored)
