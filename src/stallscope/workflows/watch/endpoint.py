"""Serves one page at /metrics, on threads that the recording never waits for.

prometheus_client's own server has no limit on its clients, who could use up the recorder's files.
"""

import os
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from stallscope.errors import InputError

MAX_CLIENTS = 16

_POLL_S = 0.2
_LOOPBACK = "127.0.0.1"
_HOST_PORT = re.compile(r"(?:(?:\[([\w:.%]+)\]|([\w.-]+)):)?(\d{1,5})", re.ASCII)
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def parse_listener(given: int | str) -> tuple[str, int]:
    found = _HOST_PORT.fullmatch(str(given))
    if not found or not 0 < int(found[3]) < 2**16:
        raise InputError(
            "--prometheus takes a port from 1 to 65535, or HOST:PORT, such as 9464 or 0.0.0.0:9464"
        )
    return found[1] or found[2] or _LOOPBACK, int(found[3])


@contextmanager
def serving(host: str, port: int, page: Callable[[], bytes]) -> Iterator[None]:
    try:
        server = _Server(host, port, page)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"--prometheus cannot listen on port {port} of {host}: {reason}; choose another"
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=(_POLL_S,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128
    # On Windows this would share a port that is in use.
    allow_reuse_address = os.name == "posix"

    def __init__(self, host: str, port: int, page: Callable[[], bytes]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.page = page
        self._clients: list[socket.socket] = []
        self._room = threading.Semaphore(MAX_CLIENTS)
        super().__init__((host.encode("idna").decode(), port), _Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest client makes room, so that slow ones cannot keep a scrape out."""
        self._clients = [client for client in self._clients if client.fileno() >= 0]
        if not self._room.acquire(blocking=False):
            with suppress(OSError, IndexError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
            self._room.acquire()
        self._clients.append(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._room.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, "The figures are at /metrics")
            return
        page = self.server.page()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal is the live view's."""
