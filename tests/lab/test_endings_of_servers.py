"""What the lab starts ends with the process that started it, and its faults are undone."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from needs import require
from stallscope.lab import cgroups
from stallscope.lab.processes import child
from support import wait_until

# One child stays in the group with no environment, and one leaves both the group and its parent.
TREE = "env -i sleep 600 & a=$!; b=$(setsid sleep 600 >&- & echo $!); echo $$ $a $b >pids; wait"
LAB = f"""
import sys, time
from contextlib import ExitStack
from stallscope.lab import cgroups
from stallscope.lab.processes import child
with child(["sh", "-c", {TREE!r}]) as server, ExitStack() as faults:
    exec(sys.stdin.readline())
    print(flush=True)
    time.sleep(600)
"""
FAULTS = {
    "cpu": "faults.enter_context(cgroups.quota(server.pid, 0.5, on_parent=True))(True)",
    "unified": "faults.enter_context(cgroups.freezer(server.pid))(True)",
    "memory": "faults.enter_context(cgroups.memory_limit(server.pid, 2**28))",
}


def started_tree():
    pids = wait_until(lambda: Path("pids").exists() and Path("pids").read_text().split())
    return [psutil.Process(int(pid)) for pid in pids]


def ended(processes):
    return not any(p.is_running() and p.status() != "zombie" for p in processes)


@pytest.fixture
def lab():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LAB], **pipes, bufsize=0, process_group=0) as lab:
        yield lab
        lab.kill()


def inject(lab, fault):
    lab.stdin.write(f"{fault}\n".encode())
    assert lab.stdout.readline() == b"\n"


def test_the_whole_tree_ends_with_its_block():
    with child(["sh", "-c", TREE]):
        tree = started_tree()
    assert ended(tree)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_whole_tree_ends_with_its_parent(lab, number):
    tree = started_tree()
    inject(lab, "pass")
    os.killpg(lab.pid, number)
    wait_until(lambda: ended(tree))


@pytest.mark.parametrize("controller", FAULTS)
def test_no_cgroup_is_left(lab, controller):
    require(f"{controller}-cgroup")
    tree = started_tree()
    inject(lab, FAULTS[controller])
    cgroup = Path(cgroups._cgroup_of(tree[0].pid, controller).directory)
    (top,) = (d for d in (cgroup, cgroup.parent) if d.name.startswith("stallscope-lab-"))
    lab.terminate()
    wait_until(lambda: ended(tree) and not top.exists())
