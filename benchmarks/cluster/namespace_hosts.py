"""Hosts made of namespaces, each with a name, an address and a clock of its own, and Ray on them.

They reach each other through a bridge, and nothing else: no route leads out.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from stallscope.errors import ServerError
from stallscope.lab.processes import child
from stallscope.launch.cleanup import temporary_folder
from stallscope.launch.log import log_tail

RAY_PORT = 6379

_PROGRAMS = ("ip", "unshare", "nsenter")
_START_S = 120.0
# Recent versions of Ray admit only those who have the cluster's token.
_RAY_TOKEN = secrets.token_hex(32)


@dataclass(frozen=True)
class LabHost:
    """Its monotonic clock is `ahead_s` of the machine's. `pid` holds its namespaces."""

    name: str
    address: str
    ahead_s: int
    pid: int

    def command(self, *words: object) -> list[str]:
        entering = ("nsenter", f"--target={self.pid}", "--net", "--uts", "--time", "--no-fork")
        return [*entering, "env", f"RAY_AUTH_TOKEN={_RAY_TOKEN}", *map(str, words)]

    def run(self, *words: object) -> None:
        subprocess.run(self.command(*words), check=True, capture_output=True)

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Packets to and from it vanish, while it still reaches itself."""
        self.run("ip", "link", "set", "eth0", "down")
        try:
            yield
        finally:
            self.run("ip", "link", "set", "eth0", "up")


def can_make_hosts() -> bool:
    if not all(map(shutil.which, _PROGRAMS)):
        return False
    trial = ["unshare", "--net", "--uts", "--time", "ip", "link", "add", "type", "veth"]
    return subprocess.run(trial, check=False, capture_output=True).returncode == 0


@contextmanager
def lab_hosts(ahead_s: Sequence[int]) -> Iterator[list[LabHost]]:
    """One for each clock."""
    with ExitStack() as stack:
        switch = stack.enter_context(_host("switch", "", 0))
        switch.run("ip", "link", "add", "bridge0", "up", "type", "bridge")
        hosts = []
        for number, ahead in enumerate(ahead_s, 1):
            host = stack.enter_context(_host(f"host{number}", f"10.77.0.{number}", ahead))
            peer = ("peer", "name", "eth0", "netns", host.pid)
            switch.run(
                "ip", "link", "add", host.name, "up", "master", "bridge0", "type", "veth", *peer
            )
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")
            hosts.append(host)
        yield hosts


@contextmanager
def ray_cluster(hosts: Sequence[LabHost], *flags: str) -> Iterator[str]:
    """Yields its address. The first host is the head, and every node gets the `flags`."""
    ray, head = Path(sys.executable).with_name("ray"), f"{hosts[0].address}:{RAY_PORT}"
    with ExitStack() as stack:
        # The paths of its sockets must stay short.
        folder = stack.enter_context(temporary_folder(Path("/tmp")))
        leading = (
            "--head",
            f"--port={RAY_PORT}",
            "--include-dashboard=false",
            f"--temp-dir={folder}",
        )
        for host in hosts:
            role = leading if host is hosts[0] else (f"--address={head}",)
            own: tuple[str, ...] = (
                f"--node-ip-address={host.address}",
                f"--object-store-memory={2**27}",
            )
            own += ("--include-log-monitor=false",)
            command = host.command(
                ray, "start", "--block", "--disable-usage-stats", *role, *own, *flags
            )
            log = stack.enter_context(tempfile.TemporaryFile())
            environment = {"PYTHONUNBUFFERED": "1", "RAY_USAGE_STATS_ENABLED": "0"}
            process = stack.enter_context(child(command, log=log, environment=environment))

            def started(log_file: int = log.fileno()) -> bool:
                return b"Ray runtime started" in os.pread(log_file, 2**16, 0)

            if not wait_for(started, process):
                raise ServerError(f"Ray did not start on {host.name}:\n{log_tail(log)}")
        yield head


def wait_for(ready: Callable[[], bool], process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline:
        if ready():
            return True
        time.sleep(0.05)
    return False


@contextmanager
def _host(name: str, address: str, ahead_s: int) -> Iterator[LabHost]:
    spaces = ("--net", "--uts", "--time", f"--monotonic={ahead_s}", "--fork", "--kill-child")
    with child(["unshare", *spaces, "sleep", "infinity"]) as holder:
        children = Path(f"/proc/{holder.pid}/task/{holder.pid}/children")
        if not wait_for(lambda: bool(children.read_text()), holder):
            raise ServerError("cannot make namespaces; that needs root and Linux 5.6")
        host = LabHost(name, address, ahead_s, int(children.read_text()))
        host.run("ip", "link", "set", "lo", "up")
        host.run("hostname", name)
        yield host
