"""The pages of real recordings, in real Chromium."""

import re
from pathlib import Path

import msgspec
import pytest
from playwright.sync_api import expect
from report.viewing import contrast, in_view, place, seconds

from stallscope import Load, analyse, compare, diagnose
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.report.render import html
from stallscope.report.results.load import document
from stallscope.run.reader import read_run
from stallscope.workflows.experiment.proof_file import ProofRecord
from support import unpack

HOSTILE = "</script><img src=x onerror=alert(1)><!--\u202e"


def test_the_first_screen_has_the_verdict_the_budget_and_the_fixes(recorded):
    result, page = recorded("llama-quota-beside-neighbour")
    assert page.inner_text("h1") == result.verdict
    gains = page.locator(".finding .gain").all()
    for finding, gain in zip(result.findings, gains, strict=True):
        assert f"{finding.predicted_speedup:.2f}x" in gain.inner_text()
    for box in (each.bounding_box() for each in (*gains, page.locator("#budget"))):
        assert box["y"] + box["height"] < page.viewport_size["height"]
    fills = page.eval_on_selector_all("#budget rect", "all => all.map(r => r.getAttribute('fill'))")
    hatches = {fill.split("-")[-1] for fill in fills}
    assert len(hatches) == len(set(fills)) == 3


@pytest.mark.parametrize("command", ["", "vllm serve m --kv-cache-memory-bytes 240123904"])
def test_a_proof_leads_with_its_result_and_its_command(visit, tmp_path, command):
    run = unpack("proof-h100", tmp_path) / "first"
    if command:
        (last,) = run.glob("proof/2-*/1-*/load/1")
        steps, after = analyse(run, html=False).proof.steps, (str(last.relative_to(run)),)
        ProofRecord(steps, command, "nothing-left", 1.0, (".",), after).store(run)
    result, page = analyse(run), visit(run / "report.html")
    assert "requests take 808 ms instead of 6.77 s" in page.inner_text("h1")
    commands = page.locator(".opening").first.locator(".command")
    changes = ["without --enforce-eager", "--kv-cache-memory-bytes 240123904"]
    assert commands.all_inner_texts() == ([command] if command else changes)
    assert commands.last.bounding_box()["y"] < 300
    text = page.inner_text("body")
    assert text.index("Before the changes") < text.index(result.verdict)


def test_a_healthy_page_gives_the_distance_to_the_floor(recorded):
    result, page = recorded("h100-8b-healthy")
    said = page.get_by_text("Floor: a decode step")
    assert f"{result.floor.step_ms / result.floor.floor_ms:.1f}x" in said.inner_text()
    assert said.bounding_box()["y"] < page.viewport_size["height"]


@pytest.mark.parametrize(
    "run",
    [
        "h100-0.5b-small-kv/",
        "proof-h100/first",
        "cluster/h200-paused",
        "format-1/experiment",
        "format-1/explain",
        "format-1-history/history",
        "traces-h200/8b-graph",
        "tuning-h200/whole",
        "watch-h200/run",
    ],
)
def test_each_kind_of_page_fits_a_phone_and_shows_no_markup(recorded, run):
    _, page = recorded(*run.split("/"))
    page.set_viewport_size({"width": 390, "height": 700})
    page.eval_on_selector_all("details", "all => all.forEach(one => { one.open = true; })")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert not re.search(r"`|docs/\w+\.md", page.inner_text("body"))
    dead = "all => all.filter(a => !document.getElementById(a.hash.slice(1))).map(a => a.href)"
    assert page.eval_on_selector_all("a", dead) == []


def test_on_a_phone_the_chosen_request_stays_in_view(recorded):
    _, page = recorded("h100-8b-sync")
    page.set_viewport_size({"width": 390, "height": 700})
    page.click(".finding button")
    expect(page.locator("#requests")).to_be_in_viewport(ratio=1)
    expect(page.locator("#request h3").first).to_be_in_viewport()


def test_a_pointer_to_the_docs_leads_to_the_causes_text(recorded):
    _, page = recorded("llama-paused")
    page.get_by_role("link", name="More on process-paused").click()
    expect(page.get_by_text("Threads are sampled about ten times a second")).to_be_in_viewport()
    page.get_by_role("link", name="cpu-quota").click()
    expect(page.locator("#about-cpu-quota")).to_be_in_viewport()


def test_the_keyboard_keeps_its_place(recorded):
    _, page = recorded("h200-0.5b-two-slots")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#lanes")).to_be_focused()
    page.keyboard.press("0")
    _, whole_s = in_view(page)
    for key in ("+", "ArrowRight"):
        page.keyboard.press(key)
    assert in_view(page) == pytest.approx([3 / 8 * whole_s, 7 / 8 * whole_s])
    for _ in range(2):
        number = page.input_value("#number")
        page.keyboard.press("Tab")
        delayer = page.locator("#request button:focus").inner_text()
        page.keyboard.press("Enter")
        assert delayer == f"request {page.input_value('#number')}" != f"request {number}"
        expect(page.locator("#request")).to_be_focused()


def test_a_heat_map_and_its_legend_can_be_read_on_either_paper(recorded):
    _, page = recorded("tuning-h200", "whole")
    colours = "all => all.map(e => ['color', 'backgroundColor'].map(p => getComputedStyle(e)[p]))"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ((_, paper),) = page.eval_on_selector_all("body", colours)
        scale = [
            fill for _, fill in page.locator(".scale").first.locator("i").evaluate_all(colours)
        ]
        cells = page.eval_on_selector_all(".heat td[class^=shade]:not(.shadeNone)", colours)
        assert {fill for _, fill in cells} == set(scale)
        assert min(contrast(*cell) for cell in cells) >= 4.5
        apart = [contrast(fill, paper) for fill in scale]
        assert apart == sorted(apart, reverse=True) and apart[-1] > 1.15
        words = page.eval_on_selector_all(".scale span", colours)
        assert min(contrast(ink, paper) for ink, _ in words) >= 4.5


