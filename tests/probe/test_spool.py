"""From the probe's buffers, through its files, into a recorder."""

import os
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stallscope.observe.probe_reader import Spool, find_spools
from stallscope.probe import segments
from stallscope.probe.collector import Collector
from stallscope.probe.flusher import Flusher
from stallscope.run.probe_tables import EngineSetting, Pause, ProbeNotice, Sequence, Step
from stallscope.run.spool import LOCK_FILE, ProbeCommand, encode_frame, take_frames

NUMBERS = st.integers(-(2**63), 2**63 - 1)
ROWS = st.builds(Sequence, NUMBERS, NUMBERS, st.text(), NUMBERS, NUMBERS, st.text())


class Counting(Collector):
    name = "counting"

    def attach(self):
        self.attached = True
        self.on_detach(lambda: setattr(self, "attached", False))

    def snapshot(self):
        return [EngineSetting(7, "slots", 4)]

    def note(self, number):
        self.buffer.append(Pause(7, "gc", "", number, number))


@pytest.fixture
def probe(tmp_path):
    flusher, collector = Flusher(tmp_path / "spool"), Counting()
    flusher.add(collector)
    (directory,) = (tmp_path / "spool").iterdir()
    return flusher, collector, Spool(1234, directory)


@given(st.lists(st.lists(ROWS, max_size=3)), st.integers(1, 50))
def test_frames_come_through_however_they_are_cut(frames, size):
    data, buffer, rows = b"".join(map(encode_frame, frames)), bytearray(), []
    for start in range(0, len(data), size):
        buffer += data[start : start + size]
        rows += take_frames(buffer)
    assert (rows, buffer) == ([row for frame in frames for row in frame], b"")


@given(st.binary(max_size=40))
@example(msgspec.msgpack.encode({"later_table": [1], Step.table: "no rows"}))
def test_other_bytes_give_no_rows(data):
    try:
        assert take_frames(bytearray(len(data).to_bytes(4, "little") + data)) == []
    except ValueError as error:
        assert "malformed" in str(error)


def test_a_recorder_gets_the_snapshot_and_later_rows_once_under_the_hosts_pid(probe):
    flusher, collector, spool = probe
    collector.note(1)
    spool.order(ProbeCommand())
    assert not spool.answered()
    flusher.flush()
    assert spool.answered()
    collector.note(2)
    spool.order(ProbeCommand())
    flusher.flush()
    assert spool.read() == [EngineSetting(1234, "slots", 4), Pause(1234, "gc", "", 2, 2)]
    assert spool.read() == []


def test_the_directory_stays_small_and_a_late_reader_is_told(probe, monkeypatch):
    flusher, collector, spool = probe
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    spool.order(ProbeCommand())
    for number in range(20):
        collector.note(number)
        flusher.flush()
    assert len(list(spool.directory.glob("*.frames"))) == segments.KEPT_SEGMENTS
    with pytest.raises(OSError, match="fell behind"):
        spool.read()
    collector.note(99)
    flusher.flush()
    assert spool.read()[-1].start_ns == 99


def test_an_order_switches_the_hooks(probe):
    flusher, collector, spool = probe
    for recording in (False, True):
        spool.order(ProbeCommand(recording=recording))
        flusher.flush()
        assert collector.attached is recording


def test_a_collector_that_fails_leaves_the_others_and_a_notice(probe, caplog):
    flusher, collector, spool = probe
    broken = Counting()
    broken.drain = lambda: 1 / 0
    flusher.add(broken)
    spool.order(ProbeCommand())
    for number in range(3):
        collector.note(number)
        flusher.flush()
    rows = spool.read()
    assert (collector.attached, broken.attached, len(caplog.records)) == (True, False, 1)
    assert [row.start_ns for row in rows if isinstance(row, Pause)] == [1, 2]
    (notice,) = [row for row in rows if isinstance(row, ProbeNotice)]
    assert "ZeroDivisionError" in notice.reason


def test_a_full_disk_switches_the_probe_off_with_one_message(probe, caplog):
    flusher, collector, spool = probe
    (spool.directory / "0.frames").symlink_to("/dev/full")
    for number in range(3):
        collector.note(number)
        flusher.flush()
    assert not collector.attached
    (message,) = caplog.messages
    assert "No space left" in message


def test_a_directory_that_cannot_be_made_attaches_nothing(tmp_path, caplog):
    (tmp_path / "file").touch()
    flusher, collector = Flusher(tmp_path / "file/spool"), Counting()
    flusher.add(collector)
    assert not hasattr(collector, "attached") and len(caplog.messages) == 1


def test_a_live_probe_is_found_and_a_dead_ones_files_are_cleared(probe, tmp_path):
    _, _, spool = probe
    (dead := tmp_path / "spool/stallscope-probe-dead").mkdir()
    for directory in (dead, spool.directory):
        (directory / LOCK_FILE).touch()
        os.utime(directory / LOCK_FILE, (time.time() - 3600,) * 2)
    Flusher(tmp_path / "spool")
    assert spool.directory.exists() and not dead.exists()
    assert spool.directory.name in [found.directory.name for found in find_spools([os.getpid()])]


@pytest.mark.parametrize("value", [None, "", "0"])
def test_without_its_variable_the_plugin_imports_nothing(value):
    script = (
        "import sys, stallscope.probe as p; p.register(); "
        "print(sorted(m for m in sys.modules if m.startswith(('stallscope', 'msgspec'))))"
    )
    environment = {} if value is None else {"STALLSCOPE_PROBE": value}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == "['stallscope', 'stallscope.probe']"


def test_a_vllm_that_loads_plugins_otherwise_gets_a_message_and_no_error(tmp_path):
    script = "import stallscope.probe as p; p.register(); print('serving')"
    environment = {"STALLSCOPE_PROBE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"serving\n")
    assert done.stderr.count(b"STALLSCOPE_PROBE: switched off") == 1
    assert not list(Path(tmp_path).iterdir())
