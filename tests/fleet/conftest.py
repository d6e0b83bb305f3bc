"""Ray runs only on hosts made of namespaces, from which no route leads out."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from namespace_hosts import lab_hosts, ray_cluster
from replica_servers import serving

from needs import require
from support import COMMAND, conforming

AHEAD_S = (0, 100_000, 3_000_000)


@dataclass
class Testbed:
    hosts: list
    ray: str
    folder: Path

    @contextmanager
    def start(self, *arguments):
        command = self.hosts[0].command(*COMMAND, *arguments, "--ray", self.ray, "--json")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def result(self, process, command, status=0):
        out, err = process.communicate(timeout=180)
        assert process.returncode == status and "Traceback" not in err, err
        return conforming(json.loads(out), [command])

    def run(self, *arguments, status=0):
        with self.start(*arguments) as process:
            return self.result(process, arguments[0], status)

    def actors(self, kind, host=None):
        """Of this cluster alone."""
        spaces = {_network_of(own.pid) for own in ([host] if host else self.hosts)}
        named = (
            p for p in psutil.process_iter(["name"]) if p.info["name"].startswith(f"ray::{kind}")
        )
        return [process for process in named if _network_of(process.pid) in spaces]


def _network_of(pid):
    try:
        return Path(f"/proc/{pid}/ns/net").readlink()
    except OSError:
        return None


@pytest.fixture(scope="module")
def hosts():
    require("hosts")
    with lab_hosts(AHEAD_S) as made:
        yield made


@pytest.fixture(scope="module")
def testbed(hosts, tmp_path_factory):
    """Each node claims a GPU. What the actors write stays in the testbed's folder."""
    folder = tmp_path_factory.mktemp("ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(folder))
        with ray_cluster(hosts, "--num-cpus=1", "--num-gpus=1") as ray:
            yield Testbed(hosts, ray, folder)


@dataclass
class LoggingServer:
    url: str
    file: Path

    def requests(self):
        return self.file.read_text().splitlines() if self.file.exists() else []


@pytest.fixture
def server(hosts, tmp_path):
    head, notes = hosts[0], tmp_path / "notes.jsonl"
    script = Path(__file__).with_name("logging_server.py")
    with serving(head, [sys.executable, script, head.address, "8000", notes], 8000):
        yield LoggingServer(f"http://{head.address}:8000", notes)
