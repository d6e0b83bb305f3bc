"""When requests reach a server's port and when it answers, from the kernel's socket counters.

No packet and no byte of a request is read, and no privilege is needed. See sock_diag(7).
"""

import itertools
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stallscope.observe.poller import Poller
from stallscope.run.clock import now_ns
from stallscope.run.fleet_tables import LOOK_S, Exchange
from stallscope.run.tables import UNKNOWN, Emit

_NETLINK_SOCK_DIAG = 4
_BY_FAMILY, _DUMP = 20, 0x301
_ERROR, _DONE = 2, 3
_ESTABLISHED = 1 << 1
_INFO = 2

_HEADER = struct.Struct("=IHHII")
_DIAG_REQUEST = struct.Struct("=BBBxI2s46x")
# Of inet_diag_msg: the socket's own address, and its cookie.
_SOCKET = struct.Struct("=8x16s20xQ20x")
_ATTRIBUTE = struct.Struct("=HH")
_TCP_INFO = struct.Struct("=44xI4xI72xQ12xI4xI")
_READ_BYTES = 2**16


class Counters(NamedTuple):
    """Those of `tcp_info`. The two ages are counted in the kernel's ticks."""

    sent_ago_ms: int
    received_ago_ms: int
    received_bytes: int
    min_rtt_us: int
    sent_segments: int


class _Connection:
    def __init__(self) -> None:
        self.counters = Counters(0, 0, 0, 0, 0)
        self.latest: Exchange | None = None
        self.changes = 0


class Exchanges(Poller):
    """`host` is the address that the server listens on, which may be every one."""

    every_s = LOOK_S

    def __init__(self, host: str, port: int) -> None:
        super().__init__()
        self._family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._address, self._port = socket.inet_pton(self._family, host), port
        self._connections: dict[int, _Connection] = {}
        self._numbers = itertools.count()

    def open(self) -> bool:
        try:
            self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        except OSError as error:
            self._fail(error)
            return False
        return True

    def poll(self, emit: Emit) -> None:
        try:
            seen = list(self._dump())
        except OSError as error:
            self._fail(error)
            return
        gone, self._connections = self._connections, {}
        for cookie, counters, time_ns in seen:
            known = gone.pop(cookie, None)
            connection = self._connections[cookie] = known or _Connection()
            self._update(connection, counters, time_ns, emit)
        for connection in gone.values():
            if connection.latest:
                emit(replace(connection.latest, time_ns=now_ns(), ended=True))

    def close(self, emit: Emit) -> None:
        self.poll(emit)
        for connection in self._connections.values():
            if connection.latest:
                emit(connection.latest)
        self._netlink.close()

    def _update(self, connection: _Connection, now: Counters, time_ns: int, emit: Emit) -> None:
        before, latest = connection.counters, connection.latest
        connection.counters = now
        asked_ns = time_ns - now.received_ago_ms * 1_000_000
        sent_ns = time_ns - now.sent_ago_ms * 1_000_000
        # The peer's FIN counts as a byte.
        asked_bytes = grown if (grown := now.received_bytes - before.received_bytes) > 1 else 0
        sent = now.sent_segments != before.sent_segments
        answering = sent and sent_ns >= asked_ns
        if asked_bytes and latest and not sent and latest.answered_ns == UNKNOWN:
            # More of a long request.
            latest = replace(
                latest, asked_ns=asked_ns, asked_bytes=latest.asked_bytes + asked_bytes
            )
        elif asked_bytes:
            if latest:
                last_ns = sent_ns if sent and not answering else latest.answered_ns
                emit(replace(latest, time_ns=asked_ns, answered_ns=last_ns, ended=True))
            number, round_trip_ns = next(self._numbers), now.min_rtt_us * 1000
            latest = Exchange(number, time_ns, asked_ns, UNKNOWN, asked_bytes, round_trip_ns, False)
            connection.changes = 0
        if latest and (asked_bytes or sent):
            answered_ns = sent_ns if answering else latest.answered_ns
            connection.latest = replace(latest, time_ns=time_ns, answered_ns=answered_ns)
            connection.changes += 1
            # Samples 1, 2, 4, 8... are enough to tell one long response from another.
            if connection.changes.bit_count() == 1:
                emit(connection.latest)

    def _dump(self) -> Iterator[tuple[int, Counters, int]]:
        asked = (self._family, socket.IPPROTO_TCP, 1 << (_INFO - 1), _ESTABLISHED)
        request = _DIAG_REQUEST.pack(*asked, self._port.to_bytes(2))
        size = _HEADER.size + len(request)
        self._netlink.send(_HEADER.pack(size, _BY_FAMILY, _DUMP, 0, 0) + request)
        while True:
            data, time_ns, start = self._netlink.recv(_READ_BYTES), now_ns(), 0
            while start < len(data):
                size, kind, *_ = _HEADER.unpack_from(data, start)
                body, start = data[start + _HEADER.size : start + size], start + _padded(size)
                if kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                address, cookie = _SOCKET.unpack_from(body)
                ours = not any(self._address) or address.startswith(self._address)
                if ours and (counters := _counters(body)):
                    yield cookie, counters, time_ns

    def _fail(self, error: OSError) -> None:
        reason = f"the kernel does not list its sockets: {error.strerror}"
        unlock = "use a kernel with CONFIG_INET_DIAG, or start vLLM with the probe"
        self.note_missing("which requests it served", reason, unlock)


def _counters(message: bytes) -> Counters | None:
    start = _SOCKET.size
    while start < len(message):
        size, kind = _ATTRIBUTE.unpack_from(message, start)
        if kind == _INFO and size - _ATTRIBUTE.size >= _TCP_INFO.size:
            return Counters(*_TCP_INFO.unpack_from(message, start + _ATTRIBUTE.size))
        start += _padded(size)
    return None


def _padded(size: int) -> int:
    return (size + 3) & ~3
