"""A mock server to start by a command. A step takes the longer of its host's and device's time."""

import argparse
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from mock_server import MockServer

parser = argparse.ArgumentParser()
for flag, default in (("--port", 0), ("--host-ms", 30), ("--device-ms", 30), ("--bias", 0)):
    parser.add_argument(flag, type=int, default=default)
parser.add_argument("--crash", action="store_true")
parser.add_argument("--drop-every", type=int)
options = parser.parse_args()
with Path("pids").open("a") as pids:
    print(os.getpid(), file=pids)
if options.crash:
    sys.exit("RuntimeError: CUDA out of memory")
with MockServer(port=options.port) as server:
    server.first_s, server.gap_s = 0.001, max(options.host_ms, options.device_ms) / 1000
    server.logprob = -1.0 - options.bias
    if every := options.drop_every:
        server.script = lambda number: server.answer(4) if number % every else ()
    time.sleep(600)
