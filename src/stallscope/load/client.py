"""Sends one streaming request and stamps every chunk as it arrives."""

import asyncio
import errno
from dataclasses import dataclass

import httptools

from stallscope.engines.address import Address
from stallscope.engines.refusals import explain_connection, explain_status, quote_error
from stallscope.load.prompts import Post
from stallscope.load.stream import StreamError, StreamParser
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.tables import UNKNOWN, Chunk, Outcome
from stallscope.run.writer import Emit

_MAX_ERROR_BYTES = 64 * 1024
_MAX_HEADER_BYTES = 2**20
# A stream is endless once it has sent this many times the tokens that were asked for.
_OVERRUN_FACTOR = 4
_OVERRUN_SLACK = 10_000

UNREACHABLE = "unreachable"


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str


class _Response(asyncio.Protocol):
    """Resolves `ended` with the failure, or with None for a stream that finished."""

    def __init__(self, address: Address, request: int, max_tokens: int, emit: Emit) -> None:
        self.ended: asyncio.Future[Failure | None] = asyncio.get_running_loop().create_future()
        self.stream = StreamParser()
        self.status = UNKNOWN
        # Comments and empty events are no progress: a server can send them for ever.
        self.progress_ns = now_ns()
        self._address = address
        self._request = request
        self._token_limit = max_tokens * _OVERRUN_FACTOR + _OVERRUN_SLACK
        self._emit = emit
        self._http = httptools.HttpResponseParser(self)
        self._received_ns = 0
        self._header_bytes = 0
        self._error_body = bytearray()

    def data_received(self, data: bytes) -> None:
        self._received_ns = now_ns()
        try:
            self._http.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail("bad-stream", "the reply is not valid HTTP")
        if self.status == UNKNOWN:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.fail("bad-stream", "the reply's headers are over the limit of 1 MiB")

    def on_headers_complete(self) -> None:
        self.status = self._http.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self.ended.done():
            return
        if self.status != 200:
            self._error_body += body
            if len(self._error_body) > _MAX_ERROR_BYTES:
                self._end()
            return
        try:
            for tokens in self.stream.feed(body):
                self._emit(Chunk(self._request, self._received_ns, tokens))
                self.progress_ns = self._received_ns
        except StreamError as error:
            self.fail(error.kind, f"the stream failed: {quote_error(self._address, error.said)}")
        if self.stream.tokens > self._token_limit:
            self.fail("bad-stream", "the stream went far past max_tokens")
        elif self.stream.done:
            self._end()

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self.on_body(b"\n")
            self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    def fail(self, kind: str, message: str) -> None:
        if not self.ended.done():
            self.ended.set_result(Failure(kind, message))

    def _end(self) -> None:
        if self.status not in (200, UNKNOWN):
            message = explain_status(self._address, self.status, bytes(self._error_body))
            self.fail("http-error", message)
        elif not self.stream.finished:
            self.fail("cut", "the reply ended without a finish reason")
        elif not self.stream.tokens:
            self.fail("empty", "the stream finished without any output")
        elif not self.ended.done():
            self.ended.set_result(None)


@dataclass(frozen=True)
class Client:
    """`timeout_s` is how long a request may go without a token."""

    address: Address
    timeout_s: float
    emit: Emit

    async def send(self, request: int, post: Post) -> Failure | None:
        """Emit the request's chunks and then its outcome. Never retries."""
        address = self.address
        response = _Response(address, request, post.max_tokens, self.emit)
        started_ns, connect_ns = now_ns(), UNKNOWN
        try:
            transport = await self._connect(response)
        except OSError as error:
            ours = error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
            kind = "client-limit" if ours else UNREACHABLE
            failure: Failure | None = Failure(kind, explain_connection(address, error))
        else:
            connect_ns = now_ns() - started_ns
            try:
                if not transport.is_closing():
                    transport.write(self._head(post) + post.body)
                failure = await self._wait(response)
            finally:
                transport.abort()
        self.emit(_outcome(request, response, connect_ns, failure))
        return failure

    async def is_listening(self) -> bool:
        # A dying process closes its connections a moment before its listening socket.
        await asyncio.sleep(0.2)
        try:
            (await self._connect(asyncio.Protocol())).abort()
        except OSError:
            return False
        return True

    async def _connect(self, protocol: asyncio.Protocol) -> asyncio.Transport:
        address = self.address
        async with asyncio.timeout(self.timeout_s):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: protocol, address.host, address.port, ssl=address.tls
            )
        return transport

    def _head(self, post: Post) -> bytes:
        headers = self.address.headers | {
            "Content-Type": "application/json",
            "Content-Length": str(len(post.body)),
            "Accept": "text/event-stream",
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {self.address.prefix}{post.path} HTTP/1.1\r\n{lines}\r\n".encode()

    async def _wait(self, response: _Response) -> Failure | None:
        while not response.ended.done():
            left_s = self.timeout_s - (now_ns() - response.progress_ns) / NS_PER_S
            if left_s <= 0:
                response.fail("timeout", f"no token came for {self.timeout_s:g} s (--timeout)")
            else:
                await asyncio.wait([response.ended], timeout=left_s)
        return response.ended.result()


def _outcome(
    request: int, response: _Response, connect_ns: int, failure: Failure | None
) -> Outcome:
    stream = response.stream
    return Outcome(
        request,
        end_ns=now_ns(),
        failure=failure.kind if failure else "",
        http_status=response.status,
        connect_ns=connect_ns,
        prompt_tokens=stream.prompt_tokens,
        cached_tokens=stream.cached_tokens,
        output_tokens=stream.output_tokens,
        server_prefill_ns=stream.prefill_ns,
        server_decode_ns=stream.decode_ns,
    )
