"""Reads a response's body: server-sent events, wherever its reads end, or one document."""

import msgspec
import webencodings

from stallscope.load.wire.answer import Answer
from stallscope.load.wire.events import Decode, Event, decode_event

MAX_EVENT_BYTES = 16 * 2**20

_NEWLINE, _RETURN = b"\n\r"
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class StreamError(Exception):
    """The stream failed. `kind` is stored; `said` is the server's text, for the message only."""

    def __init__(self, kind: str, said: bytes) -> None:
        super().__init__(kind)
        self.kind = kind
        self.said = said


class StreamParser:
    """An event is read as soon as its data line is whole, without waiting for the blank line."""

    def __init__(self, answer: Answer, decode: Decode = decode_event) -> None:
        self.done = False
        self._answer, self._decode = answer, decode
        self._partial = bytearray()
        # The data so far of an event that spans several lines, or is an error.
        self._held = bytearray()
        self._is_error = False
        self._after_return = False
        self._between_events = True

    def feed(self, data: bytes, time_ns: int) -> None:
        # Nearly every read is one whole event.
        if (
            self._between_events
            and data.startswith(b"data:")
            and data[data.find(_NEWLINE) :] == b"\n\n"
            and _RETURN not in data
        ):
            try:
                event = self._decode(payload := data[5:])
            except _MALFORMED:
                pass
            else:
                self._read_event(event, payload, time_ns)
                return
        self._feed_lines(data, time_ns)
        self._between_events = not (
            self._partial or self._held or self._is_error or self._after_return or self.done
        )

    def close(self, time_ns: int) -> None:
        self.feed(b"\n\n", time_ns)

    def _feed_lines(self, data: bytes, time_ns: int) -> None:
        if self._after_return or _RETURN in data:
            data = self._plain_newlines(data)
        lines = data.split(b"\n")
        rest = lines.pop()
        if self._partial and lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        for line in lines:
            if line:
                self._read_line(line, time_ns)
            elif self._held or self._is_error:
                self._read_held(time_ns)
        if rest and not self.done:
            self._partial += rest
            _check_size(len(self._partial))

    def _plain_newlines(self, data: bytes) -> bytes:
        if not data:
            return data
        after_return, self._after_return = self._after_return, data.endswith(b"\r")
        data = data.removeprefix(b"\n") if after_return else data
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _read_line(self, line: bytes, time_ns: int) -> None:
        if self.done:
            return
        if len(line) > MAX_EVENT_BYTES:
            _check_size(len(line))
        if not line.startswith(b"data:"):
            self._read_other_field(line, time_ns)
            return
        payload = line[5:]
        if not (self._held or self._is_error):
            try:
                event = self._decode(payload)
            except _MALFORMED:
                self.done = payload.strip() == b"[DONE]"
            else:
                self._read_event(event, payload, time_ns)
                return
        if not self.done and payload.strip():
            self._held += payload + b"\n"
            _check_size(len(self._held))

    def _read_other_field(self, line: bytes, time_ns: int) -> None:
        field, _, value = line.partition(b":")
        # The protocol allows a byte order mark before the first field.
        name = "event" if field == b"event" else webencodings.decode(field, "utf-8")[0]
        if name == "error":
            raise StreamError("error-event", value)
        if name == "event":
            self._is_error = value.strip() == b"error"
        elif name == "data":
            self._read_line(b"data:" + value, time_ns)

    def _read_held(self, time_ns: int) -> None:
        payload = bytes(self._held)
        self._held.clear()
        if self._is_error:
            raise StreamError("error-event", payload)
        try:
            event = self._decode(payload)
        except _MALFORMED as error:
            raise StreamError("bad-stream", f"an event is malformed: {error}".encode()) from error
        self._read_event(event, payload, time_ns)

    def _read_event(self, event: Event, payload: bytes, time_ns: int) -> None:
        if event.error or event.kind == "error":
            raise StreamError("error-event", payload)
        # Progress events can carry the timings of the slot's previous request.
        if not event.prompt_progress:
            self._answer.read(event, time_ns)


class DocumentParser:
    """For an answer that is not streamed."""

    done = False

    def __init__(self, answer: Answer, decode: Decode) -> None:
        self._answer, self._decode, self._pieces = answer, decode, list[bytes]()

    def feed(self, data: bytes, time_ns: int) -> None:
        self._pieces.append(data)

    def close(self, time_ns: int) -> None:
        body = b"".join(self._pieces)
        self._pieces.clear()
        try:
            event = self._decode(body)
        except _MALFORMED as error:
            raise StreamError("bad-stream", f"the answer is malformed: {error}".encode()) from error
        if event.error or event.kind == "error":
            raise StreamError("error-event", body)
        self._answer.read(event, time_ns)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_EVENT_BYTES:
        raise StreamError("bad-stream", b"a line or an event is over the limit of 16 MiB")
