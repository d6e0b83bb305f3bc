import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from stallscope.engines.address import parse_address
from stallscope.observe.listener import find_server

NAMED = """
import socket, sys
open("/proc/self/comm", "w").write(sys.argv[1])
listening = socket.create_server(("127.0.0.1", 0))
print(listening.getsockname()[1], flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("listener", "sibling", "is_parent"),
    [
        ("vllm-rs", "VLLM::EngineCor", True),
        ("vllm-rs", "python", False),
        ("nginx", "VLLM::EngineCor", False),
    ],
)
def test_a_front_end_beside_its_engine_leads_to_their_parent(listener, sibling, is_parent):
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        both = [
            stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", NAMED, n], **pipes))
            for n in (listener, sibling)
        ]
        port, _ = (int(process.stdout.readline()) for process in both)
        root = find_server(parse_address(f"127.0.0.1:{port}"), None)
    assert root == (os.getpid() if is_parent else both[0].pid)
