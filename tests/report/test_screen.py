"""Every result fits one screen, without losing what changes its meaning."""

import io
import math
import random
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from report.test_agreement import RESULTS, stored, words
from rich.cells import cell_len
from rich.console import Console

from stallscope import analyse
from stallscope.report import document as doc
from stallscope.report.plain import shorten
from stallscope.report.render import terminal
from stallscope.report.results.any_result import document_of
from stallscope.signals.goodput import SloResult
from stallscope.signals.latency import ClassResult
from support import recordings, unpack

CLOSING = terminal.Closing("stallscope report run --verbose", "run/report.html")


def screen(document, closing=CLOSING, *, columns=100, is_terminal=True):
    console = Console(
        file=io.StringIO(), width=columns, force_terminal=is_terminal, color_system=None
    )
    terminal.show_screen(document, console, closing)
    return console.file.getvalue()


def rows(text, columns=100):
    return sum(math.ceil(cell_len(line) / columns) or 1 for line in text.splitlines())


def check_screen(result):
    document = document_of(result)
    text = screen(document)
    assert rows(text) < 35 and "Ruled out" not in text and not re.search(r"\w\(e?s\)", text)
    whole = [document.headline, *document.warnings]
    # What a proof has mended is no longer news: its screen has the changes, and what is left.
    if (proof := getattr(result, "proof", None)) and proof.comparison:
        whole += [proof.command, *(step.change for step in proof.steps if step.kept)]
        result = proof.after
    for first in getattr(result, "findings", ())[:1]:
        whole += [f"1. {first.cause}", first.evidence, first.advice]
        if first.cause == "turned-away":
            whole.append("The requests that succeeded would be no faster.")
        else:
            whole += [f"{first.predicted_speedup:.2f}x as fast", first.gain_source]
    whole += [f"{n}. {one.cause}" for n, one in enumerate(getattr(result, "findings", ())[:4], 1)]
    if hasattr(result, "findings") and (result.unexplained_share or 0) >= 0.01:
        whole.append(f"Unexplained: {result.unexplained_share:.0%}")
    assert ("Req/s" in text) == ("Times are in ms." in text)
    assert [part for part in whole if words(part) not in words(text)] == []
    return text


# The series in `history` need a Prometheus, and tests/history checks their screens.
@pytest.mark.parametrize("name", [name for name in recordings() if name != "history"])
def test_every_recorded_run_fits_with_its_verdict_fix_and_warnings(name):
    folders = {file.parent for file in unpack(name, Path()).rglob("manifest.json")}
    runs = sorted(folder for folder in folders if not folders & set(folder.parents))
    assert runs
    for run in runs:
        assert re.search(
            r"(?m)^   (stallscope|STALLSCOPE_TABLE)\b", check_screen(analyse(run, html=False))
        )


@pytest.mark.parametrize("kind", ["bench", "explain", "compare", "roofline", "storage"])
def test_so_does_a_result_that_no_recording_holds(kind):
    assert "\n   stallscope " in check_screen(RESULTS[kind]())


def test_a_crowded_diagnosis_keeps_its_failures_objective_and_unexplained_time():
    result, name = stored("cluster", "quota"), "name" * 200
    stage, finding = result.stages[0], result.findings[0]
    figures = {field: getattr(stage, field) for field in ClassResult.__struct_fields__[:-1]}
    stage = replace(stage, classes=(ClassResult(**figures, name=name),) * 32)
    slo = SloResult(limits_ms={"ttft": 500.0}, share=0.95, met=False, max_rate_per_s=None)
    crowded = replace(
        result,
        model=name,
        verdict=f"9 of 10 requests failed. {'It was slow. ' * 200}",
        error="the server stopped answering during the run",
        slo=slo,
        unexplained_share=0.4,
        stages=(stage,) * 100,
        findings=(replace(finding, replica=name, evidence=f"{name} " * 50),) * 30,
        replicas=tuple(replace(result.replicas[0], name=f"{name}{n}") for n in range(64)),
        warnings=(*(f"Replica r{n} was lost after {n} s." for n in range(64)), "It was cut short."),
    )
    closing = terminal.Closing(CLOSING.more, CLOSING.page, f"stallscope: {'why ' * 60}")
    text = screen(document_of(crowded), closing)
    assert rows(text + closing.error) < 35
    for part in (
        *(
            "9 of 10 requests failed",
            "Error: the server stopped",
            "was not met",
            "Unexplained: 40%",
        ),
        *("(1 of 64 like it): Replica r0", "It was cut short.", finding.advice, "4. cpu-quota"),
    ):
        assert part in words(text)
    shown = len(re.findall(r"(?m)^\d+\. cpu-quota", text))
    assert f"More ({30 - shown} findings" in text


