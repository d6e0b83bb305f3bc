"""Parses an OpenAI-style event stream into token counts. The text itself is never kept."""

from typing import Annotated

import msgspec

from stallscope.run.tables import UNKNOWN

MAX_LINE_BYTES = 16 * 2**20

_Tokens = Annotated[int, msgspec.Meta(ge=-1, le=2**31)]
_Millis = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class StreamError(Exception):
    """The stream failed. `kind` is stored; `said` is the server's text, for the message only."""

    def __init__(self, kind: str, said: bytes) -> None:
        super().__init__(kind)
        self.kind = kind
        self.said = said


class _Delta(msgspec.Struct, gc=False):
    content: object = None
    reasoning: object = None
    reasoning_content: object = None
    tool_calls: object = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: _Tokens | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: _Tokens | None = None
    completion_tokens: _Tokens | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(msgspec.Struct, gc=False):
    prompt_ms: _Millis | None = None
    predicted_ms: _Millis | None = None
    predicted_n: _Tokens | None = None


class _RequestMetrics(msgspec.Struct, gc=False):
    # Counted from when the request was first scheduled, so without its time in the queue.
    time_to_first_token_ms: _Millis | None = None
    generation_time_ms: _Millis | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    metrics: _RequestMetrics | None = None
    prompt_progress: object = None
    error: object = None


_decode = msgspec.json.Decoder(_Event).decode


class StreamParser:
    """Fed the bytes of one response body, split anywhere."""

    def __init__(self) -> None:
        self.finished = False
        self.done = False
        self.tokens = 0
        self.prompt_tokens = UNKNOWN
        self.cached_tokens = UNKNOWN
        self.output_tokens = UNKNOWN
        self.prefill_ns = UNKNOWN
        self.decode_ns = UNKNOWN
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[int]:
        """The tokens added by each event that `data` completes, for those that added any."""
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > MAX_LINE_BYTES:
            raise StreamError("bad-stream", b"a line is over the limit of 16 MiB")
        return [added for line in lines if line and (added := self._read_line(line))]

    def _read_line(self, line: bytes) -> int:
        if line.startswith(b"error:"):
            raise StreamError("error-event", line[6:])
        if not line.startswith(b"data:") or not (payload := line[5:].strip()):
            return 0
        if payload == b"[DONE]":
            self.done = True
            return 0
        try:
            event = _decode(payload)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise StreamError("bad-stream", f"an event is malformed: {error}".encode()) from error
        if event.error:
            raise StreamError("error-event", payload)
        # Progress events can carry the timings of the slot's previous request.
        return 0 if event.prompt_progress else self._read_event(event)

    def _read_event(self, event: _Event) -> int:
        counting_as_it_goes = self.output_tokens > 0
        counted = self._read_counts(event)
        if not event.choices:
            return 0
        choice = event.choices[0]
        has_text = bool(choice.text) or _has_output(choice.delta)
        if choice.finish_reason:
            self.finished = True
            if self.tokens and not counting_as_it_goes:
                counted = UNKNOWN  # A total at the end says nothing of when its tokens came.
        added = max(counted - self.tokens, 0) if counted > 0 else int(has_text)
        self.tokens += added
        return added

    def _read_counts(self, event: _Event) -> int:
        """The server's count of output tokens so far, if this event has one."""
        counted = UNKNOWN
        if timings := event.timings:
            counted = _known(timings.predicted_n)
            self.prefill_ns = _to_ns(timings.prompt_ms)
            self.decode_ns = _to_ns(timings.predicted_ms)
        if metrics := event.metrics:
            self.prefill_ns = _to_ns(metrics.time_to_first_token_ms)
            self.decode_ns = _to_ns(metrics.generation_time_ms)
        if usage := event.usage:
            counted = max(counted, _known(usage.completion_tokens))
            self.prompt_tokens = _known(usage.prompt_tokens)
            if usage.prompt_tokens_details:
                self.cached_tokens = _known(usage.prompt_tokens_details.cached_tokens)
        self.output_tokens = max(self.output_tokens, counted)
        return counted


def _has_output(delta: _Delta | None) -> bool:
    return delta is not None and bool(
        delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls
    )


def _known(count: int | None) -> int:
    return UNKNOWN if count is None else count


def _to_ns(millis: float | None) -> int:
    return UNKNOWN if millis is None or millis < 0 else round(millis * 1e6)
