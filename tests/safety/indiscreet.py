"""A mock server that logs all it is given, and quotes a request in every second answer's error."""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from mock_server import MockServer, data, event

print("INFO arguments", sys.argv, "environment", dict(os.environ))
if "--crash" in sys.argv:
    sys.exit(f"ValueError: cannot use {sys.argv[2:]} with {os.environ['DATABASE']}")


def answer(number):
    body, headers = server.bodies[number], dict(server.headers[number])
    print("INFO request", body, headers)
    refusal = f"invalid input {body['messages']} {headers['Authorization']} {headers.get('X-Team')}"
    if number == 1:
        yield data({"error": {"message": refusal}})
    else:
        yield event("plantedanswer")
        yield from server.answer(2)


with MockServer(port=int(sys.argv[1])) as server:
    server.script, server.logprob = answer, -1.0
    time.sleep(600)
