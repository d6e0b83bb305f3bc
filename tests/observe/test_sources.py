import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.engines.address import parse_address
from stallscope.lab.processes import child
from stallscope.observe import cgroups
from stallscope.observe.cgroup_mounts import CgroupMounts
from stallscope.observe.host import HostSampler
from stallscope.observe.listener import find_server
from stallscope.observe.procstat import parse_stat
from stallscope.observe.tree import ProcessTree
from stallscope.run.tables import Process, Role, ThreadState, ThreadTime


@given(st.text())
def test_any_process_name_survives(name):
    numbers = " ".join(map(str, range(4, 53)))
    stat = parse_stat(f"7 ({name}) R {numbers}\n")
    assert (stat.name, stat.state, stat.parent, stat.major_faults, stat.cpu) == (
        name,
        "R",
        4,
        12,
        39,
    )


def test_the_listening_process_is_found(mock):
    assert find_server(parse_address(mock.url), None) == os.getpid()


def test_v1_controllers_are_found_beside_a_unified_tree():
    mounts = CgroupMounts(
        "1 0 0:1 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
        "3 0 0:3 / /cg/uni\\040fied rw shared:1 - cgroup2 cgroup2 rw\n"
    )
    member = mounts.cgroups_of("3:cpuset:/x\n2:cpu,cpuacct:/a/b:c\n0::/u\n")
    assert [c.directory for c in member.cpu] == [
        "/cg/cpu,cpuacct/a/b:c",
        "/cg/cpu,cpuacct/a",
        "/cg/cpu,cpuacct",
    ]
    assert member.unified[0].directory == "/cg/uni fied/u"


def test_a_container_sees_only_its_own_part_of_the_tree():
    mounts = CgroupMounts("1 0 0:1 /pod/box /cg rw - cgroup2 cgroup2 rw\n")
    assert [c.directory for c in mounts.cgroups_of("0::/pod/box/in\n").cpu] == [
        "/cg/in",
        "/cg",
    ]
    assert mounts.cgroups_of("0::/pod/box/../other\n").cpu == ()


def test_v2_limits_are_read_from_every_ancestor(tmp_path):
    for path, limit, throttled_us in (("pod", "50000", 7), ("pod/box", "max", 0)):
        (directory := tmp_path / path).mkdir()
        (directory / "cpu.max").write_text(f"{limit} 100000\n")
        (directory / "cpu.stat").write_text(
            f"nr_periods 9\nnr_throttled 3\nthrottled_usec {throttled_us}\n"
        )
    member = CgroupMounts(f"1 0 0:1 / {tmp_path} rw - cgroup2 cgroup2 rw").cgroups_of("0::/pod/box")
    rows = []
    cgroups.CpuLimits(SimpleNamespace(members={1: member})).sample(rows.append)
    assert {(row.path, row.quota_us, row.throttled_ns) for row in rows} == {
        ("/pod", 50000, 7000),
        ("/pod/box", -1, 0),
    }


def test_a_child_is_sampled_in_its_role():
    engine = "open('/proc/self/comm', 'w').write('spinner')\nwhile True: pass"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {engine!r}])"
    rows = []
    with child([sys.executable, "-c", parent]) as server:
        while [p.name() for p in psutil.Process(server.pid).children()] != ["spinner"]:
            time.sleep(0.02)
        sampler = HostSampler(ProcessTree(server.pid, {"spin": Role.ENGINE}))
        sampler.start(rows.append)
        time.sleep(0.5)
        sampler.stop()
        roles = {row.role: row.pid for row in rows if isinstance(row, Process)}
        final_run_ns = int(Path(f"/proc/{roles['engine']}/schedstat").read_text().split()[0])
    assert roles["frontend"] == server.pid
    run_ns = [
        row.run_ns for row in rows if isinstance(row, ThreadTime) and row.tid == roles["engine"]
    ]
    assert run_ns == sorted(run_ns)
    assert run_ns[0] < run_ns[-1] <= final_run_ns
    assert "R" in {
        row.state for row in rows if isinstance(row, ThreadState) and row.name == "spinner"
    }


@pytest.mark.parametrize("text", ["", "1 (x) R 1 2"])
def test_a_vanished_process_has_no_stat(text):
    assert parse_stat(text) is None
