"""The lines of a running watch."""

import re
import time

from msgspec.structs import replace

from stallscope import analyse, watch
from stallscope.diagnosis.watch.results import Incident
from stallscope.run.manifest import Server
from stallscope.workflows.watch import api, recorder
from stallscope.workflows.watch.announcer import Announcer
from stallscope.workflows.watch.status import Status
from support import unpack

STALL = Incident(10, 2, 4, "cpu-quota", "Throttled.", culprit="a cgroup", advice="Raise it.")


def listening():
    """The status, and a function that shows it incidents and returns the new lines."""
    status, lines = Status(), []
    announcer = Announcer(status, lines.append)

    def said(until_s, *incidents, last=False):
        lines.clear()
        status.incidents = incidents, until_s
        announcer.update(last=last)
        assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ ", line) for line in lines)
        return [line.partition(" ")[2] for line in lines]

    return status, said


def test_an_incident_is_announced_once_as_it_begins_and_once_as_it_ends():
    _, said = listening()
    assert said(12, STALL) == ["cpu-quota began. Culprit: a cgroup. Fix: Raise it."]
    longer, again = replace(STALL, start_s=10.2, duration_s=9.8), replace(STALL, start_s=25)
    assert said(20, longer) == said(30, longer, again) == []
    assert said(40, longer, again) == ["cpu-quota ended after 17.0 s. Requests lost 8.0 s."]
    assert said(60, longer, replace(again, duration_s=2.4)) == []
    assert len(said(99, longer, again, replace(STALL, start_s=70, replica="b:1"))) == 2


def test_one_that_lasts_until_the_watch_ends_is_not_said_to_be_over():
    _, said = listening()
    assert [line.split()[1] for line in said(12.5, STALL, last=True)] == ["began."]


def test_a_server_or_replica_that_stops_answering_is_announced():
    status, said = listening()
    status.server = Server(url="http://a", engine="vllm", models=())
    assert said(1) == []
    status.is_up, status.lost_replicas = (lambda: True), (lambda: ["b:1"])
    assert said(2)[0].startswith("server-down on b:1 began")
    status.is_up = lambda: False
    assert [line.split(".")[0] for line in said(3)] == ["server-down began"]
    status.is_up, status.lost_replicas = (lambda: True), list
    assert [line.count("ended") for line in said(4)] == [1, 1]


def test_a_recorded_pause_has_its_culprit_and_fix(tmp_path):
    result = analyse(unpack("watch", tmp_path) / "paused", html=False)
    began = listening()[1](12, *result.incidents)[0]
    assert re.match(
        r"process-paused began. Culprit: llama-server \(pid \d+\). Fix: Find what", began
    )


def test_failing_requests_are_announced_while_the_first_segment_is_open(mock, monkeypatch):
    monkeypatch.setattr("stallscope.observe.listener._local_addresses", lambda host: set())
    monkeypatch.setattr("stallscope.observe.scraper._INTERVAL_S", 0.05)
    monkeypatch.setattr(api, "_REPORT_EVERY_S", 0.1)
    monkeypatch.setattr(recorder, "_PREVIEW_EVERY_S", 0.2)
    lines, scrapes, deadline = [], [], time.monotonic() + 45

    def page():
        scrapes.append(1)
        counts = {"2xx": 2 * len(scrapes), "4xx": min(max(len(scrapes) - 3, 0), 8)}
        route = 'http_requests_total{handler="/v1/chat/completions",status="%s"} %d\n'
        return (
            "vllm:num_requests_running 0\n" + "".join(route % c for c in counts.items())
        ).encode()

    def stop_when_told(status, budget):
        if (lines and len(scrapes) > 12) or time.monotonic() > deadline:
            raise KeyboardInterrupt

    mock.owner, mock.pages["/metrics"] = "vllm", page
    result = watch(mock.url, progress=stop_when_told, announce=lines.append, html=False)
    assert time.monotonic() < deadline
    assert re.search(
        r"failed-requests began. \d+ of \d+ requests failed .*HTTP 4xx.* Fix: ", lines[0]
    )
    assert [(one.cause, one.failed_requests) for one in result.incidents] == [
        ("failed-requests", 8)
    ]
    assert "stalled" not in result.verdict
