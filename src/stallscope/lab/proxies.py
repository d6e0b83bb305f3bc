"""Real proxies before the lab's servers. Each block yields the proxy's URL."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stallscope.engines.address import parse_address
from stallscope.errors import InputError
from stallscope.lab.processes import other_cpus
from stallscope.lab.servers import LabServer, free_port, starting
from stallscope.launch.cleanup import temporary_folder

COMPRESSED = "gzip on; gzip_types text/event-stream;"

_CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    {upstream}
    server {{ listen {listen}; location / {{ proxy_pass {url}; {directives} }} }}
}}
"""


def find_nginx() -> str | None:
    return shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")


@contextmanager
def nginx(server: LabServer, directives: str = "") -> Iterator[str]:
    port = free_port()
    with (
        nginx_command(f"127.0.0.1:{port}", server.url, directives) as command,
        _proxy(command, port) as url,
    ):
        yield url


@contextmanager
def balancer(*servers: LabServer, policy: str = "", weights: Sequence[int] = ()) -> Iterator[str]:
    """nginx before replicas. `policy` is a directive such as `least_conn;`."""
    port = free_port()
    members = (
        f"server {parse_address(one.url).authority} weight={weight};"
        for one, weight in zip(servers, weights or [1] * len(servers), strict=True)
    )
    upstream = f"upstream replicas {{ {policy} {' '.join(members)} }}"
    with (
        nginx_command(f"127.0.0.1:{port}", "http://replicas", "", upstream) as command,
        _proxy(command, port) as url,
    ):
        yield url


@contextmanager
def nginx_command(
    listen: str, url: str, directives: str, upstream: str = ""
) -> Iterator[list[str]]:
    if not (program := find_nginx()):
        raise InputError("this case needs nginx")
    with temporary_folder() as prefix:
        text = _CONFIGURATION.format(
            listen=listen, url=url, directives=directives, upstream=upstream
        )
        Path(prefix, "nginx.conf").write_text(text)
        yield [program, "-p", prefix, "-c", "nginx.conf", "-e", "stderr"]


@contextmanager
def gateway(
    *servers: LabServer, connections: int = 1000, buffer_bytes: int = 0, chunk_ms: int = 0
) -> Iterator[str]:
    port = free_port()
    upstream = (parse_address(one.url).port for one in servers)
    numbers = port, connections, buffer_bytes, chunk_ms, *upstream
    with _proxy([sys.executable, "-m", "stallscope.lab.gateway", *map(str, numbers)], port) as url:
        yield url


@contextmanager
def _proxy(command: Sequence[str], port: int) -> Iterator[str]:
    with starting(command, port, cpus=other_cpus()) as when_ready:
        yield when_ready().url
