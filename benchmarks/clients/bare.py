"""The least that a streaming client can do: parse each event and keep its time in a list.

python bare.py aiohttp|uvloop URL STREAMS REQUESTS TOKENS
"""

import asyncio
import json
import sys
import time
from statistics import fmean
from urllib.parse import urlsplit

import uvloop

PATH = "/v1/chat/completions"


def has_token(line):
    return line.startswith(b"data: {") and json.loads(line[6:])["choices"]


async def with_aiohttp(url, body, streams, waiting, answers):
    import aiohttp

    async def stream(session):
        for _ in waiting:
            answers.append(times_s := [time.monotonic()])
            async with session.post(url + PATH, json=body) as response:
                rest = b""
                async for data in response.content.iter_any():
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        if has_token(line):
                            times_s.append(time.monotonic())

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(stream(session) for _ in range(streams)))


async def with_uvloop(url, body, streams, waiting, answers):
    import httptools

    target, payload, loop = urlsplit(url), json.dumps(body), asyncio.get_running_loop()
    request = f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(payload)}\r\n\r\n{payload}"

    class Reader(asyncio.Protocol):
        def __init__(self):
            self.data_received = httptools.HttpResponseParser(self).feed_data
            self.rest = b""

        def on_body(self, data):
            *lines, self.rest = (self.rest + data).split(b"\n")
            for line in lines:
                if has_token(line):
                    self.times_s.append(time.monotonic())

        def on_message_complete(self):
            self.ended.set_result(None)

    async def stream():
        transport, reader = await loop.create_connection(Reader, target.hostname, target.port)
        for _ in waiting:
            reader.times_s, reader.ended = [time.monotonic()], loop.create_future()
            answers.append(reader.times_s)
            transport.write(request.encode())
            await reader.ended

    await asyncio.gather(*(stream() for _ in range(streams)))


def main(kind, url, streams, requests, tokens):
    messages = [{"role": "user", "content": "word " * 32}]
    body = {"model": "mock", "messages": messages, "max_tokens": int(tokens), "stream": True}
    answers = []
    job = url, body, int(streams), iter(range(int(requests))), answers
    uvloop.run((with_aiohttp if kind == "aiohttp" else with_uvloop)(*job))
    ttft_ms = 1000 * fmean(times_s[1] - times_s[0] for times_s in answers)
    tpot_ms = 1000 * fmean((t[-1] - t[1]) / (len(t) - 2) for t in answers)
    print(json.dumps([ttft_ms, tpot_ms]))


if __name__ == "__main__":
    main(*sys.argv[1:])
