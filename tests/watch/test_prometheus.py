"""A real Prometheus scrapes real watches, and runs the shipped rules and dashboard on them."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import monitoring
import msgspec
import pytest
from prometheus_client import generate_latest

from stallscope import analyse
from stallscope.lab.servers import free_port
from stallscope.run.stored import read_manifest
from stallscope.run.watch import WatchManifest
from stallscope.workflows.watch.endpoint import serving
from stallscope.workflows.watch.exposition import Exposition
from stallscope.workflows.watch.status import Status
from stallscope.workflows.watch.summary import Summary
from support import causes, unpack, wait_until

pytestmark = pytest.mark.needs("prometheus")

DEPLOY = Path(__file__).parents[2] / "deploy"
WATCHES = ("healthy", "idle", "quota-makes-queue", "neighbour", "paused", "one-slot")
MODEL = 'a"} 1\nstallscope_server_up 0 \\ \x1b[2J <b>模型</b>'


def ask(url, path, **parameters):
    return json.loads(monitoring.ask(url, path, **parameters))["data"]


def start_prometheus(stack, directory, ports):
    targets = [
        {"targets": [f"127.0.0.1:{port}"], "labels": {"instance": name}}
        for name, port in ports.items()
    ]
    config = {
        "rule_files": [str(DEPLOY / "alerts.yml")],
        "scrape_configs": [{"job_name": "w", "scrape_interval": "1s", "static_configs": targets}],
    }
    return stack.enter_context(monitoring.prometheus(directory, config))


def test_the_rules_and_the_dashboard_agree_with_the_verdicts(tmp_path):
    runs, statuses, ports = unpack("watch", tmp_path), {name: Status() for name in WATCHES}, {}
    with ExitStack() as stack:
        for name, status in statuses.items():
            ports[name] = free_port()
            stack.enter_context(serving("127.0.0.1", ports[name], Exposition(status)))
        url = start_prometheus(stack, tmp_path, ports)

        def query(expression):
            return ask(url, "query", query=expression)["result"]

        wait_until(lambda: len(query("stallscope_watched_seconds_total")) == len(WATCHES))
        for name, status in statuses.items():
            manifest = read_manifest(runs / name, WatchManifest)
            summary = Summary(runs / name, manifest.started_ns)
            summary.fold(1)
            status.server = msgspec.structs.replace(manifest.server, models=(MODEL,))
            status.is_up = lambda: True
            status.settle(summary.totals)
        settled = "stallscope_watched_seconds_total > 0"
        wait_until(lambda: len(query(settled)) == len(WATCHES))

        rules = ask(url, "rules")["groups"][0]["rules"]
        raised = {
            (rule["name"], row["metric"]["instance"], row["metric"].get("cause"))
            for rule in rules
            for row in query(rule["query"])
        }
        verdicts = {name: analyse(runs / name, html=False) for name in WATCHES}
        found = {("StallscopeTimeLost", n, c) for n in WATCHES for c in causes(verdicts[n])}
        assert raised == found and len(found) == 4

        (finding,) = verdicts["paused"].findings
        (lost,) = query('stallscope_lost_seconds_total{instance="paused",cause="process-paused"}')
        assert float(lost["value"][1]) == pytest.approx(finding.lost_seconds)
        (info,) = query('stallscope_info{instance="paused",model!=""}')
        assert info["metric"]["model"] == MODEL.replace("\n", r"\n").replace("\x1b", r"\x1b")

        for panel in json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                expression = target["expr"].replace("$instance", "paused")
                rows = query(expression.replace("$__rate_interval", "4m").replace("$__range", "3h"))
                assert rows and all(float(row["value"][1]) >= 0 for row in rows), panel["title"]


def promtool(*arguments, stdin=b""):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_promtool_accepts_the_page_and_the_example():
    promtool("check", "metrics", stdin=generate_latest(Exposition(Status())))
    promtool("check", "config", DEPLOY / "prometheus.yml")


def test_the_alerts_fire_when_they_should():
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))
