"""Reads one HTTP response, enforces its limits, and decides whether the request succeeded."""

import asyncio
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import httptools

from stallscope.engines.address import Address
from stallscope.engines.http_errors import explain_status, quote_error
from stallscope.load.wire.answer import Answer
from stallscope.load.wire.apis import Api
from stallscope.load.wire.rate_limits import LIMITING_STATUSES, is_rate_limit, retry_after_s
from stallscope.load.wire.stream import DocumentParser, StreamError, StreamParser
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.tables import RATE_LIMITED, UNKNOWN

_MAX_ERROR_BYTES = 64 * 1024
_MAX_HEADER_BYTES = 2**20
_MAX_BYTES_WITHOUT_TOKEN = 32 * 2**20
# An embedding of 8,192 numbers, written out.
_BYTES_PER_INPUT = 2**18
_INFLATE_BYTES = 2**20
_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS
# How long a server may take over the usage after the last finish reason, and over the end of the
# reply after [DONE]. The request has succeeded either way.
_USAGE_WAIT_S = 2.0
_CLOSING_WAIT_S = 0.05


@dataclass(frozen=True)
class Failure:
    """Redacting a prompt from a server's error is slow, so `message` is built only when shown."""

    kind: str
    wording: str | Callable[[], str]

    @cached_property
    def message(self) -> str:
        return self.wording if isinstance(self.wording, str) else self.wording()

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Failure, (self.kind, self.message)


@dataclass(frozen=True)
class Expected:
    """`request` is the body that was sent, which an error may echo."""

    api: Api
    streamed: bool
    choices: int
    inputs: int
    max_tokens: int
    timeout_s: float
    request: bytes


