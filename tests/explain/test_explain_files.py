"""`explain` on real pages, as people save them. Those of the GPU hold only the series it reads."""

import gzip
import os
import re
from itertools import permutations
from pathlib import Path

import msgspec
import pytest
from rich.console import Console

from stallscope import InputError, analyse
from stallscope.report.render import terminal
from stallscope.report.results.any_result import document_of
from support import causes, sample, stallscope, stallscope_json, warns

PAGES = Path(__file__).parent / "pages"
LOG = PAGES / "llama-one-slot.log.gz"
HEADERS = "HTTP/1.1 200 OK\r\ncontent-type: text/plain; version=0.0.4\r\n\r\n"


def pair(name, later="after"):
    return [PAGES / f"{name}.{when}.prom.gz" for when in ("before", later)]


def text_of(path):
    return gzip.decompress(path.read_bytes()).decode()


def unnamed(result):
    return msgspec.structs.replace(result, run="")


def shown(result):
    console = Console(width=200)
    with console.capture() as capture:
        terminal.show(document_of(result), console)
    return capture.get()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpu-healthy-c8", []),
        ("gpu-small-kv", ["kv-preemption"]),
        ("gpu-long-prompt-neighbour", ["prefill-interference"]),
        # The pages cannot show these faults, and must not blame another.
        ("gpu-cpu-contention", []),
        ("gpu-logprobs-neighbour", []),
        ("llama-healthy", []),
        ("llama-one-slot", []),
    ],
)
def test_a_real_pair_gives_its_fault_or_nothing(explained, name, expected):
    result = explained(*pair(name))
    assert causes(result) == expected
    assert result.warnings == ()
    assert any(text.startswith("host and GPU") for text in result.not_seen)


def test_the_budget_is_the_time_that_the_engine_gives_its_requests(explained):
    before, after = (
        float(re.search(r"e2e_request_latency_seconds_sum\S+ (\S+)", text_of(page))[1])
        for page in pair("gpu-small-kv")
    )
    budget = explained(*pair("gpu-small-kv")).budget
    assert sum(line.seconds for line in budget) == pytest.approx(after - before)


def test_a_queue_that_is_seen_but_not_timed_is_a_warning(explained):
    result = explained(*pair("llama-one-slot", "during"))
    assert warns(result, "3 requests waiting and 1 running")
    assert not result.findings
    assert not result.ruled_out


@pytest.mark.parametrize("name", ["small-kv", "long-prompt-neighbour", "healthy-c8"])
def test_whole_pages_give_what_the_trimmed_ones_do(explained, name):
    whole = [sample(f"vllm-0.26.0-gpu/{name}.{when}.prom") for when in ("before", "after")]
    assert unnamed(explained(*whole)) == unnamed(explained(*pair(f"gpu-{name}")))


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text, id="plain"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="cr"),
        pytest.param(lambda text: "\ufeff" + text, id="bom"),
        pytest.param(lambda text: HEADERS + text, id="curl-i"),
        pytest.param(lambda text: f"Tuesday\n\n$ curl -s host/metrics\n{text}$ ", id="title"),
        pytest.param(lambda text: text.replace("\n", " \n\n    "), id="indented"),
        pytest.param(lambda text: text.replace("vllm:", "\x1b[01;31m\x1b[Kvllm:\x1b[m"), id="grep"),
        pytest.param(lambda text: text.replace("\n", " 1798218255840\n"), id="timestamps"),
        pytest.param(lambda text: text.rstrip(), id="no-last-newline"),
    ],
)
def test_however_a_page_was_saved_the_result_is_the_same(explained, save):
    before, after = pair("gpu-small-kv")
    result = explained(before, save(text_of(after)))
    assert unnamed(result) == unnamed(explained(before, after))


def test_the_order_of_dated_pages_does_not_matter(explained):
    before, after = pair("gpu-long-prompt-neighbour")
    assert unnamed(explained(after, before)) == unnamed(explained(before, after))


def test_undated_pages_in_reverse_are_turned_round_with_a_warning(explained):
    before, after = pair("llama-one-slot")
    expected = explained(before, after, LOG)
    for files in permutations((before, after, LOG)):
        result = explained(*files)
        assert (result.verdict, result.budget) == (expected.verdict, expected.budget)
        assert warns(result, "taken as the later page") == (
            files.index(after) < files.index(before)
        )


def test_after_a_restart_the_newer_page_counts_alone_in_either_order(explained):
    older = pair("gpu-healthy-c8")[1]
    newer = re.sub(r"(process_start_time_seconds) \S+", r"\1 2e9", text_of(pair("gpu-small-kv")[1]))
    for result in (explained(older, newer), explained(newer, older)):
        assert warns(result, "restarted between the pages")
        assert result.budget == explained(newer).budget


