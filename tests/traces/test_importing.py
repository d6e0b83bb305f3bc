import gzip
import io
import json
import os
import tarfile
from pathlib import Path

import pytest

from stallscope.errors import InputError
from stallscope.run.probe_tables import Kernel
from stallscope.traces import source
from stallscope.traces.importing import import_traces, read_standalone


def tar():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("trace.json"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", b"", "is empty"),
        ("t.json.gz", gzip.compress(b" \n"), "is empty"),
        ("t.json.gz", gzip.compress(b"{}")[:5], "cut off before its first event"),
        ("t.json", b'{"schemaVersion": 1, "devi', "cut off before its first event"),
        ("t.json.gz", gzip.compress(b"{}")[:10] + b"\xff" * 9, "is damaged"),
        ("config.json", b'{"model_type": "llama"}', "without `traceEvents`"),
        ("prompts.json", b'[{"prompt": "hi"}, 2]', "no event of `torch.profiler`"),
        ("chrome.json", b'{"traceEvents": [{"cat": "v8"}]}', "no event of `torch.profiler`"),
        ("r.nsys-rep", b"\1\2", "nsys export --type sqlite"),
        ("r.qdstrm", b"\1\2", "QdstrmImporter"),
        ("renamed", b"NVR\0\2", "ncu --import"),
        ("t.pb", b"\n\x12\x08\x01", "Perfetto"),
        ("t.zip", b"PK\3\4", "unpack it"),
        ("t.tgz", tar(), "unpack it"),
        ("server.log", b"[INFO] started\n", "is not a trace"),
        ("weights", b"\x80\0\0\0", "is not a trace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_trace_is_named_and_leaves_nothing(
    tmp_path, saved, event, name, content, message
):
    paths = [saved([event()], "good.json"), saved(content, name)]
    with pytest.raises(InputError, match=message):
        import_traces(paths, tmp_path / "new" / "run")
    assert set(tmp_path.iterdir()) == set(paths)


def test_paths_that_give_no_file_are_named(tmp_path, imported, saved):
    os.mkfifo(tmp_path / "pipe")
    saved(b"", "reports/r.txt")
    saved(b"\1", "reports/r.nsys-rep")
    problems = {
        "absent": "does not exist",
        "pipe": "is a pipe",
        "reports": "(?s)no trace.*nsys export",
    }
    for name, message in problems.items():
        with pytest.raises(InputError, match=message):
            imported(tmp_path / name)


def test_a_folder_gives_each_trace_once_and_notes_the_rest(tmp_path, imported, saved, event):
    first = saved([event(name="a")], "job/dp0_tp0_rank2.json")
    saved(gzip.compress(json.dumps([event(name="b")]).encode()), "job/host/rank10/trace")
    saved([event(name="c")], "job/id-TP-1.trace.json")
    saved([event(name="c")], "job/merged-id.trace.json")
    saved("Name  Self CPU %\n", "job/profiler_out_0.txt")
    os.mkfifo(tmp_path / "job" / "pipe")
    (tmp_path / "link").symlink_to(first)
    run = imported(tmp_path / "job", first, tmp_path / "link")
    assert [(kernel.pid, kernel.name) for kernel in run.rows(Kernel)] == list(enumerate("abc"))
    assert [(each.file, each.rank) for each in run.manifest.processes] == [(0, 2), (1, 10), (2, 1)]
    assert [note.split()[0] for note in run.manifest.left_out] == [
        "merged-id.trace.json",
        "profiler_out_0.txt",
    ]


def test_progress_rises_to_the_size_of_the_files(tmp_path, saved, event):
    paths, calls = [saved([event()] * 9000, name) for name in "ab"], []
    import_traces(paths, tmp_path / "run", lambda *call: calls.append(call))
    total_bytes = sum(path.stat().st_size for path in paths)
    assert calls == sorted(calls)
    assert calls[0][0] < total_bytes / 2
    assert calls[-1] == (total_bytes, total_bytes)


def test_ctrl_c_leaves_a_given_directory_as_it_was(tmp_path, saved, event, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("stallscope.run.trace_writer.TraceWriter.write_manifest", interrupt)
    (out := tmp_path / "run").mkdir()
    with pytest.raises(KeyboardInterrupt):
        import_traces([saved([event()])], out)
    assert list(out.iterdir()) == []


def test_a_directory_in_use_is_left_alone(tmp_path, saved, event):
    trace = saved([event()])
    with pytest.raises(InputError, match="never overwritten"):
        import_traces([trace], tmp_path)
    assert list(tmp_path.iterdir()) == [trace]


def test_a_bomb_is_refused(imported, saved, monkeypatch):
    monkeypatch.setattr(source, "ANY_RATIO_BYTES", 2**20)
    with pytest.raises(InputError, match=r"decompresses to over.*decompress it first"):
        imported(saved(gzip.compress(b'{"traceEvents": [' + b" " * 2**23)))


def test_files_read_in_other_processes_give_the_same_run(saved, event, tmp_path):
    paths = [
        saved([event(name=f"k{n % (4 - rank)}", ts=10 * n) for n in range(9)], f"rank{rank}.json")
        for rank in range(3)
    ] + [Path(__file__).with_name("ncu-raw.csv")]

    def remote(wanted):
        return (None if path == paths[1] else read_standalone(path) for path in wanted)

    import_traces(paths, tmp_path / "here")
    import_traces(paths, tmp_path / "apart", remote=remote)
    here, apart = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("here", "apart")
    )
    assert here == apart
