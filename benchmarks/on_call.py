"""What `watch` prints, and when, as faults come and go in a server of yours on this host.

    python benchmarks/on_call.py URL PID OUT SECONDS FAULT...

The faults are paused, gpu_neighbour, refused and long_prompts. Each lasts SECONDS, after as many
quiet ones. OUT also gets the server's metrics, which `history` can be given through Prometheus.
"""

import json
import lzma
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stallscope.engines.address import parse_address
from stallscope.lab import faults
from stallscope.lab.cgroups import tree_of
from stallscope.lab.servers import LabServer
from stallscope.lab.timing import Timing, switched

SCRAPE_S = 3


@contextmanager
def every(seconds, action):
    def repeat():
        while not ended.wait(seconds):
            action()

    ended, thread = threading.Event(), threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def paused(server, stack):
    stop = faults.stopper([process.pid for process in tree_of(server.pid)])
    return switched(stop, Timing(off_s=0.8, on_s=1.5, repeats=True))


def gpu_neighbour(server, stack):
    stop = faults.stopper([stack.enter_context(faults.gpu_neighbour())])
    return switched(lambda on: stop(not on), Timing())


def refused(server, stack):
    body = json.dumps({"prompt": "Hello", "max_tokens": 10**7}).encode()
    return every(0.3, lambda: parse_address(server.url).post("/v1/completions", 10, body))


def long_prompts(server, stack):
    return faults.other_client(server, input_tokens=3500, streams=4)


def main(server, out, seconds, names):
    def scrape():
        print(json.dumps([time.time(), address.get("/metrics", 30).body.decode()]), file=pages)

    address, periods = parse_address(server.url), []
    with ExitStack() as stack:
        pages = stack.enter_context(lzma.open(out / "pages.jsonl.xz", "wt", preset=1))
        injections = {name: globals()[name](server, stack) for name in names}
        stack.enter_context(
            faults.other_client(server, input_tokens=64, output_tokens=128, streams=4)
        )
        stack.enter_context(every(SCRAPE_S, scrape))
        command = [sys.executable, "-m", "stallscope", "watch", server.url, "--out", out / "run"]
        watch = stack.enter_context(subprocess.Popen([*command, "--no-html"]))
        stack.callback(watch.send_signal, signal.SIGINT)
        time.sleep(2 * seconds)
        for name, injection in injections.items():
            print(f"{time.strftime('%X')} > {name}", flush=True)
            with injection:
                start_s = time.time()
                time.sleep(seconds)
            periods.append({"kind": name, "start_s": start_s, "end_s": time.time()})
            (out / "truth.json").write_text(json.dumps(periods))
            print(f"{time.strftime('%X')} > quiet", flush=True)
            time.sleep(seconds)


if __name__ == "__main__":
    url, pid, folder, length_s, *chosen = sys.argv[1:]
    Path(folder).mkdir(parents=True)
    main(LabServer(url, int(pid), sys.stdin.buffer), Path(folder), float(length_s), chosen)
