"""A baseline to compare with: vllm-doctor, on the /metrics page saved in mid-case."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import msgspec

from stallscope.errors import InputError

# Its other rules name a symptom, such as a high TTFT, and so neither hit nor miss.
_CAUSES = {
    "queue_pressure": "queueing",
    "queue_latency": "queueing",
    "kv_cache_pressure": "kv-preemption",
    "preemption_pressure": "kv-preemption",
    "prefix_cache_efficiency": "prefix-cache-miss",
}


class _Check(msgspec.Struct):
    id: str
    finding: object = None


class _Report(msgspec.Struct):
    checks: list[_Check]


def run_vllm_doctor(program: Path, page: bytes, *, shares_text: bool) -> list[str]:
    """The causes that it names, in its own order.

    It takes any low hit rate for a fault, so that rule applies only to a load that `shares_text`.
    """
    with _serving(page) as url, tempfile.TemporaryDirectory() as home:
        try:
            output = subprocess.run(
                [program.absolute(), "diagnose", url, "--output", "json"],
                env={"PATH": os.environ.get("PATH", ""), "HOME": home, "DO_NOT_TRACK": "1"},
                cwd=home,
                capture_output=True,
                timeout=60,
            ).stdout
            checks = msgspec.json.decode(output, type=_Report).checks
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise InputError(f"{program} gave no report: {error}") from error
    named = dict.fromkeys(_CAUSES[c.id] for c in checks if c.finding and c.id in _CAUSES)
    return [cause for cause in named if shares_text or cause != "prefix-cache-miss"]


@contextmanager
def _serving(page: bytes) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/metrics"
        finally:
            server.shutdown()
