"""The live view, on a real pseudo-terminal and in a pipe."""

import json
import os
import pty
import re
import subprocess
from contextlib import redirect_stderr, suppress
from types import SimpleNamespace

import pyte
import pytest

from stallscope import Load, bench
from stallscope.cli import live
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.manifest import Stage
from stallscope.run.tables import Chunk, Metric, Outcome, Request
from stallscope.workflows.live_stats import LiveStats, PhaseTime
from support import COMMAND

HOSTILE = "[red]x[/] :smile: \x1b[2J\x9b31m\u202e"
STYLE = re.compile(rb"\x1b\[[\d;]*m")
BUDGET = [PhaseTime("queue", 3, "computing"), PhaseTime("decode", 1), PhaseTime("client", 1e-4)]


@pytest.fixture(autouse=True)
def _ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("NO_COLOR", raising=False)


def read_to_end(descriptor):
    data = b""
    with suppress(OSError), os.fdopen(descriptor, "rb", 0) as file:
        while piece := file.read(2**16):
            data += piece
    return data


def screen_of(data):
    screen = pyte.Screen(100, 24)
    pyte.ByteStream(screen).feed(data)
    return "\n".join(line.rstrip() for line in screen.display).strip()


def drawn(*frames):
    """What was written while the view was open, and all of it."""
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stderr, redirect_stderr(stderr), live.live_view("Go") as view:
        for frame in frames:
            view.show(*frame)
        os.write(terminal, b"\0")
    data = read_to_end(screen)
    return data.partition(b"\0")[0], data


def test_a_terminal_is_redrawn_in_place_and_left_clean():
    meanwhile, whole = drawn(("first", BUDGET[:1]), ("second", BUDGET))
    assert screen_of(meanwhile).splitlines() == [
        "second",
        "Budget so far (provisional)",
        "  queue computing  75% ###############",
        "  decode           25% #####",
    ]
    assert STYLE.search(whole) and screen_of(whole) == ""


def test_foreign_text_stays_text_on_a_terminal():
    meanwhile, _ = drawn((HOSTILE,))
    assert screen_of(meanwhile) == r"[red]x[/] :smile: \x1b[2J\x9b31m\u202e"


def test_piped_lines_are_plain_and_grow_rare(monkeypatch, capsys):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(live, "time", clock)
    monkeypatch.setenv("FORCE_COLOR", "1")
    with live.live_view("Go") as view:
        for clock.now_s in range(3600):
            view.show(HOSTILE, BUDGET)
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert not out and 20 < len(lines) < 40 and lines[0].isascii() and lines[0].isprintable()
    assert lines[0].endswith("(provisional): queue computing 75%, decode 25%")


def test_a_closed_pipe_does_not_end_the_recording(mock, monkeypatch):
    monkeypatch.setattr(live, "_FIRST_LINE_S", 0)
    reader, writer = os.pipe()
    os.close(reader)
    with (
        suppress(BrokenPipeError),
        os.fdopen(writer, "w") as stderr,
        redirect_stderr(stderr),
        live.live_view("Go") as view,
    ):
        result = bench(mock.url, Load(requests=1), html=False, progress=LiveStats(view.show))
    assert result.ending == "complete"


def test_bench_on_a_terminal_without_colour_keeps_stdout_for_json(mock, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    mock.models = [HOSTILE]
    screen, terminal = pty.openpty()
    command = [*COMMAND, "bench", mock.url, "--requests=2", "--json", "--no-html"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown, printed = read_to_end(screen), process.stdout.read()
    assert printed.isascii() and json.loads(printed)["model"] == HOSTILE
    assert b"Stage 1 of 1: 0 of 2 requests done" in shown and b"provisional" in shown
    assert not STYLE.search(shown) and screen_of(shown) == ""


def live_stats():
    frames = []
    return LiveStats(
        lambda status, budget: frames.append((status, dict(b[:2] for b in budget)))
    ), frames


@pytest.mark.parametrize("workers", [1, 2])
def test_the_last_budget_is_the_loads_request_time(mock, workers):
    live, frames = live_stats()
    load = Load(concurrency=[1, 2], requests=4, warmup=1, output_tokens=3, workers=workers)
    result = bench(mock.url, load, html=False, progress=live)
    titles = list(dict.fromkeys(status.partition(":")[0] for status, _ in frames))
    assert titles[:3] == ["Warming up", "Stage 1 of 2", "Stage 2 of 2"]
    budget = frames[-1][1]
    assert budget.keys() == {"client", "outside, queue or prefill", "decode"}
    ttft_s = sum(stage.ttft_ms.mean * stage.requests.ok for stage in result.stages) / 1000
    assert sum(budget.values()) - budget["decode"] == pytest.approx(ttft_s, rel=1e-3)


def test_only_the_servers_own_timing_splits_off_prefill_and_failures_cost_nothing():
    (live, frames), passed = live_stats(), []
    live.begin("Stage 1", Stage(2, requests=8))
    rows = [
        Request(0, 0, "load", 0, 1 * NS_PER_S),
        Request(1, 0, "load", 0, 0),
        Request(2, 0, "load", 0, 0),
        Chunk(0, 6 * NS_PER_S, 1),
        Chunk(0, 7 * NS_PER_S, 1),
        Outcome(0, 10 * NS_PER_S, server_prefill_ns=3 * NS_PER_S),
        Outcome(1, 99 * NS_PER_S, failure="timeout"),
        Metric(0, now_ns() + 60 * NS_PER_S, "waiting", 5),
    ]
    for row in rows:
        live.tap(passed.append)(row)
    live(1, 1)
    assert passed == rows
    assert frames == [
        (
            "Stage 1: 2 of 8 requests done, 1 failed, 1 in flight, 5 in the engine's queue",
            {"client": 1, "outside or queue": 2, "prefill": 3, "decode": 4},
        )
    ]


def test_a_server_that_never_answers_shows_as_waiting_and_a_stale_gauge_does_not():
    live, frames = live_stats()
    live.begin("Stage 1", Stage(1, requests=1))
    then_ns = now_ns() - 60 * NS_PER_S
    for row in (Request(0, 0, "load", then_ns, then_ns), Metric(0, then_ns, "waiting", 5)):
        live.tap(lambda row: None)(row)
    live(0, 0)
    status, budget = frames[0]
    assert "queue" not in status and list(budget) == ["outside, queue or prefill"]


def test_a_plain_callback_still_gets_counts(mock):
    calls = []
    bench(mock.url, Load(requests=1), html=False, progress=lambda *counts: calls.append(counts))
    assert calls[0] == (0, 0)