def test_a_finding_leads_to_its_stall_and_to_the_request_behind_it(recorded):
    result, page = recorded("h100-8b-long-prompts-kernels")
    titles = " ".join(page.locator("#lanes b").all_inner_texts())
    for lane in ("Requests", "Engine steps", "GPU time", "Host threads", "Memory", "I/O"):
        assert lane in titles
    whole = in_view(page)
    page.click(".finding button")
    stall = max(result.stalls, key=lambda stall: stall.seconds * stall.victim_count)
    from_s, until_s = in_view(page)
    assert from_s <= stall.start_s < stall.start_s + stall.seconds <= until_s < whole[1]
    assert int(page.input_value("#number")) in stall.victims
    assert stall.culprit in page.inner_text("#request .delays")
    page.click("#whole")
    assert in_view(page) == whole


def test_a_click_on_a_request_gives_its_budget_and_who_had_its_slot(recorded):
    _, page = recorded("h200-0.5b-two-slots")
    page.mouse.click(*place(page, 0.6, height=0.95))
    number, took_s = (
        page.input_value("#number"),
        seconds(page.locator("#request h3").first.inner_text()),
    )
    lines = page.locator("#request .own .number").all_inner_texts()
    assert sum(map(seconds, lines)) == pytest.approx(took_s, rel=0.02)
    assert "a slot" in page.locator("#request .delays tr").first.inner_text()
    page.locator("#request .delays button").first.click()
    assert int(page.input_value("#number")) < int(number)

    page.mouse.move(*place(page, 1))
    page.mouse.down()
    page.mouse.move(*place(page, 2))
    page.mouse.up()
    assert in_view(page) == pytest.approx([1, 2], abs=0.02)
    page.mouse.move(*place(page, 1.5))
    assert "request" in page.inner_text("#tip")


def test_it_is_dark_on_a_dark_screen_and_light_on_paper(recorded):
    result, page = recorded("watch", "paused")

    def is_dark(**media):
        page.emulate_media(**media)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 64

    page.click(".finding button")
    worst = max(result.incidents, key=lambda incident: incident.lost_seconds)
    assert 0 < in_view(page)[0] < worst.start_s < in_view(page)[1]
    assert [is_dark(color_scheme="light"), is_dark(color_scheme="dark")] == [False, True]
    assert not is_dark(media="print") and not page.is_visible(".tools")
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": 400, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_history_is_drawn_on_the_clock_and_a_finding_leads_to_its_incident(recorded):
    result, page = recorded("format-1-history", "history")
    assert {"UTC", "20:00", "20:10"} <= set(page.locator(".axis text").all_text_contents())
    page.click(".finding button")
    worst = max(result.incidents, key=lambda incident: incident.lost_seconds)
    from_s, until_s = in_view(page)
    assert 0 < from_s <= worst.start_s < worst.end_s <= until_s < result.coverage.watched_s
    assert "20:04" in " ".join(page.locator(".axis text").all_text_contents())


def test_names_from_the_run_stay_text_in_the_timeline(visit, tmp_path):
    run = read_run(unpack("llama-neighbour", tmp_path))
    analysis = Analysis(run, "")
    result, overview = analysis.diagnose(), analysis.overview()
    lanes, requests = overview.timeline.lanes, overview.timeline.requests
    lanes[:] = [msgspec.structs.replace(lane, label=HOSTILE) for lane in lanes]
    requests[:] = [msgspec.structs.replace(each, class_name=HOSTILE) for each in requests]
    Path("page.html").write_text(html.page(document(result, overview)), "utf-8")
    page = visit(Path("page.html"))
    assert HOSTILE[:-1] in page.inner_text("#request")
    assert not page.locator("img").count() and "\u202e" not in page.inner_text("body")


def test_a_sweep_has_its_curves_and_nothing_that_it_has_no_data_for(mock, visit):
    diagnose(mock.url, Load(concurrency=[1, 2], requests=4, output_tokens=3), out="run")
    page = visit(Path("run/report.html"))
    headings = set(page.locator("h2").all_inner_texts())
    assert {"Latency against throughput", "Distributions"} <= headings
    assert not headings & {"Roofline", "Memory, MiB"}
    assert page.locator("figure").first.locator("svg[role] .mark").count() == 4


@pytest.mark.parametrize("plugin_is_in", ["b", "a"])
def test_the_flame_graph_shows_the_code_that_came_or_went(visit, plugin_is_in):
    pair = [unpack("lab-random-gpu", Path()) / name / "run" for name in ("vllm-gpu-7020", "d-0")]
    result = compare(*(pair if plugin_is_in == "b" else pair[::-1]), out="page")
    graph = visit(Path("page/report.html")).locator(".flames").nth(int(plugin_is_in == "a"))
    frame, term = graph.locator("[title*=rwzalzx]").first, result.explanation[0]
    change_ms = float(frame.inner_text().split()[0].replace(",", ""))
    assert change_ms == pytest.approx(term.b_ms - term.a_ms, rel=0.25)
    assert frame.get_attribute("class") == ("by3" if plugin_is_in == "b" else "by-3")
    assert frame.bounding_box()["width"] > graph.bounding_box()["width"] / 3