def test_counters_that_went_both_ways_mean_a_restart(explained):
    first, second = pair("llama-healthy")[1], pair("llama-one-slot")[1]
    result = explained(first, second)
    assert warns(result, "restarted between the pages")
    assert result.budget == explained(second).budget


def test_the_same_page_twice_gives_no_figures(explained):
    page = pair("gpu-small-kv")[1]
    result = explained(page, page)
    assert result.verdict.startswith("No counter moved")
    assert (result.budget, result.findings, result.ruled_out) == ((), (), ())


def test_one_page_gives_the_totals_since_the_start(explained):
    result = explained(pair("gpu-small-kv")[1])
    assert causes(result) == ["kv-preemption"]
    assert warns(result, "totals since the server started")


@pytest.mark.parametrize("which", [0, 1])
def test_a_page_that_is_cut_short_is_not_read_as_zeros(explained, which):
    files = pair("gpu-healthy-c8")
    text = text_of(files[which])
    files[which] = text[: text.index("vllm:request_queue_time")]
    result = explained(*files)
    assert warns(result, "cut short or filtered")
    assert not result.findings
    assert "queueing" not in [item.cause for item in result.ruled_out]


def test_a_log_alone_gives_the_start_and_the_times_that_it_states(explained):
    result = explained(LOG, html=True)
    decode_ms = re.findall(r"^ +eval time = +(\S+) ms", text_of(LOG), re.M)
    assert result.verdict.startswith("The log's 13 requests")
    assert result.budget[1].seconds == pytest.approx(sum(map(float, decode_ms)) / 1000)
    assert result.startup.total_s == pytest.approx(0.32, abs=0.01)
    assert "Start-up took 0.3 s" in shown(result)
    assert "Start-up took 0.3 s" in Path(result.run, "report.html").read_text()


def test_what_a_log_shows_without_its_cost_is_no_finding(explained):
    result = explained(sample("vllm-0.26.0-gpu/small-kv.log"))
    assert warns(result, "after the start")
    assert not result.findings
    assert result.verdict.endswith("went to cold-compile.")


def _refused():
    page = pair("gpu-small-kv")[1]
    text = text_of(page)
    yield "engines", [page, pair("llama-healthy")[1]], "different servers"
    yield "models", [page, text.replace('name="m"', 'name="other"')], "different servers"
    yield "other-log", [page, LOG], "different servers"
    yield "exporter", ["# TYPE node_load1 gauge\nnode_load1 1\n"], "without the series of"
    yield "empty", [""], "is empty"
    yield "cut-gzip", [page.read_bytes()[:500]], "not a whole /metrics page"
    yield "missing", [Path("absent")], "No such file"
    yield "directory", [PAGES], "not a regular file"
    yield "huge", ["".join(f'vllm:a{{b="{n}"}} 1\n' for n in range(50_001))], "over the limit"


@pytest.mark.parametrize(("files", "message"), [pytest.param(f, m, id=i) for i, f, m in _refused()])
def test_bad_input_is_refused_and_leaves_no_run(explained, files, message):
    with pytest.raises(InputError, match=message):
        explained(*files)
    assert not list(Path().glob("run*"))


def test_a_model_s_name_stays_text(explained):
    text = text_of(pair("gpu-small-kv")[1]).replace('name="m"', 'name="<script>\x07[red]"')
    result = explained(text, html=True)
    assert "<script>" not in Path(result.run, "report.html").read_text()
    assert shown(result).startswith("<script>\\x07[red] (vllm)")


def test_the_terminal_leaves_out_what_only_a_load_has(explained):
    text = shown(explained(*pair("gpu-small-kv")))
    assert "1. kv-preemption   40% of request time" in text
    assert "Unexplained: 4%.\n" in text
    assert "TTFT" not in text


def test_a_stored_run_gives_the_same_result_and_holds_no_line_of_the_log(explained):
    result = explained(*pair("llama-one-slot"), LOG)
    assert analyse(result.run, html=False) == result
    assert "helpful assistant" in text_of(LOG)
    assert "helpful assistant" not in Path(result.run, "manifest.json").read_text()


def test_the_command():
    document = stallscope_json("explain", *pair("gpu-small-kv"), "--out", "run")
    assert document["findings"][0]["cause"] == "kv-preemption"
    assert sorted(path.name for path in Path("run").iterdir()) == ["manifest.json", "report.html"]
    refused = stallscope("explain", "absent")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "cannot read absent" in refused.stderr


