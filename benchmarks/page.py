"""Records a million chunks, and opens their page beside a Plotly page of its gaps alone.

Usage: page.py OUT. It needs chromium on the PATH, and plotly. A run already in OUT is used again.
"""

import json
import re
import shutil
import statistics
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from plotly import graph_objects

from stallscope import Load, analyse, diagnose
from stallscope.lab.servers import free_port

PACED = [sys.executable, str(Path(__file__).parent / "clients" / "paced_server.py")]
LOAD = Load(concurrency=250, requests=8000, input_tokens=8, output_tokens=125)
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
ROUNDS = 5


def record(run):
    port = str(free_port())
    launch = [*PACED, "--host", "127.0.0.1", "--port", port]
    diagnose(f"127.0.0.1:{port}", LOAD, launch=launch, out=run, html=False)


def write_peer(page, peer):
    data = re.search(r'id="timeline-data">(.*?)</script>', page.read_text("utf-8"))[1]
    (gaps,) = json.loads(data)["lanes"][0]["spikes"]
    line = graph_objects.Scatter(x=gaps["starts_s"], y=gaps["lengths_ms"])
    graph_objects.Figure(line).write_html(peer)


def opening_s(browser, file):
    with browser.new_context() as context:
        page, began = context.new_page(), time.monotonic()
        page.goto(file.absolute().as_uri())
        page.evaluate(PAINTED)
        return time.monotonic() - began


def main(out):
    run, peer = out / "run", out / "plotly.html"
    if not run.exists():
        record(run)
    print(f"{analyse(run).stages[0].output_tokens:,} chunks")
    write_peer(run / "report.html", peer)
    files = {"stallscope": run / "report.html", "Plotly": peer}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rounds = [[opening_s(browser, file) for file in files.values()] for _ in range(ROUNDS)]
    medians_s = list(map(statistics.median, zip(*rounds, strict=True)))
    for (name, file), seconds in zip(files.items(), medians_s, strict=True):
        print(f"{name}: {file.stat().st_size / 1e6:.1f} MB, painted after {seconds:.2f} s")
    print(f"stallscope over Plotly: {medians_s[0] / medians_s[1]:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
