"""Real proxies before the lab's servers. Each block yields the proxy's URL."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stallscope.engines.address import parse_address
from stallscope.errors import InputError
from stallscope.lab.processes import other_cpus
from stallscope.lab.servers import LabServer, free_port, starting

COMPRESSED = "gzip on; gzip_types text/event-stream;"

_CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; {directives} }} }}
}}
"""


def find_nginx() -> str | None:
    return shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")


@contextmanager
def nginx(server: LabServer, directives: str = "") -> Iterator[str]:
    if not (program := find_nginx()):
        raise InputError("this case needs nginx")
    port = free_port()
    with tempfile.TemporaryDirectory() as prefix:
        text = _CONFIGURATION.format(port=port, url=server.url, directives=directives)
        Path(prefix, "nginx.conf").write_text(text)
        with _proxy([program, "-p", prefix, "-c", "nginx.conf", "-e", "stderr"], port) as url:
            yield url


@contextmanager
def gateway(server: LabServer, *, connections: int = 1000, buffer_bytes: int = 0) -> Iterator[str]:
    port = free_port()
    numbers = port, parse_address(server.url).port, connections, buffer_bytes
    with _proxy([sys.executable, "-m", "stallscope.lab.gateway", *map(str, numbers)], port) as url:
        yield url


@contextmanager
def _proxy(command: Sequence[str], port: int) -> Iterator[str]:
    with starting(command, port, cpus=other_cpus()) as when_ready:
        yield when_ready().url
