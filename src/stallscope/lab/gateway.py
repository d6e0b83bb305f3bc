"""A small HTTP gateway with common flaws: a pool of few connections, a buffer, and slow chunks.

python -m stallscope.lab.gateway PORT CONNECTIONS BUFFER_BYTES CHUNK_MS UPSTREAM_PORT...

Several upstream ports get the requests in turn.
"""

import asyncio
import itertools
import re
import sys
from contextlib import AsyncExitStack, closing, suppress


async def serve(
    port: int, connections: int, buffer_bytes: int, chunk_ms: int, *upstream_ports: int
) -> None:
    pool, in_turn = asyncio.Semaphore(connections), itertools.cycle(upstream_ports)

    async def forward(client: asyncio.StreamReader, reply: asyncio.StreamWriter) -> None:
        async with AsyncExitStack() as stack:
            stack.enter_context(closing(reply))
            stack.enter_context(suppress(OSError, asyncio.IncompleteReadError))
            request = await _read_request(client)
            if request.startswith(b"POST"):
                await stack.enter_async_context(pool)
            answer, upstream = await asyncio.open_connection("127.0.0.1", next(in_turn))
            stack.enter_context(closing(upstream))
            upstream.write(request)
            # An engine need not say that it will close the connection.
            reply.write(_closing(await answer.readuntil(b"\r\n\r\n")))
            held = b""
            while data := await answer.read(2**16):
                for event in re.split(rb"(?<=\n\n)", data) if chunk_ms else ():
                    await asyncio.sleep(chunk_ms / 1000 * (b"data:" in event))
                    reply.write(event)
                held += data * (not chunk_ms)
                if len(held) > buffer_bytes:
                    reply.write(held)
                    held = b""
            reply.write(held)
            await reply.drain()

    async with await asyncio.start_server(forward, "127.0.0.1", port) as server:
        await server.serve_forever()


async def _read_request(client: asyncio.StreamReader) -> bytes:
    head = await client.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?im)^content-length: *(\d+)", head)
    return _closing(head) + await client.readexactly(int(length[1]) if length else 0)


def _closing(head: bytes) -> bytes:
    head = re.sub(rb"(?im)^(connection|keep-alive):.*\n", b"", head)
    return head.removesuffix(b"\r\n") + b"Connection: close\r\n\r\n"


if __name__ == "__main__":
    asyncio.run(serve(*map(int, sys.argv[1:])))
