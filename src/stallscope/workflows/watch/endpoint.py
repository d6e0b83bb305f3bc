"""Serves a watch's metrics, on threads that the recording never waits for.

prometheus_client's own server has no limit on clients, who could use up our file descriptors.
"""

import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.registry import Collector

from stallscope.errors import InputError

MAX_CLIENTS = 16

_CLIENT_TIMEOUT_S = 10
_POLL_S = 0.2
_LOOPBACK = "127.0.0.1"
_HOST_PORT = re.compile(r"(?:(?:\[([\w:.%]+)\]|([\w.-]+)):)?(\d{1,5})", re.ASCII)


def parse_listener(given: int | str) -> tuple[str, int]:
    found = _HOST_PORT.fullmatch(str(given))
    if not found or not 0 < int(found[3]) < 2**16:
        raise InputError(
            "--prometheus takes a port from 1 to 65535, or HOST:PORT, such as 9464 or 0.0.0.0:9464"
        )
    return found[1] or found[2] or _LOOPBACK, int(found[3])


@contextmanager
def serving(host: str, port: int, collector: Collector) -> Iterator[None]:
    (registry := CollectorRegistry(auto_describe=True)).register(collector)
    try:
        server = _Server(host, port, MetricsHandler.factory(registry))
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

    def __init__(self, host: str, port: int, handler: type) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._clients: list[socket.socket] = []
        self._slots = threading.Semaphore(MAX_CLIENTS)
        super().__init__((host.encode("idna").decode(), port), handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest client makes room, so that slow ones cannot keep a scrape out."""
        self._clients = [client for client in self._clients if client.fileno() >= 0]
        if not self._slots.acquire(blocking=False):
            with suppress(OSError, IndexError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
            self._slots.acquire()
        self._clients.append(request)
        request.settimeout(_CLIENT_TIMEOUT_S)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up or sends garbage must not put a traceback in the live view."""
