"""One TCP or TLS connection, whose reads carry the time at which the kernel received them.

The event loop's own transports give no such time, so the socket is read directly.
"""

import asyncio
import socket
import ssl
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stallscope.run.clock import map_wall_clock, now_ns

Receiver = Callable[[bytes, int], None]
# The family and the socket address, as `getaddrinfo` gives them.
Target = tuple[int, Any]

_READ_BYTES = 32 * 1024
_SO_TIMESTAMPNS = 35  # Linux's value; the socket module does not have it.
_TIMESPEC = struct.Struct("ll")
_STAMP_SPACE = 32
# Kernel timestamps are wall time. One that seems older than this may follow a clock step.
_SUSPECT_LAG_NS = 20_000_000


class Connection:
    """Passes received data to a receiver, and calls `on_close` when the connection ends."""

    def __init__(self, sock: socket.socket, stamping: bool) -> None:
        self.open = True
        self.used = False
        self.kernel_stamped = False
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._tls: _Tls | None = None
        self._unsent = memoryview(b"")
        self._stamping = stamping
        self._wall_offset_ns = self._earliest_ns = 0
        self.ignore()

    def send(self, data: bytes, receiver: Receiver, on_close: Callable[[], None]) -> None:
        self._receiver, self._on_close = receiver, on_close
        self._wall_offset_ns, self._earliest_ns = _wall_offset_ns(), now_ns()
        if not self.open:
            on_close()
            return
        self._unsent = memoryview(self._tls.encrypt(data) if self._tls else data)
        self._write()
        if self._unsent:
            self._loop.add_writer(self._socket, self._write_rest)

    def ignore(self) -> None:
        """Between requests, anything that arrives ends the connection."""
        self._receiver = lambda data, time_ns: self.close()
        self._on_close = lambda: None

    def is_usable(self) -> bool:
        """Whether it can take a request now. The loop may not have seen the peer's close yet."""
        if self.open:
            self._read()
        return self.open and not self._unsent

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self._on_close()

    async def _start(self, context: ssl.SSLContext | None, host: str) -> None:
        if context:
            self._tls = _Tls(context, host)
            await self._tls.handshake(self._socket)
        self._loop.add_reader(self._socket, self._read)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            # The reader finds out, after any refusal that the server sent before it closed.
            self._unsent = memoryview(b"")

    def _write_rest(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        try:
            if self._stamping:
                data, stamps, _, _ = self._socket.recvmsg(_READ_BYTES, _STAMP_SPACE)
            else:
                data, stamps = self._socket.recv(_READ_BYTES), []
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        time_ns = now_ns()
        if stamps:
            seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
            wall_ns = seconds * 1_000_000_000 + nanoseconds
            if not 0 <= time_ns - wall_ns + self._wall_offset_ns < _SUSPECT_LAG_NS:
                self._wall_offset_ns = _wall_offset_ns()
            if self._earliest_ns <= (stamp_ns := wall_ns - self._wall_offset_ns) <= time_ns:
                time_ns = stamp_ns
                self.kernel_stamped = True
        self._earliest_ns = time_ns
        if self._tls is None:
            self._receiver(data, time_ns)
            return
        if data := self._tls.decrypt(data):
            self._receiver(data, time_ns)
        if self._tls.ended:
            self.close()


async def connect(target: Target, context: ssl.SSLContext | None, host: str) -> Connection:
    family, address = target
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(sock, _ask_for_stamps(sock))
        await asyncio.get_running_loop().sock_connect(sock, address)
        await connection._start(context, host)
    except BaseException:
        sock.close()
        raise
    return connection


def _ask_for_stamps(sock: socket.socket) -> bool:
    with suppress(OSError):
        if sys.platform == "linux":
            sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            return True
    return False


def _wall_offset_ns() -> int:
    # Of two readings, since the thread can lose the CPU in the middle of one.
    return min(map_wall_clock(), map_wall_clock(), key=lambda clock: clock.error_ns).offset_ns


class _Tls:
    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self.ended = False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)

    async def handshake(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                self._session.do_handshake()
            except ssl.SSLWantReadError:
                if self._outgoing.pending:
                    await loop.sock_sendall(sock, self._outgoing.read())
                if data := await loop.sock_recv(sock, _READ_BYTES):
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()
            else:
                await loop.sock_sendall(sock, self._outgoing.read())
                return

    def encrypt(self, data: bytes) -> bytes:
        self._session.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending and not self.ended:
                record = self._session.read(_READ_BYTES)
                plain += record
                self.ended = not record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self.ended = True
        return plain
