import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from needs import require
from stallscope import InputError
from stallscope.diagnosis.storage import judge_storage
from stallscope.observe import drive
from stallscope.observe.fio import FioError, parse_report
from stallscope.observe.residency import resident_pages
from stallscope.run.storage import FileReadings
from stallscope.workflows.storage import storage

MIB = 2**20


def half_cached(path, mib=8):
    require("drive")
    with path.open("wb") as file:
        file.write(os.urandom(mib * MIB))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), mib * MIB // 2, 0, os.POSIX_FADV_DONTNEED)
    return path


def report(iops=1000.0, wait_ns=1e6, submit_ns=0, longest_ns=5e6):
    ranks = {"50.000000": wait_ns, "99.000000": 2e6, "99.900000": 4e6}
    times = {"mean": wait_ns, "max": longest_ns, "percentile": ranks}
    read = {"total_ios": 100, "iops": iops, "clat_ns": times, "lat_ns": times}
    read["slat_ns"] = {"mean": submit_ns, "max": submit_ns}
    return json.dumps({"jobs": [{"error": 0, "read": read}]}).encode()


def judged(deep, share=0.1):
    reads = (parse_report(report(), 1), parse_report(deep, 64))
    sizes = {"size_bytes": 2**30, "tested_bytes": 2**30}
    return judge_storage(
        FileReadings(
            file="f",
            filesystem="ext4",
            resident_share=share,
            reached_device=True,
            reads=reads,
            **sizes,
        )
    )


@pytest.mark.needs("fio")
def test_neither_the_file_nor_its_pages_change_whatever_its_name(tmp_path):
    file = half_cached(tmp_path / "-a:b $pagesize ${HOME}\\\n.bin")
    pages, status = resident_pages(file), file.stat()
    result = storage(file, seconds=0.2)
    assert resident_pages(file) == pages
    assert (file.stat().st_mtime_ns, file.stat().st_size) == (status.st_mtime_ns, status.st_size)
    assert list(tmp_path.iterdir()) == [file]
    assert result.resident_share == sum(pages) / len(pages)
    assert [reads.depth for reads in result.reads] == [1, 64]
    for reads in result.reads:
        assert 0 < reads.depth_reached <= reads.depth
        assert 0 < reads.latency_ms.p50 <= reads.latency_ms.p99 <= reads.latency_ms.max


@pytest.mark.needs("fio")
def test_only_the_data_of_a_sparse_file_is_read(tmp_path):
    file = half_cached(tmp_path / "table")
    os.truncate(file, 2**30)
    result = storage(file, seconds=0.1)
    assert result.tested_bytes == 8 * MIB
    assert any("sparse" in warning for warning in result.warnings)


def test_a_file_of_holes_is_not_timed(tmp_path):
    (file := tmp_path / "holes").touch()
    os.truncate(file, 2**30)
    result = storage(file)
    assert (result.reads, result.prefetch, result.resident_share) == ((), None, 0)


def test_a_file_in_memory_is_not_timed():
    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as file:
        file.write(bytes(2 * MIB))
        result = storage(file.name)
    assert (result.reads, result.resident_share) == ((), 1)
    assert "tmpfs" in result.not_seen[0]


@pytest.mark.needs("fio")
def test_fio_is_not_run_where_direct_reads_fill_the_cache(tmp_path, monkeypatch):
    file = half_cached(tmp_path / "table")
    with file.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    monkeypatch.setattr(drive.os, "O_DIRECT", 0)
    result = storage(file)
    assert "through the page cache" in result.not_seen[0]
    assert sum(resident_pages(file)) <= 16


@pytest.mark.parametrize(
    ("script", "said"), [(None, "apt install fio"), ("echo no engine >&2; exit 1", "no engine")]
)
def test_without_a_working_fio_the_residency_is_still_given(tmp_path, monkeypatch, script, said):
    file = half_cached(tmp_path / "table")
    if script:
        (tmp_path / "fio").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "fio").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = storage(file)
    assert 0 < result.resident_share < 1
    assert said in result.not_seen[0]


@pytest.mark.parametrize(
    ("name", "seconds", "said"),
    [
        ("missing", 1, "No such file"),
        (".", 1, "not a regular file"),
        ("pipe", 1, "not a regular file"),
        ("empty", 1, "is empty"),
        ("empty", float("nan"), "--seconds"),
    ],
)
def test_bad_input(name, seconds, said):
    os.mkfifo("pipe")
    Path("empty").touch()
    with pytest.raises(InputError, match=said):
        storage(name, seconds=seconds)


def test_the_gain_is_that_of_the_deep_queue():
    result = judged(b"note: something\n" + report(iops=8000.0, wait_ns=7.9e6, longest_ns=2e7))
    assert result.prefetch.predicted_speedup == pytest.approx(8, rel=0.02)
    assert result.warnings == ()


def test_a_queue_that_stayed_shallow_and_a_long_read_are_warnings():
    result = judged(report(iops=1050.0, wait_ns=2e6, longest_ns=9e8))
    assert result.prefetch.advice is None
    assert "not reached: 2.1" in result.warnings[0]
    assert "900 ms" in result.warnings[1]


@given(st.integers(0, len(report())), st.binary(max_size=4))
def test_a_damaged_report_is_read_or_refused(place, noise):
    try:
        reads = parse_report(report()[:place] + noise + report()[place + 1 :], 64)
    except FioError:
        return
    assert reads.iops > 0
