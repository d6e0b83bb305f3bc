"""Runs the shipped alert rules in a real Prometheus, against two real llama.cpp servers.

    python benchmarks/alerting.py OUT_DIR

One is healthy. The other has a CPU quota, which also makes its requests queue. It needs root,
`prometheus` on PATH, two quiet CPUs and about four minutes.
"""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

from stallscope import analyse
from stallscope.engines.address import parse_address
from stallscope.lab.faults import cpu_quota
from stallscope.lab.processes import child, spare_cpu
from stallscope.lab.servers import free_port, llama_server

RULES = Path(__file__).parents[1] / "deploy" / "alerts.yml"
STALLSCOPE = [sys.executable, "-m", "stallscope"]
LOAD = "--endpoint completions --input-tokens 8 --output-tokens 12 --warmup 0 --arrival constant"
RATES = {"healthy": 0.3, "quota": 0.9}
MAX_S = 270


def start_watch(stack, out, name):
    server, port = stack.enter_context(llama_server(slots=1)), free_port()
    if name == "quota":
        stack.enter_context(cpu_quota(server, 0.3))
    else:
        # Both are pinned to the same CPU at first.
        for thread in Path(f"/proc/{server.pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), os.sched_getaffinity(0) - {spare_cpu()})
    load = [*LOAD.split(), f"--rate={RATES[name]}", f"--duration={MAX_S + 30}", "--no-html"]
    stack.enter_context(
        child([*STALLSCOPE, "bench", server.url, *load, f"--out={out}/{name}-load"])
    )
    command = [*STALLSCOPE, "watch", server.url, f"--prometheus={port}", f"--out={out}/{name}"]
    log = stack.enter_context((out / f"{name}.log").open("wb"))
    watch = stack.enter_context(child(command, log=log))
    stack.callback(watch.wait)
    stack.callback(watch.send_signal, signal.SIGTERM)
    return {"targets": [f"127.0.0.1:{port}"], "labels": {"instance": name}}


def start_prometheus(stack, out, targets):
    config = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "stallscope", "static_configs": targets}],
    }
    (out / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={out}/prometheus.yml", f"--storage.tsdb.path={out}/data"
    stack.enter_context(child(["prometheus", *flags, f"--web.listen-address={address}"]))
    return parse_address(f"http://{address}")


def ask(prometheus, path):
    return json.loads(prometheus.get(f"/api/v1/{path}", 30).body)["data"]


def main(out):
    out.mkdir(parents=True)
    with ExitStack() as stack:
        prometheus = start_prometheus(stack, out, [start_watch(stack, out, n) for n in RATES])
        began_s, before = time.monotonic(), []
        while time.monotonic() - began_s < MAX_S and not any("firing" in a for a in before):
            time.sleep(5)
            alerts = ask(prometheus, "alerts")["alerts"]
            now = sorted(
                (a["labels"]["instance"], a["state"], a["annotations"]["summary"]) for a in alerts
            )
            if now != before:
                print(f"{time.monotonic() - began_s:.0f} s: {now}", flush=True)
            before = now
        for query in "max_over_time(stallscope_figures_age_seconds[1h])", "scrape_duration_seconds":
            rows = ask(prometheus, f"query?{urlencode({'query': query})}")["result"]
            print(query, [round(float(row["value"][1]), 3) for row in rows])
    for name in RATES:
        result = analyse(out / name, html=False)
        print(name, result.verdict, [out for out in result.ruled_out if out.cause == "queueing"])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