def drawn_document(draw):
    def text(most):
        sizes = draw.choices((2, 5, 9, 150), (30, 30, 30, 1), k=draw.randint(1, most))
        return " ".join("".join(draw.choices("abc.語", (9, 9, 9, 1, 1), k=n)) for n in sizes)

    def several(make, most):
        return [make() for _ in range(draw.choice((0, 1, 3, most)))]

    def card():
        parts = {"cost": text(30), "evidence": [text(300)], "advice": text(200), "about": text(9)}
        return doc.FindingCard(rank=1, cause="c", gain="2x", assumptions=[text(99)], **parts)

    def section():
        width = draw.randint(1, 12)
        table = doc.Table(("h",) * width, several(lambda: tuple(text(4) for _ in range(width)), 50))
        items = doc.Items(several(lambda: ("", text(40)), 50))
        note = doc.Text(text(99), draw.choice(("plain", "warning")))
        return doc.Section(text(30), draw.sample([table, items, note], 3))

    return doc.Document(
        subject=text(50),
        headline=text(300),
        findings=several(card, 40),
        body=several(section, 8),
        warnings=several(lambda: text(99), 60),
        next_steps=[doc.Text(f"run  '{text(30)}'", "command")],
        run="run",
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_document_fits_and_counts_the_warnings_that_do_not(seed):
    document, columns = drawn_document(random.Random(seed)), (100, 80)[seed % 2]
    text = screen(document, columns=columns)
    assert rows(text, columns) < 35
    assert document.next_steps[0].text in text.splitlines()
    left = re.search(r"Not shown: (\d+) more warning", text)
    assert text.count("Warning") + (int(left[1]) if left else 0) >= len(document.warnings)


def test_a_command_longer_than_the_screen_is_whole():
    line = "serve " + "--flag value " * 400 + "end"
    assert line in screen(doc.Document(headline="Done.", next_steps=[doc.Text(line, "command")]))


def test_a_pipe_gets_the_same_words_with_each_paragraph_on_one_line():
    result = stored("llama-one-slot")
    piped = screen(document_of(result), columns=200, is_terminal=False)
    assert words(piped) == words(screen(document_of(result), columns=200))
    assert result.verdict in piped.splitlines() and rows(piped) < 35
    assert "Try `--parallel 2 --ctx-size 4096` or `--parallel 4 --ctx-size 8192`." in piped


def test_it_offers_more_only_where_there_is_more():
    short = doc.Document(headline="Done.", body=[doc.Text("A figure.")])
    longer = doc.Document(headline="Done.", body=doc.off_screen(short.body))
    assert ["--verbose" in screen(one) for one in (short, longer)] == [False, True]


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("It fits.", "It fits."),
        ("The first one ends. The second is too long.", "The first one ends. ..."),
        ("To see it, run `stallscope report run` now.", "To see it, run ..."),
        ("a" * 30 + "z" * 30, "a" * 11 + "..." + "z" * 11),
    ],
)
def test_text_ends_after_a_sentence_and_never_inside_a_command(text, short):
    assert shorten(text, 30) == short


def test_the_short_budget_does_not_count_a_queue_as_computing(tmp_path):
    result = analyse(unpack("llama-one-slot", tmp_path), html=False)
    shares = dict(re.findall(r"^(queued|computing) +(\d+)%", screen(document_of(result)), re.M))
    seconds = {(line.phase, line.state): line.seconds for line in result.budget}
    queued = 100 * seconds["queue", "computing"] / sum(seconds.values())
    assert int(shares["queued"]) == round(queued) > 40 and int(shares["computing"]) < 101 - queued
