"""Reuses connections, where the server really keeps them alive.

A request that meets a closing connection is lost, and nothing is ever sent twice. So a connection
is reused only once one has been seen to outlive its reply, and not after a long idle time.
"""

import asyncio
import socket
from contextlib import suppress

from stallscope.engines.address import Address
from stallscope.load.wire.connection import Connection, Target, connect

# Some servers announce keep-alive and close after every stream all the same.
_KEEP_ALIVE_CHECK_S = 0.02
# Under the shortest usual limit of servers, which is 2 s.
_MAX_IDLE_S = 1.5


class Pool:
    """`reusing` is None until the first reply has shown what the server does."""

    def __init__(self, address: Address, keep_alive: bool) -> None:
        self.reusing: bool | None = None if keep_alive else False
        self._address = address
        self._targets: list[Target] = []
        self._idle: dict[Connection, asyncio.TimerHandle] = {}
        self._checking = False

    async def fill(self, count: int) -> None:
        """Connect ahead, so that streams that start together do not wait for each other."""

        async def add() -> None:
            with suppress(OSError):
                async with asyncio.timeout(_MAX_IDLE_S / 2):
                    self._keep_idle(await self.connect())

        await asyncio.gather(*(add() for _ in range(count)))

    def take(self) -> Connection | None:
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if connection.is_usable():
                return connection
            connection.close()
        return None

    async def connect(self) -> Connection:
        """The name is resolved once, and the address that last worked is tried first."""
        address = self._address
        if not self._targets:
            found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
            self._targets = [(family, target) for family, _, _, _, target in found]
        errors = []
        for target in list(self._targets):
            try:
                connection = await connect(target, address.tls, address.host)
            except OSError as error:
                errors.append(error)
            else:
                self._targets.sort(key=lambda other: other != target)
                return connection
        raise errors[0]

    async def give_back(self, connection: Connection) -> None:
        """Takes back a connection whose reply was complete and did not ask to close."""
        connection.ignore()
        connection.used = True
        if self.reusing is None and not self._checking:
            self._checking = True
            await asyncio.sleep(_KEEP_ALIVE_CHECK_S)
            self.reusing = connection.is_usable()
        if self.reusing:
            self._keep_idle(connection)
        else:
            connection.close()

    def close(self) -> None:
        for connection in list(self._idle):
            self._drop(connection)

    def _keep_idle(self, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        self._idle[connection] = loop.call_later(_MAX_IDLE_S, self._drop, connection)

    def _drop(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.close()
