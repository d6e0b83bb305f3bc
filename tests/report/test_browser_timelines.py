"""What each kind of timeline shows, in real Chromium."""

import re
from datetime import datetime

import pytest
from report.viewing import in_view, labels, lane, panel, tip_at


def test_a_request_names_the_prefills_that_its_budget_shows(recorded):
    _, page = recorded("h100-8b-sync")
    page.fill("#number", "8")
    page.press("#number", "Enter")
    budget, delays = panel(page, ".own"), panel(page, ".delays")
    stalled_s = sum(seconds for text, seconds in delays if "prefill" in text)
    assert stalled_s == pytest.approx(dict(budget)["decode: other-prefill"], rel=0.02)
    assert "running" not in page.locator("#lanes .legend").first.inner_text()


def test_the_queue_and_kv_lanes_show_a_wait_that_came_before_the_first_scrape(recorded):
    _, page = recorded("h100-0.5b-small-kv")
    assert int(re.search(r"waiting: (\d+)", tip_at(page, "Running and waiting", 0.3))[1]) >= 4
    assert float(re.search(r"([\d.]+) %", tip_at(page, "KV cache", 0.3))[1]) > 90


def test_gauges_that_were_never_refreshed_are_not_drawn(recorded):
    _, page = recorded("h100-0.5b-heavy-neighbour")
    assert "KV cache" not in page.inner_text("#lanes")
    assert "running: 0 " not in (tip := tip_at(page, "Running and waiting", 1)) and "running" in tip


def test_the_worst_moment_has_its_victim_and_only_its_button_leads_there(recorded):
    result, page = recorded("h100-0.5b-small-kv")
    before = page.input_value("#number")
    page.click(".finding .gain")
    assert (page.evaluate("scrollY"), page.input_value("#number")) == (0, before)
    page.locator(".finding .gain").select_text()
    page.click(".finding button")
    stall = max(result.stalls, key=lambda stall: stall.seconds * stall.victim_count)
    assert (int(page.input_value("#number")),) == stall.victims
    assert dict(panel(page, ".own"))["decode: preempted"] >= 0.8 * stall.seconds
    assert page.locator("#timeline").bounding_box()["y"] < 50


def test_a_cluster_has_its_replicas_side_by_side(recorded):
    result, page = recorded("cluster", "quota")
    slow, (other,) = result.findings[0].replica, [r.name for r in result.replicas if not r.causes]
    assert labels(page.locator("#requests")) == labels(lane(page, "Engine state")) == [slow, other]
    assert "throttled" in tip_at(page, "Engine state", 10)
    assert "throttled" not in tip_at(page, "Engine state", 10, row=1)
    page.click(".finding button")
    assert slow in page.inner_text("#request") and "cpu-quota" in panel(page, ".delays")[0][0]


def test_without_a_place_for_each_request_the_replicas_have_their_gauges(recorded, monkeypatch):
    monkeypatch.setattr("stallscope.diagnosis.load.analysis.MOST_UNPLACED", -1)
    result, page = recorded("replicas", "weights-vllm-run")
    rows = labels(lane(page, "Requests on each"))
    assert rows == sorted(replica.name for replica in result.replicas)
    busiest = rows.index(result.findings[0].replica)
    assert "waiting" in tip_at(page, "Requests on each", 10, busiest)
    assert "waiting" not in tip_at(page, "Requests on each", 10, 1 - busiest)


def test_answers_that_came_whole_have_no_first_token_and_show_their_queue(recorded):
    _, page = recorded("unstreamed", "llama-embeddings-16-streams")
    assert panel(page, ".own")[-1][0] == "whole answer"
    assert not re.search("first token|TTFT|Inter-chunk| out\\b", page.inner_text("#timeline"))
    page.click(".finding button")
    assert "waiting" in tip_at(page, "Running and waiting", sum(in_view(page)) / 2)


def test_so_has_a_watch_of_replicas(recorded):
    result, page = recorded("replicas", "turns-vllm-watch-metrics")
    names = sorted(replica.name for replica in result.replicas)
    assert labels(lane(page, "Incidents")) == labels(lane(page, "Requests on each")) == names


def test_a_watch_is_on_the_clock_and_its_costliest_stall_is_one_stall(recorded):
    result, page = recorded("watch", "paused")
    assert in_view(page) == pytest.approx(
        [0, result.coverage.watched_s], abs=result.history.bin_s / 10
    )
    for incident in result.incidents:
        tip = tip_at(page, "Incidents", incident.start_s + 0.05)
        at, began = map(datetime.fromisoformat, re.findall(r"\S+Z", tip))
        assert began == datetime.fromisoformat(incident.time)
        assert 0 <= (at - began).total_seconds() <= 1
    worst = max(result.incidents, key=lambda incident: incident.lost_seconds)
    said = re.search(r"The costliest.*?the engine lost ([\d.]+) s", page.inner_text("body"))
    assert 0.8 * worst.duration_s < float(said[1]) <= worst.duration_s + 0.05


def test_no_incident_of_a_history_hides_another(recorded):
    result, page = recorded("format-1-history", "history")
    rows = labels(lane(page, "Incidents"))
    for one in result.incidents:
        middle_s = one.start_s + one.duration_s / 2
        tips = [
            tip_at(page, "Incidents", middle_s, n) for n, r in enumerate(rows) if r == one.replica
        ]
        assert any(one.cause in tip and one.time in tip for tip in tips)


def test_a_trace_shows_its_kernels_and_the_gaps_between_them(recorded):
    result, page = recorded("traces-h200", "0.5b-eager")
    gap = result.longest_gaps[0]
    tip = tip_at(page, "Idle gaps", gap.start_s + gap.seconds / 2)
    assert f"idle: {gap.reason}: {1000 * gap.seconds:.2f} ms" in tip
    page.click(".finding button")
    from_s, until_s = in_view(page)
    assert until_s - from_s < 4 * result.traced_step_ms / 1000
    tips = [tip_at(page, "Kernels", from_s + n * (until_s - from_s) / 9) for n in range(1, 9)]
    assert any(re.search(r"(matmul|attention|reduction): [\d.]+ µs\n\w+", tip) for tip in tips)


def test_a_late_rank_is_seen_from_the_one_that_waits(recorded):
    _, page = recorded("programs-h200", "late_rank/faulty")
    assert labels(lane(page, "Communication")) == ["rank 0", "rank 1"]
    assert "waiting for a rank" in tip_at(page, "Communication", 0.024)
    assert "host-work" in tip_at(page, "GPU time", 0.024, row=1)
