"""A mock server that writes down each request as it arrives: `logging_server.py HOST PORT FILE`."""

import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from mock_server import MockServer

host, port, notes = sys.argv[1:]


def answer(number):
    body = server.bodies[number]
    with Path(notes).open("a") as file:
        file.write(json.dumps([body["messages"], body["max_tokens"]]) + "\n")
    yield from server.answer(body["max_tokens"])


with MockServer(host, port=int(port)) as server:
    server.script, server.pages["/health"], server.gap_s = answer, {}, 0.02
    time.sleep(3600)