class Response:
    """Resolves `ended` with the failure, or with None for an answer that finished."""

    def __init__(self, address: Address, answer: Answer, expected: Expected) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Failure | None] = self._loop.create_future()
        self.status = UNKNOWN
        self.reusable = False
        self.silent = True
        self._address, self._answer, self._expected = address, answer, expected
        self._stream = (
            StreamParser(answer, expected.api.event)
            if expected.streamed
            else DocumentParser(answer, expected.api.document)
        )
        self._http = httptools.HttpResponseParser(self)
        self._headers = dict.fromkeys(
            (b"content-encoding", b"content-type", b"retry-after", b"date"), b""
        )
        self._inflater: zlib._Decompress | None = None
        self._streaming = self._complete = False
        self._started_ns = self.received_ns = now_ns()
        self._tokens = self._bytes_without_token = 0
        self._error_body = bytearray()
        self._timer = self._loop.call_later(0, self._check_timeout)
        self.ended.add_done_callback(self._release)

    @property
    def retry_after_s(self) -> float | None:
        value = self._headers[b"retry-after"]
        return retry_after_s(value, self._headers[b"date"]) if value else None

    def receive(self, data: bytes, time_ns: int) -> None:
        self.received_ns = time_ns
        self._bytes_without_token += len(data)
        try:
            self._http.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.reusable = False
            self._fail("bad-stream", "the reply is not valid HTTP")
        if self._bytes_without_token > _MAX_HEADER_BYTES:
            self._check_size()

    def on_message_begin(self) -> None:
        self.silent = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in self._headers:
            self._headers[name] = value.strip().lower()

    def on_headers_complete(self) -> None:
        self.status = self._http.get_status_code()
        self._streaming = self.status == 200 and not self.ended.done()
        if (encoding := self._headers[b"content-encoding"]) in (b"gzip", b"x-gzip", b"deflate"):
            self._inflater = zlib.decompressobj(_ANY_ZLIB_HEADER)
        elif encoding not in (b"identity", b""):
            name = quote_error(self._address, encoding)
            self._fail("bad-stream", f"the reply is compressed as {name}, not gzip or deflate")

    def on_body(self, body: bytes) -> None:
        if (inflater := self._inflater) is None:
            self._read(body)
            return
        try:
            while not self.ended.done() and (plain := inflater.decompress(body, _INFLATE_BYTES)):
                self._bytes_without_token += len(plain)
                self._read(plain)
                self._check_size()
                body = inflater.unconsumed_tail
            if inflater.unused_data:
                raise zlib.error("data after the end")
        except zlib.error as error:
            self._fail("bad-stream", f"the compressed reply is damaged ({error})")

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self.reusable = self._http.should_keep_alive() and not self.ended.done()
            self._complete = True
            if self._streaming:
                self._close_body()
            self.end()

    def end(self) -> None:
        """Decides the outcome, once no more data will come or be waited for."""
        if self._streaming and not (self._expected.streamed or self._complete):
            # Without a length, the body ends with the connection.
            self._close_body(cut=True)
        answer, whole = self._answer, self._complete or self._stream.done
        if self.status not in (200, UNKNOWN):
            refusal, request = bytes(self._error_body), self._expected.request
            wording = partial(explain_status, self._address, self.status, refusal, request)
            self._fail(RATE_LIMITED if self.status in LIMITING_STATUSES else "http-error", wording)
        elif answer.aborted:
            self._fail("error-event", "the server aborted the request")
        elif not answer.choices and whole and not self._expected.streamed:
            self._fail("empty", "the answer holds no result")
        elif not answer.choices and whole and self._is_json:
            self._fail("bad-stream", "the server answered with JSON, not a stream; try --no-stream")
        elif not answer.finished and whole:
            self._fail("no-finish", "the stream ended without a finish reason")
        elif not answer.finished or (not whole and answer.choices < self._expected.choices):
            self._fail("cut", "the connection closed before the answer had finished")
        elif not (answer.tokens or answer.reasoning_tokens or self._expected.inputs):
            self._fail("empty", "the answer finished without any output")
        elif not self.ended.done():
            self._streaming = False
            self.ended.set_result(None)

    @property
    def _is_json(self) -> bool:
        return self._headers[b"content-type"].startswith(b"application/json")

    def _close_body(self, *, cut: bool = False) -> None:
        try:
            self._stream.close(self.received_ns)
        except StreamError as error:
            if not cut:
                self._fail_with(error)

    def _read(self, body: bytes) -> None:
        if not self._streaming:
            self._error_body += body
            if len(self._error_body) > _MAX_ERROR_BYTES:
                self.end()
            return
        try:
            self._stream.feed(body, self.received_ns)
        except StreamError as error:
            self._fail_with(error)
        if (tokens := self._answer.tokens) > self._tokens:
            self._tokens, self._bytes_without_token = tokens, 0
            if tokens > self._expected.max_tokens:
                self._fail("endless", f"the stream went past {self._expected.max_tokens:,} tokens")
        if self._stream.done and self._streaming:
            self._streaming = False
            self._timer.cancel()
            self._timer = self._loop.call_later(_CLOSING_WAIT_S, self.end)

    def _fail_with(self, error: StreamError) -> None:
        address, said, begun = self._address, error.said, self._answer.tokens > 0
        # A document may hold output beside its error.
        request = None if begun or not self._expected.streamed else self._expected.request
        kind = RATE_LIMITED if not begun and is_rate_limit(said) else error.kind
        self._fail(kind, lambda: f"the answer failed: {quote_error(address, said, request)}")

    def _check_size(self) -> None:
        most = _MAX_BYTES_WITHOUT_TOKEN + self._expected.inputs * _BYTES_PER_INPUT
        if self.status < 200 and self._bytes_without_token > _MAX_HEADER_BYTES:
            self._fail("bad-stream", "the reply's headers are over the limit of 1 MiB")
        elif self._bytes_without_token > most:
            self._fail("endless", f"the server sent {most // 2**20} MiB without a token")

    def _check_timeout(self) -> None:
        """Comments and empty events are not progress: a server can send them for ever."""
        answer, timeout_s = self._answer, self._expected.timeout_s
        silent_s = (now_ns() - max(answer.latest_ns, self._started_ns)) / NS_PER_S
        refused = self.status > 200
        settled = refused or (answer.finished and answer.choices >= self._expected.choices)
        if settled and silent_s >= min(_USAGE_WAIT_S, timeout_s):
            self.end()
        elif silent_s >= timeout_s:
            awaited = "token" if self._expected.streamed else "answer"
            self._fail("timeout", f"no {awaited} came for {timeout_s:g} s (--timeout)")
        else:
            wait_s = min(timeout_s - silent_s + 0.001, _USAGE_WAIT_S)
            self._timer = self._loop.call_later(wait_s, self._check_timeout)

    def _fail(self, kind: str, wording: str | Callable[[], str]) -> None:
        self._streaming = False
        if not self.ended.done():
            self.ended.set_result(Failure(kind, wording))

    def _release(self, _: object) -> None:
        self._timer.cancel()
        # The parser refers back to this object, which would keep both until a garbage collection.
        self._http = _NO_PARSER


_NO_PARSER = httptools.HttpResponseParser(None)
