"""A mock server that follows a table: a step takes as many milliseconds as its `block_m`."""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from mock_server import MockServer, event, usage
from stallscope.run.tuning import range_at
from stallscope.tuning import TABLE_VARIABLE, messages
from stallscope.tuning.tables import read_table

path, mood = os.environ.get(TABLE_VARIABLE), os.environ.get("MOOD")
ranges = read_table(Path(path)).tuned if path else []
if path and mood == "crashes":
    sys.exit("RuntimeError: CUDA out of memory")
if "humming" in sys.argv:
    sys.exit("ValueError: humming is not installed")
if path:
    print(f"{messages.REFUSED} it is for another GPU" if mood == "refuses" else messages.CONFIRMED)
    print(messages.GRAPHS, 1, 2, 4, 8)


default_ms = 48 if "marlin" in sys.argv else 16


def answer(number):
    if number % 2 and (mood == "always drops" or (path and mood == "drops")):
        return
    tokens = min(server.bodies[number]["max_tokens"], 3)
    for _ in range(tokens):
        time.sleep(0.002)
        span = range_at(ranges, server.in_flight)
        time.sleep((span.config["block_m"] if span else default_ms) / 1000)
        yield event()
    yield event("", "length") + usage(
        tokens, prompt_tokens=len(server.bodies[number]["prompt"].split())
    )


with MockServer(port=int(sys.argv[2])) as server:
    server.script, server.logprob = answer, -3.0 if path and mood == "errs" else -1.0
    time.sleep(600)
