"""Splits a trace of any size into blocks of whole events.

A block ends at the last likely end of an event. If it then decodes as an array, the guess was
right, since text that stops inside a string or an object cannot. If not, it is decoded event by
event.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from stallscope.errors import InputError
from stallscope.traces.limits import MAX_EVENT_BYTES, MAX_METADATA_BYTES
from stallscope.traces.pytorch.events import Event, EventDecoder, repaired
from stallscope.traces.source import TRUNCATED_AT_START, NoTraceError, Source

BLOCK_BYTES = 2**19

_ARRAY = re.compile(rb"\s*\[")
_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_KEY = r'"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)"'
_LIKELY_END = re.compile(rb"(?s:.*)}(?=\s*+,\s*+{\s*+" + _KEY.encode() + rb")")
_NEXT_END = re.compile(r"}(?=\s*+,\s*+{\s*+" + _KEY + r'|\s*+]\s*+(?:}|,\s*+"))')
_GAP = re.compile(r"[ \t\r\n,]*")
_BYTE_GAP = re.compile(_GAP.pattern.encode())
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ArithmeticError)
# Only the value's end is wanted, and `int` would refuse a very long number.
_skip_value = json.JSONDecoder(strict=False, parse_int=len).raw_decode


class EventStream:
    """After its last block, `metadata` is the text around the events."""

    def __init__(self, source: Source, block_bytes: int = BLOCK_BYTES) -> None:
        self.metadata = b""
        self.cut_short = True
        self.skipped = 0
        self._source = source
        self._block_bytes = block_bytes
        self._decode = EventDecoder()
        self._buffer = bytearray()
        self._closed = False

    def __iter__(self) -> Iterator[list[Event]]:
        # glibc keeps twice the largest buffer that it has seen freed. With less, each block's
        # pages go back to the system and are faulted in again, for a fifth of the time.
        bytes(8 * self._block_bytes)
        self._read_head()
        more = True
        while more and not self._closed:
            more = self._read_more()
            events = self._decode_block() if more else None
            yield self._decode_each() if events is None else events
            if len(self._buffer) > MAX_EVENT_BYTES and not self._closed:
                raise self._over_limit("an event", MAX_EVENT_BYTES)
        if self._closed:
            self._read_tail()

    def _read_more(self) -> bool:
        # Doubling keeps the work on one long event linear.
        data = self._source.stream.read(max(self._block_bytes, len(self._buffer)))
        self._buffer += data
        return bool(data)

    def _read_head(self) -> None:
        while len(self._buffer) < MAX_METADATA_BYTES and self._read_more():
            if found := _ARRAY.match(self._buffer):
                del self._buffer[: found.end()]
                return
            if found := _EVENTS.search(self._buffer):
                self.metadata = bytes(self._buffer[: found.end()])
                del self._buffer[: found.end()]
                return
        cut = self._source.truncated or not self._buffer.rstrip().endswith(b"}")
        if cut and len(self._buffer) < MAX_METADATA_BYTES:
            reason = TRUNCATED_AT_START
        else:
            reason = (
                "is JSON without `traceEvents`, so not a profiler's trace; "
                "give the file that `export_chrome_trace` wrote"
            )
        raise NoTraceError(self._source.path, reason)

    def _read_tail(self) -> None:
        while len(self._buffer) <= MAX_METADATA_BYTES and self._read_more():
            pass
        if _EVENTS.search(self._buffer):
            raise InputError(f"{self._source.path} is several traces joined; give them one by one")
        if len(self._buffer) > MAX_METADATA_BYTES:
            raise self._over_limit("text after its events", MAX_METADATA_BYTES)
        tail = self._buffer.strip()
        whole = tail.count(b"}") > tail.count(b"{") if self.metadata else not tail
        self.cut_short = self._source.truncated or not whole
        self.metadata += tail

    def _decode_block(self) -> list[Event] | None:
        gap = _BYTE_GAP.match(self._buffer)
        end = _LIKELY_END.match(self._buffer)
        if not gap or not end:
            return None
        with suppress(*_DECODE_ERRORS):
            array = b"".join([b"[", memoryview(self._buffer)[gap.end() : end.end()], b"]"])
            events = self._decode(array)
            del self._buffer[: end.end()]
            return events
        return None

    def _decode_each(self) -> list[Event]:
        # Latin-1 has one character for each byte, so the offsets are the same.
        text = self._buffer.decode("latin-1")
        texts, done = [], 0
        while (gap := _GAP.match(text, done)) and (start := gap.end()) < len(text):
            if text[start] == "]":
                self._closed, done = True, start + 1
                break
            end, valid = self._end_of_event(text, start)
            if end is None:
                break
            texts.append(text[start:end].encode("latin-1"))
            done = end
            if not valid:
                # An error counts the lines before it, which would be quadratic.
                text, done = text[done:], 0
        del self._buffer[: len(self._buffer) - len(text) + done]
        return [event for each in texts for event in self._decode_one(each)]

    def _end_of_event(self, text: str, start: int) -> tuple[int | None, bool]:
        try:
            return _skip_value(text, start)[1], True
        except RecursionError:
            raise InputError(f"{self._source.path} is nested too deeply to be a trace") from None
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string"):
                return None, False
            found = _NEXT_END.search(text, error.pos)
            return found.end() if found else None, False

    def _decode_one(self, text: bytes) -> list[Event]:
        with suppress(*_DECODE_ERRORS):
            return self._decode(b"[%b]" % text)
        for attempt in repaired(text):
            with suppress(*_DECODE_ERRORS):
                return self._decode(b"[%b]" % attempt)
        self.skipped += 1
        return []

    def _over_limit(self, what: str, limit_bytes: int) -> InputError:
        return InputError(
            f"{self._source.path} has {what} over the limit of {limit_bytes // 2**20} MiB; "
            "it is damaged, or not a profiler's trace"
        )
