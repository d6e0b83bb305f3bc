"""Streams vLLM-shaped chunks at a fixed interval, and keeps its own record of each request.

`GET /record` returns the record so far and clears it. A step takes the longer of `--host-ms` and
`--device-ms`, and `--drift` lengthens it by that share each second.
"""

import argparse
import asyncio
import json
import time

import httptools
import uvloop

FIRST_S, GAP_S = 0.05, 0.015

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_ENVELOPE = {
    "id": "chatcmpl-9f3b1c2d4e5f60718293a4b5c6d7e8f9",
    "object": "chat.completion.chunk",
    "created": 1790000000,
    "model": "mock",
}


def framed(payload):
    line = f"data: {payload}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(line), line)


def event(**fields):
    return framed(json.dumps(_ENVELOPE | fields, separators=(",", ":")))


def token_and_last(**content):
    choice = {"index": 0, **content, "logprobs": None}
    return [event(choices=[choice | {"finish_reason": finish}]) for finish in (None, "length")]


_CHAT, _TEXT = token_and_last(delta={"content": " word"}), token_and_last(text=" word")


class Handler(asyncio.Protocol):
    def __init__(self, record, pace):
        self._record, self._pace = record, pace
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_url(self, url):
        self._path, self._body = url, b""

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        if self._parser.get_method() == b"POST":
            body = json.loads(self._body)
            self._tokens = self._left = body.get("max_completion_tokens") or body["max_tokens"]
            self._token, self._last = _CHAT if "messages" in body else _TEXT
            self._arrived_s = time.monotonic()
            self._transport.write(_HEAD)
            self._stretch = self._pace()
            asyncio.get_running_loop().call_later(FIRST_S * self._stretch, self._send)
        elif self._path == b"/record":
            self._reply(200, self._record)
            self._record.clear()
        else:
            known = self._path in (b"/health", b"/v1/models")
            self._reply(200 if known else 404, {"data": [{"id": "mock", "object": "model"}]})

    def _send(self):
        now_s = time.monotonic()
        if self._transport.is_closing():
            return
        if self._left == self._tokens:
            self._first_s = now_s
        self._left -= 1
        if self._left:
            self._transport.write(self._token)
            due_s = self._first_s + (self._tokens - self._left) * GAP_S * self._stretch
            asyncio.get_running_loop().call_later(max(due_s - now_s, 0.001), self._send)
            return
        counts = {"prompt_tokens": 32, "completion_tokens": self._tokens}
        usage = event(choices=[], usage=counts | {"total_tokens": 32 + self._tokens})
        self._transport.write(self._last + usage + framed("[DONE]") + b"0\r\n\r\n")
        self._record.append((self._arrived_s, self._first_s, now_s, self._tokens))

    def _reply(self, status, document):
        body = json.dumps(document).encode()
        head = b"HTTP/1.1 %d .\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, len(body)) + body)


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--host-ms", type=float, default=1000 * GAP_S)
    parser.add_argument("--device-ms", type=float, default=0)
    parser.add_argument("--drift", type=float, default=0)
    options, record, started_s = parser.parse_args(), [], time.monotonic()

    def pace():
        step_s = max(options.host_ms, options.device_ms) / 1000
        return step_s / GAP_S * (1 + options.drift * (time.monotonic() - started_s))

    server = await asyncio.get_running_loop().create_server(
        lambda: Handler(record, pace), options.host, options.port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
