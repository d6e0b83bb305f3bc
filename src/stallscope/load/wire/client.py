"""Sends one request, and emits its chunks and its outcome. It never retries."""

import asyncio
import errno
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.http_errors import explain_connection
from stallscope.load.wire.answer import Answer
from stallscope.load.wire.apis import APIS
from stallscope.load.wire.connection import Connection
from stallscope.load.wire.pool import Pool
from stallscope.load.wire.response import Expected, Failure, Response
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.manifest import Endpoint
from stallscope.run.tables import (
    RATE_LIMITED,
    REST_AFTER_FAILURE_S,
    UNKNOWN,
    Emit,
    Outcome,
    TokenSource,
)

UNREACHABLE = "unreachable"

# A stream is endless once it has sent this many times the tokens that were asked for.
_OVERRUN_FACTOR = 4
_OVERRUN_SLACK = 2048
_MAX_TOKENS_WITHOUT_LIMIT = 2**18
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)


class Post(msgspec.Struct, frozen=True):
    """A request ready to send. The lengths are those of its row in the `requests` table."""

    endpoint: Endpoint
    body: bytes
    input_tokens: int = UNKNOWN
    shared_tokens: int = 0
    output_tokens: int = UNKNOWN
    choices: int = 1
    keep_text: bool = False
    # The fields that may be dropped, and the one among them that carries `salt`.
    optional: tuple[str, ...] = ()
    isolated_by: str = ""
    salt: str = ""
    conversation: int = UNKNOWN
    streamed: bool = True
    inputs: int = 0
    model: str = ""

    @property
    def kind(self) -> tuple[str, bool, str]:
        """A server takes or rejects the same fields in all requests of one kind."""
        return self.endpoint, self.streamed, self.model

    def with_id(self, field: str, name: str) -> "Post":
        """Adds a request id as the first field, so that a body's own id wins.

        The dot keeps one id from being a prefix of another, since an engine may abort by prefix.
        """
        opening = msgspec.json.encode({field: f"{name}."})[:-1]
        return msgspec.structs.replace(self, body=b"%b,%b" % (opening, self.body[1:]))


@dataclass(frozen=True)
class Reply:
    failure: Failure | None
    text: str
    tokens: int
    drafted: bool = False
    status: int = UNKNOWN
    prompt_tokens: int = UNKNOWN
    retry_after_s: float | None = None

    @property
    def rate_limited(self) -> bool:
        return self.failure is not None and self.failure.kind == RATE_LIMITED

    @property
    def rest_s(self) -> float:
        """How long its stream should send nothing."""
        return max(self.retry_after_s or 0.0, REST_AFTER_FAILURE_S) if self.failure else 0.0


@dataclass(frozen=True)
class Client:
    """`timeout_s` is how long a request may go without a token."""

    address: Address
    pool: Pool
    timeout_s: float
    emit: Emit
    # For a server that does not count its tokens.
    count_tokens: Callable[[str], int] | None = None

    async def send(
        self, request: int, post: Post, headers: Mapping[str, str] | None = None
    ) -> Reply:
        emit_chunk = self.emit if post.streamed else lambda chunk: None
        answer = Answer(request, emit_chunk, keep_text=post.keep_text or bool(self.count_tokens))
        started_ns, connect_ns = now_ns(), 0
        if (connection := self.pool.take()) is None:
            try:
                connection = await self._connect()
            except OSError as error:
                failure = Failure(_kind_of(error), explain_connection(self.address, error))
                self.emit(Outcome(request, now_ns(), failure.kind))
                return Reply(failure, "", 0)
            connect_ns = now_ns() - started_ns
        response = Response(self.address, answer, self._expected(post))
        try:
            head = self._head(post, headers or {})
            connection.send(head + post.body, response.receive, response.end)
            reply = self._emit_outcome(
                request, post, answer, response, await response.ended, connection, connect_ns
            )
            if response.reusable:
                await self.pool.give_back(connection)
            else:
                connection.close()
        except BaseException:
            connection.close()
            raise
        return reply

    async def is_listening(self) -> bool:
        # A dying process closes its connections a moment before its listening socket.
        await asyncio.sleep(0.2)
        try:
            (await self._connect()).close()
        except OSError as error:
            return _kind_of(error) != UNREACHABLE
        return True

    async def _connect(self) -> Connection:
        async with asyncio.timeout(self.timeout_s):
            return await self.pool.connect()

    def _expected(self, post: Post) -> Expected:
        most = post.output_tokens * _OVERRUN_FACTOR + _OVERRUN_SLACK
        most = _MAX_TOKENS_WITHOUT_LIMIT if post.output_tokens == UNKNOWN else most
        shape = post.streamed, post.choices, post.inputs, most * post.choices
        return Expected(APIS[post.endpoint], *shape, self.timeout_s, post.body)

    def _head(self, post: Post, own: Mapping[str, str]) -> bytes:
        api = APIS[post.endpoint]
        headers = {
            "Content-Type": "application/json",
            "Accept": "text/event-stream" if post.streamed else "application/json",
            # As users' own clients do, so that a proxy treats us as it treats them.
            "Accept-Encoding": "gzip, deflate",
            **api.headers,
            **own,
            **self.address.headers,
            "Content-Length": str(len(post.body)),
        }
        if self.pool.reusing is False:
            headers["Connection"] = "close"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {self.address.prefix}{api.path} HTTP/1.1\r\n{lines}\r\n".encode()

    def _emit_outcome(
        self,
        request: int,
        post: Post,
        answer: Answer,
        response: Response,
        failure: Failure | None,
        connection: Connection,
        connect_ns: int,
    ) -> Reply:
        if failure and failure.kind == "cut" and response.silent and connection.used:
            self.pool.reusing = False
            failure = Failure("cut", "the server closed a kept connection; see --no-keep-alive")
        text = "".join(answer.text)
        tokens, source = answer.count()
        if tokens == UNKNOWN and self.count_tokens and answer.is_plain_text:
            tokens, source = self.count_tokens(text), TokenSource.TOKENIZER
        # A stream of nothing but hidden reasoning has no chunks either.
        whole = failure is None and not (post.streamed and answer.tokens)
        retry_after_s = response.retry_after_s if failure and failure.kind == RATE_LIMITED else None
        self.emit(
            Outcome(
                request,
                end_ns=now_ns(),
                failure=failure.kind if failure else "",
                http_status=response.status,
                connect_ns=connect_ns,
                prompt_tokens=answer.prompt_tokens,
                cached_tokens=answer.cached_tokens,
                output_tokens=tokens,
                server_prefill_ns=answer.prefill_ns,
                server_decode_ns=answer.decode_ns,
                answer_ns=UNKNOWN if whole else answer.answer_ns,
                counted_by=source.value,
                kernel_stamped=connection.kernel_stamped,
                draft_tokens=answer.draft_tokens,
                accepted_tokens=answer.accepted_tokens,
                whole_ns=response.received_ns if whole else UNKNOWN,
                hidden_tokens=answer.hidden_tokens * post.streamed,
                retry_after_ns=(
                    UNKNOWN if retry_after_s is None else round(retry_after_s * NS_PER_S)
                ),
            )
        )
        tokens = answer.tokens if tokens == UNKNOWN else tokens
        drafted = answer.draft_tokens > 0
        return Reply(
            failure, text, tokens, drafted, response.status, answer.prompt_tokens, retry_after_s
        )


def _kind_of(error: OSError) -> str:
    if error.errno in _OUR_LIMITS:
        return "client-limit"
    if isinstance(error, TimeoutError):
        return "timeout"
    return "cut" if isinstance(error, ConnectionResetError) else UNREACHABLE
