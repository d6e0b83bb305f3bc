"""llama.cpp on the lab's hosts, and nginx before it."""

import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from namespace_hosts import LabHost, wait_for

from stallscope.errors import ServerError
from stallscope.lab.processes import child
from stallscope.lab.proxies import nginx_command
from stallscope.lab.servers import llama_command
from stallscope.launch.log import log_tail

ENGINE_PORT = 8080

_HEALTHY = "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1])"


@contextmanager
def llama_replica(
    host: LabHost, *flags: str, cpus: Collection[int], port: int = ENGINE_PORT, metrics: bool = True
) -> Iterator[int]:
    """Yields its pid."""
    command = llama_command(*flags, "--host", "0.0.0.0", "--port", str(port), metrics=metrics)
    with serving(host, command, port, cpus) as process:
        yield process.pid


@contextmanager
def router(
    host: LabHost, port: int, upstream: Sequence[str], directives: str = ""
) -> Iterator[str]:
    """Yields its URL. `upstream` has the lines of nginx's block of that name."""
    block = f"upstream replicas {{ {' '.join(f'{line};' for line in upstream)} }}"
    with (
        nginx_command(f"{host.address}:{port}", "http://replicas", directives, block) as command,
        serving(host, command, port),
    ):
        yield f"http://{host.address}:{port}"


@contextmanager
def serving(
    host: LabHost, command: Sequence[str], port: int, cpus: Collection[int] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """From when its /health answers."""
    url = f"http://{host.address}:{port}/health"
    asking = host.command(sys.executable, "-S", "-c", _HEALTHY, url)

    def healthy() -> bool:
        return subprocess.run(asking, check=False, capture_output=True).returncode == 0

    with (
        tempfile.TemporaryFile() as log,
        child(host.command(*command), cpus=cpus, log=log) as process,
    ):
        if not wait_for(healthy, process):
            raise ServerError(f"the server did not start. Its log ends:\n{log_tail(log)}")
        yield process