def test_constructed_sglang_pages_are_split_at_the_first_token(explained):
    def page(requests, late=""):
        means_s = {"queue_time": 2, "time_to_first_token": 2.5, "e2e_request_latency": 4}
        return late + "".join(
            f"sglang:{name}_seconds_sum {mean_s * requests}\n"
            f"sglang:{name}_seconds_count {requests}\n"
            for name, mean_s in means_s.items()
        )

    result = explained(page(10), page(30, "sglang:cached_tokens_total 64\n"))
    seconds = {line.phase: line.seconds for line in result.budget}
    assert seconds == pytest.approx({"queue": 40, "prefill": 10, "decode": 30})
    assert "--max-running-requests" in result.findings[0].advice
    assert result.warnings == ()


def test_an_overloaded_sglang_without_a_queue_histogram(explained):
    result = explained(PAGES / "sglang-overloaded.prom.gz")
    computing_s = sum(line.seconds for line in result.budget if line.state == "computing")
    assert computing_s == pytest.approx(1251977.652 - 975615.970)
    assert (causes(result), result.assessment) == (["queueing"], "slow")
    assert result.findings[0].lost_share == pytest.approx(0.77, abs=0.01)


def test_a_real_sglang_with_a_small_cache(explained):
    result = explained(*pair("sglang-small-kv"))
    assert (causes(result), result.warnings) == (["kv-preemption"], ())
    assert result.unexplained_share < 0.01


def test_gaps_that_sglang_lists_only_from_its_first_stream_are_kept(explained):
    before, after = pair("sglang-small-kv")
    result = explained(re.sub(r"sglang:inter_token.*\n", "", text_of(before)), after)
    assert "preempted" in [line.state for line in result.budget] and not result.warnings


def test_two_engines_on_an_openmetrics_page_are_judged_apart(explained):
    result = explained(*pair("rust-two-engines"), html=True)
    assert [(one.name, one.requests, one.causes) for one in result.replicas] == [
        ("engine 0", 6, ("queueing",)),
        ("engine 1", 6, ("queueing",)),
    ]
    assert (causes(result), result.warnings) == (["queueing"], ())
    assert (result.findings[0].replica, result.replicas[0].kv_usage) == (None, None)
    assert "engine 1" in shown(result)
    assert analyse(result.run, html=False) == result


def test_many_aborted_requests_are_said_first(explained):
    result = explained(*pair("rust-two-engines", "aborted"))
    assert result.verdict.startswith("7 of 19 requests failed (37%: 6 aborted, 1 HTTP 4xx).")
    assert result.assessment == "failing"


@pytest.mark.parametrize(
    ("name", "assessment", "opening"),
    [
        (
            "vllm-json",
            "failing",
            "The log shows that the engine died of an error. In the log, 4 of",
        ),
        ("sglang-small-kv", "slow", "In the log, 1 of 19 requests failed"),
        ("vllm-0.36-gpu", "unknown", "The log times no request"),
    ],
)
def test_a_log_is_assessed(explained, name, assessment, opening):
    result = explained(PAGES.parents[1] / "startup" / "logs" / f"{name}.txt.gz")
    assert (result.assessment, result.verdict[: len(opening)]) == (assessment, opening)


def _replicas():
    before, after = map(text_of, pair("rust-two-engines"))
    started = re.search(r"process_start_time_seconds (\S+)", after)[1]
    yield "started-together", before, after.replace(started, str(float(started) + 0.3))
    before, after = map(text_of, pair("sglang-small-kv"))
    yield "start-up-time", before, re.sub(r"(startup_time_seconds\S+) \S+", r"\1 9", after)
    before, after = (re.sub("process_start.*", "", text_of(p)) for p in pair("gpu-small-kv"))
    info = 'vllm:cache_config_info{{num_gpu_blocks="{}"}} 1\n'
    yield "cache", info.format(90) + before, info.format(91) + after
    yield "pods", before.replace("{", '{pod="a",'), after.replace("{", '{pod="b",')


@pytest.mark.parametrize(("first", "second"), [pytest.param(*r[1:], id=r[0]) for r in _replicas()])
def test_replicas_are_not_subtracted_though_one_is_ahead_in_every_counter(explained, first, second):
    result = explained(first, second)
    assert warns(result, "two replicas")
    assert result.budget == explained(second).budget


def test_a_restart_of_several_api_servers_is_told_by_the_files_times(explained):
    text = text_of(PAGES / "two-api-servers.prom.gz")
    old, new = Path("old"), Path("new")
    old.write_text(re.sub(r"(?m) (\S+)$", lambda value: f" {float(value[1]) * 3}", text))
    new.write_text(text)
    os.utime(old, (0, new.stat().st_mtime - 300))
    for result in (explained(old, new), explained(new, old)):
        assert warns(result, "restarted between the pages")
        assert result.budget == explained(new).budget
