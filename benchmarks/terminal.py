"""How long --help takes beside bare Python, and what the live view costs a load on a terminal."""

import os
import pty
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path

from stallscope import Load
from stallscope.cli.examples import EXAMPLES
from stallscope.cli.live import live_view
from stallscope.engines.address import parse_address
from stallscope.lab.processes import child
from stallscope.lab.servers import free_port
from stallscope.workflows.api import analyse
from stallscope.workflows.live_stats import LiveStats
from stallscope.workflows.recording import record

HELP_ROUNDS, VIEW_ROUNDS = 7, 5
LOAD = Load(concurrency=128, duration=3, output_tokens=64, workers=1)


def took_s(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def help_times():
    commands = {"bare Python": ("-c", "pass")}
    commands |= {
        f"{name} --help": ("-m", "stallscope", *name.split(), "--help") for name in EXAMPLES
    }
    rounds = [{name: took_s(*c) for name, c in commands.items()} for _ in range(HELP_ROUNDS)]
    medians_s = {name: statistics.median(r[name] for r in rounds) for name in commands}
    for name, median_s in medians_s.items():
        print(f"{name.strip():24} {median_s:.3f} s  {median_s / medians_s['bare Python']:.1f}x")


def drain(descriptor):
    with suppress(OSError):
        while os.read(descriptor, 2**16):
            pass


def loaded(url, progress):
    with tempfile.TemporaryDirectory() as scratch:
        began_s = time.process_time()
        run = record(parse_address(url), LOAD, None, out=Path(scratch), progress=progress).path
        cpu_s = time.process_time() - began_s
        stage = analyse(run, html=False).stages[0]
    return {
        "CPU us a token": 1e6 * cpu_s / stage.output_tokens,
        "tokens a second": stage.output_tokens_per_s,
        "mean e2e ms": stage.e2e_ms.mean,
        "p99 chunk gap ms": stage.chunk_gap_ms.p99,
    }


def view_cost():
    port, (screen, terminal) = free_port(), pty.openpty()
    threading.Thread(target=drain, args=(screen,), daemon=True).start()
    os.environ["TERM"] = "xterm"
    script = Path(__file__).parent / "clients/paced_server.py"
    url, plain, viewed = f"127.0.0.1:{port}", [], []
    with child([sys.executable, script, "--host=127.0.0.1", f"--port={port}"]):
        time.sleep(1)
        loaded(url, None)
        with os.fdopen(terminal, "w") as stderr, redirect_stderr(stderr):
            for _ in range(VIEW_ROUNDS):
                plain.append(loaded(url, None))
                with live_view("Starting") as view:
                    viewed.append(loaded(url, LiveStats(view.show)))
    for name in plain[0]:
        ratios = [b[name] / a[name] for a, b in zip(plain, viewed, strict=True)]
        print(
            f"{name:24} {statistics.median(a[name] for a in plain):8.1f} without the view; with it "
            f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    help_times()
    view_cost()
