"""The terminal, the page and Markdown say the same of each kind of result."""

import io
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from models.checkpoints import CONFIGS, write_model
from msgspec.structs import asdict, replace
from rich.console import Console

import stallscope
from stallscope.comparison.experiment_results import Proof, ProofStep, ProvedDiagnosis
from stallscope.diagnosis.findings import GainSource
from stallscope.diagnosis.results import Measurement, Profile
from stallscope.diagnosis.storage import judge_storage
from stallscope.lab.scoring.api import score_stored
from stallscope.lab.scoring.printing import card_document
from stallscope.report.document import Detail
from stallscope.report.render import html, terminal
from stallscope.report.render.markdown import markdown
from stallscope.report.results import doctor
from stallscope.report.results.any_result import document_of
from stallscope.run.checkup import Check, Checkup, Level
from stallscope.run.storage import FileReadings, RandomReads, ReadLatency
from support import unpack

TESTS = Path(__file__).parents[1]


def words(text):
    return " ".join(text.replace("\u200b", "").replace("`", "").split())


class Parsed(HTMLParser):
    """The text of HTML, and each table's rows without their bars."""

    def __init__(self, source):
        super().__init__()
        self.tables, self._text, self._in_cell = [], "", False
        self.feed(re.sub(r"(?s)<(svg|script|style|title)\b.*?</\1>", "", source))
        self.text = words(self._text)
        self.tables = [[without_bar(" ".join(row)) for row in rows] for rows in self.tables]

    def handle_starttag(self, tag, _):
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._in_cell = True
        self._text += " " * (tag not in ("strong", "span", "code", "a"))

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th", "table")

    def handle_data(self, data):
        self._text += data
        if self._in_cell:
            self.tables[-1][-1][-1] += data


def without_bar(row):
    return re.sub(r" [.#]+$", "", words(row))


def printed(document):
    console = Console(file=io.StringIO(), width=400)
    terminal.show(document, console)
    return console.file.getvalue()


def as_markdown(document, *detail):
    return Parsed(MarkdownIt().enable("table").render(markdown(document, *detail)))


def texts(document):
    return words(printed(document)), as_markdown(document).text, Parsed(html.page(document)).text


def stored(name, inner=""):
    return stallscope.analyse(unpack(name, Path(name)) / inner, html=False)


def bench():
    figures = asdict(stored("format-1", "bench"))
    return Measurement(**{name: figures[name] for name in Measurement.__struct_fields__})


def explained():
    files = [
        *TESTS.glob("explain/pages/gpu-small-kv.*"),
        TESTS / "startup/logs/vllm-gpu-graph.txt.gz",
    ]
    return stallscope.explain(files, html=False)


def compared():
    return stallscope.compare(*(unpack(n, Path(n)) for n in ("llama-healthy", "llama-quota")))


def proved():
    before, after = stored("llama-quota"), stored("llama-healthy")
    step = ProofStep("cpu-quota", "more CPUs", "e2e_ms", 2.0, None, True, "faster", "proof/1")
    proof = Proof(
        steps=(step,),
        command="serve --api-key hush",
        ending="nothing-left",
        seconds=1,
        comparison=stallscope.compare(before.run, after.run),
        after=after,
    )
    return ProvedDiagnosis(**asdict(before), proof=proof)


def storage():
    reads = tuple(
        RandomReads(depth, depth, 9999, 9e3 * depth, 4e7 * depth, ReadLatency(*[0.11] * 5), 0.1)
        for depth in (1, 32)
    )
    sizes = {"size_bytes": 2**30, "tested_bytes": 2**30, "resident_share": 0.5}
    return judge_storage(FileReadings(file="f", filesystem="ext4", reads=reads, **sizes))


RESULTS = {
    "bench": bench,
    "diagnose": lambda: stored("h100-8b-long-prompts-kernels"),
    "cluster": lambda: stored("cluster", "ranks-late"),
    "profile": lambda: stored("profiled-h200-0.5b"),
    "watch": lambda: stored("watch", "paused"),
    "history": lambda: stored("format-1-history", "history"),
    "explain": explained,
    "trace": lambda: stored("traces-h200", "0.5b-eager"),
    "compare": compared,
    "experiment": lambda: stored("format-1", "experiment"),
    "proof": proved,
    "tune": lambda: stored("tuning-h200", "overreach"),
    "roofline": lambda: stallscope.roofline(write_model(CONFIGS["qwen3-8b"]), device="H200"),
    "storage": storage,
    "predict": lambda: stallscope.predict(
        unpack("llama-one-slot", Path()),
        {"slo": "ttft=500ms", "rate": [0.1, 1], "requests": 40},
        price_per_hour=1,
    ),
}


