"""A load from a real Ray cluster of three hosts, whose clocks are days apart."""

from pathlib import Path

import numpy as np
import pytest

from stallscope import analyse
from stallscope.run.reader import read_run
from stallscope.run.tables import Request
from stallscope.signals.requests import read_requests
from support import COMMAND, wait_until, warns

pytestmark = pytest.mark.xdist_group("ray")


def test_workers_follow_one_schedule_on_one_clock(testbed, server):
    load = ("--rate", 20, "--requests", 30, "--seed", 3, "--output-tokens", "2-9", "--no-html")
    testbed.hosts[0].run(*COMMAND, "bench", server.url, *load, "--out", "alone")
    result = testbed.run("bench", server.url, *load, "--workers", 3, "--out", "spread")

    sent = server.requests()
    assert len(set(sent[:30])) == 30 and sorted(sent[:30]) == sorted(sent[30:])
    assert [(h["name"], h["workers"]) for h in result["hosts"]] == [
        (h.name, 1) for h in testbed.hosts
    ]
    for host, made in zip(result["hosts"], testbed.hosts, strict=True):
        assert abs(host["clock_offset_ms"] - 1000 * made.ahead_s) <= host["clock_error_ms"]
    alone, spread = (read_requests(read_run(Path(name)))[0] for name in ("alone", "spread"))
    due_s = [np.sort(each.scheduled_s) - each.scheduled_s.min() for each in (alone, spread)]
    assert due_s[1] == pytest.approx(due_s[0], abs=0.1)
    stage = result["stages"][0]
    assert stage["requests"]["ok"] == 30
    assert stage["e2e_ms"]["p50"] == pytest.approx(
        1000 * np.median(spread.last_s - spread.scheduled_s), rel=0.1
    )
    assert not list(testbed.folder.glob("stallscope-parts-*"))


def test_a_killed_worker_leaves_every_request_counted_once(testbed, server):
    load = ("--concurrency", 6, "--workers", 3, "--requests", 48, "--output-tokens", 20)
    with testbed.start("bench", server.url, *load, "--out", "run", "--no-html") as process:
        wait_until(lambda: len(server.requests()) >= 10, 120)
        (victim,) = testbed.actors("Sender", testbed.hosts[2])
        victim.kill()
        result = testbed.result(process, "bench", status=2)

    counts, ids = result["stages"][0]["requests"], read_run(Path("run")).column(Request, "request")
    assert result["ending"] == "worker-gone" and result["hosts"][2]["lost"]
    assert counts["ok"] + counts["failed"] == len(ids) == len(set(ids))
    # One may have been noted, and killed before it left.
    assert 0 <= len(ids) - len(server.requests()) <= 2 and counts["ok"] >= 32
    again = analyse("run", html=False)
    assert warns(again, f"{48 - len(ids)} of the stage's 48") and warns(again, "Worker ")