def check_tables(document):
    page = Parsed(html.page(document)).tables
    # On the page, the headings may end with one for the bars.
    bodies = [rows[1:] for rows in page]
    assert sorted(rows[1:] for rows in as_markdown(document, Detail.FULL).tables) == sorted(bodies)
    lines = set(map(without_bar, printed(document).splitlines()))
    assert page and {row for rows in bodies for row in rows} <= lines
    for heading, *rows in as_markdown(document).tables:
        assert any(whole[0].startswith(heading) and set(rows) <= set(whole) for whole in page)


def expected_of(result):
    """Taken from the result, so that a document which drops a finding fails too."""
    yield getattr(result, "verdict", "")
    yield from result.warnings
    for rank, finding in enumerate(getattr(result, "findings", ()), 1):
        yield from (f"{rank}. {finding.cause}", finding.evidence, finding.advice)
        low, high = finding.predicted_speedup_low, finding.predicted_speedup_high
        gain = f"{finding.predicted_speedup:.2f}x as fast ({low:.2f} to {high:.2f}"
        yield from (f"{gain}; {finding.gain_source}", *finding.assumptions)
    for finding in result.startup.findings if getattr(result, "startup", None) else ():
        yield from (finding.evidence, f"a start of {finding.predicted_s:.1f} s")
    if profile := getattr(result, "profile", None):
        yield from expected_of(profile.trace)


@pytest.mark.parametrize("kind", RESULTS)
def test_the_outputs_have_the_same_findings_gains_and_tables(kind):
    result = RESULTS[kind]()
    document = document_of(result)
    check_tables(document)
    for text in texts(document):
        assert [part for part in expected_of(result) if words(part) not in text] == []


def test_so_has_the_labs_scorecard():
    check_tables(card_document(score_stored([unpack("lab", Path()) / "llama.cpp-434"], None)))


def test_a_checkup_has_its_answers_and_fixes_in_each():
    checks = (Check(Level.URL, "metrics", False, "none served", "add --metrics"),)
    for text in texts(doctor.document(Checkup(url=None, pid=None, checks=checks))):
        assert re.search(r"From the URL no:? metrics none served \S+ add --metrics", text)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (
            {"gain_source": GainSource.ASSUMED, "assumptions": ("A draft takes 1 ms.",)},
            "; assumed)",
        ),
        ({"gain_source": GainSource.MEASURED, "measured_speedup": 3.21}, "; measured 3.21x)"),
    ],
)
def test_a_gain_names_its_source_and_its_assumptions(given, shown):
    result = stored("llama-quota")
    finding = replace(result.findings[0], **given)
    for text in texts(document_of(replace(result, findings=(finding,)))):
        assert shown in text
        assert ("Assumed: A draft takes 1 ms." in text) == ("assumptions" in given)


def test_markdown_has_a_part_of_a_long_table_and_says_so():
    result = stored("proof-h100", "first")
    caption = f"12 of {len(result.device_seconds)} rows"
    assert [caption in text for text in texts(document_of(result))] == [False, True, False]


def test_a_budgets_bars_begin_in_one_column():
    lines = printed(document_of(stored("llama-quota"))).splitlines()
    bars = [match for line in lines if (match := re.search("(?<= )#+ *$", line))]
    assert len({bar[0].strip() for bar in bars}) > 1 and len({bar.start() for bar in bars}) == 1


def test_a_bug_report_has_no_command_and_only_the_host_of_a_url():
    document = document_of(replace(proved(), url="https://me:hush@gateway/hush?key=hush"))
    assert all("--api-key hush" in text for text in texts(document))
    report = markdown(document, public=True)
    assert "hush" not in report and "gateway" in report and "more CPUs" in report


def test_a_time_of_a_second_or_more_has_no_exponent():
    result = stored("profiled-h200-0.5b")
    slow = Profile(999.8, 2500, 2.5, result.profile.trace)
    for text in texts(document_of(replace(result, profile=slow))):
        assert "TPOT from 1.00 s to 2.50 s" in text


def test_the_renderers_know_no_kind_of_result():
    for file in Path(html.__file__).parent.glob("*.py"):
        imports = re.findall(r"from stallscope\.(\S+ import .*)", file.read_text())
        allowed = r"report(\.| import )(document|plain|render)\b|units "
        assert [line for line in imports if not re.match(allowed, line)] == []
