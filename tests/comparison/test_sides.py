"""`compare` on sides that are no loads of ours."""

import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError, compare, explain, export
from stallscope.workflows.watch.window import parse_window, sample_window
from support import COMMAND, read_pasted, sample, stallscope, stallscope_json, unpack, warns

pytestmark = pytest.mark.xdist_group("sides")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    names = ("watch", "traces-h200", "h100-0.5b-healthy", "h100-0.5b-neighbours")
    return {name.rpartition("-")[2]: unpack(name, tmp_path_factory.mktemp("r")) for name in names}


def table(tpot=10.0, streams=8, answer=100, failed=0, ok=200):
    rows = {
        "Successful requests": ok,
        "Failed requests": failed,
        "Maximum request concurrency": streams,
        "Benchmark duration (s)": ok / streams * (50 + tpot * (answer - 1)) / 1000,
        "Total input tokens": 256 * ok,
        "Total generated tokens": answer * ok,
        "Peak concurrent requests": 2 * streams,
        "Mean TTFT (ms)": 50,
        "Mean TPOT (ms)": tpot,
    }
    lines = (f"{label + ':':<40} {value:<10.2f}" for label, value in rows.items())
    return "\n".join(["==== Serving Benchmark Result ====", *lines, "=" * 50, ""])


def log(tokens_per_s=800, backend="FLASH_ATTN", arguments="", running=8, reports=30):
    report = (
        f"Engine 000: Avg prompt throughput: {2 * tokens_per_s} tokens/s, Avg generation "
        f"throughput: {tokens_per_s} tokens/s, Running: {running} reqs, Waiting: 0 reqs, GPU KV "
        "cache usage: 1.0%"
    )
    messages = [
        f"non-default args: {{'model': '/m', {arguments}'max_num_seqs': 64}}",
        "Initializing a V1 LLM engine (v0.26.0) with config: model='/m', device_config=cuda",
        f"Using {backend} attention backend out of potential backends",
        *[report] * reports,
    ]
    return "".join(f"INFO 12-25 17:00:00 [a.py:1] {message}\n" for message in messages)


def saved(**texts):
    for name, text in texts.items():
        Path(name).write_text(text)
    return list(texts)


def explained(result):
    """The terms by name, once they are known to add up."""
    timed = result.metrics[result.explained_metric]
    for term in result.explanation:
        assert term.b_ms - term.a_ms == pytest.approx(term.share * (timed.b - timed.a))
    assert abs(result.unexplained_share) < 0.1
    return {term.term: term for term in result.explanation}


@pytest.mark.parametrize(
    ("b", "verdict", "said"),
    [
        ({"tpot": 20}, "slower", "All of the change is in decode steps"),
        ({"tpot": 5}, "faster", "All of the change is in decode steps"),
        ({"tpot": 11.5}, "inconclusive", "3 runs a side"),
        ({"answer": 200}, "inconclusive", "other work, not another speed"),
        ({"answer": 50}, "inconclusive", "100 against 50 output tokens"),
        ({"tpot": 20, "streams": 32}, "inconclusive", "8 against 32 requests in flight"),
        ({"tpot": 40, "answer": 120}, "slower", "is in decode steps"),
        ({"tpot": 5, "failed": 50}, "inconclusive", "20% of B's requests failed"),
        ({"ok": 0, "failed": 200}, "inconclusive", "100% of B's requests failed"),
    ],
)
def test_tables_get_a_verdict_only_beyond_noise_and_traffic(b, verdict, said):
    result = compare(*saved(a=table(), b=table(**b)))
    assert (result.verdict, result.regression) == (verdict, verdict == "slower" or "failed" in b)
    assert said in result.summary


def test_repeats_measure_the_noise_and_a_sweep_is_matched_by_load():
    def sweep(tpot):
        return "".join(table(tpot + n / 10) + table(5, 1) + table(9, answer=900) for n in range(3))

    result = compare(*saved(a=sweep(10), b=sweep(12)))
    assert [stage.verdict for stage in result.stages] == ["slower", *["inconclusive"] * 2]
    assert "of the change at 8 at once" in result.summary and warns(result, "from the repeats")


def test_the_gate_and_standard_input():
    a, more_work = saved(a=table(), b=table(answer=200))
    command = [*COMMAND, "compare", a, "-", "--fail-on", "slower"]
    assert subprocess.run(command, input=table(20).encode(), capture_output=True).returncode == 1
    result = stallscope_json("compare", a, more_work, "--fail-on", "slower")
    assert result["explanation"][0]["is_more_work"]
    assert stallscope("compare", a, more_work, "--fail-on", "inconclusive").returncode == 1
    assert compare(a, more_work, intended="load").verdict == "slower"


def test_a_result_file_agrees_with_the_run_that_it_is_of(runs):
    a, b = (export(runs[n], "vllm", out=f"{n}.json").files for n in ("healthy", "neighbours"))
    whole = compare(runs["healthy"], runs["neighbours"]).metrics["e2e_ms"].ratio
    for sides in ((a, b), (runs["healthy"], b)):
        result = compare(*sides)
        assert (result.verdict, next(iter(explained(result)))) == ("slower", "step")
        assert result.metrics["e2e_ms"].ratio == pytest.approx(whole, rel=0.02)
    assert "longest_gap_ms" in result.not_compared


def test_detailed_results_show_their_own_noise():
    def result(gap_s):
        each = {"ttfts": 0.05, "itls": [gap_s] * 9, "input_lens": 20, "output_lens": 10}
        keys = {"completed": 40, "duration": 3, "request_rate": float("inf"), "max_concurrency": 2}
        return json.dumps(keys | {name: [value] * 40 for name, value in each.items()})

    found = compare(*saved(a=result(0.01), b=result(0.011)))
    assert (found.verdict, found.metrics["tpot_ms"].b) == ("slower", pytest.approx(11))


def test_a_log_says_what_changed_and_keeps_its_secrets():
    secrets = "'api_key': ['hush-1'], 'x_config': {'token': 'hush-2'}, 'y': '<b>', "
    a, b, c = saved(a=log(), b=log(300, "TRITON_ATTN", secrets), c=log(1200, running=32))
    result = compare(a, b, out="page")
    assert result.verdict == "slower"
    assert "setting.attention_backend went from flash_attn to triton_attn" in result.summary
    assert not any(text in Path("page/report.html").read_text() for text in ("hush", "<b>"))
    assert explained(compare(a, c))["batch-size"].is_more_work and not compare(a, c).regression
    tables = saved(ta=table(), tb=table(30))
    assert "attention_backend went" in compare([tables[0], a], f"{tables[1]},{b}").summary


def test_real_logs_of_a_start_give_their_differences():
    result = compare(sample("vllm-0.26.0-gpu/moe.log"), sample("vllm-0.36.0-gpu/gpt-oss.log"))
    found = {one.name: (one.a, one.b) for one in result.differences}
    assert found["version.engine"] == ("vllm 0.26.0", "vllm 0.36.0")
    assert (found["setting.max_model_len"][0], result.verdict) == ("4096", "inconclusive")


def test_pages_and_their_stored_run():
    def pages(name):
        return [sample(f"vllm-0.26.0-gpu/{name}.{when}.prom") for when in ("before", "after")]

    explain(pages("healthy-c8"), out="run", html=False)
    assert compare("run", pages("healthy-c8")).metrics["e2e_ms"].ratio == 1
    result = compare("run", pages("small-kv"))
    assert result.verdict == "inconclusive" and explained(result)["queue"].is_more_work
    later = compare(*pages("healthy-c8"))
    assert later.metrics["e2e_ms"].b == pytest.approx(result.metrics["e2e_ms"].a)


def test_watches(runs):
    result = compare(runs["watch"] / "healthy", runs["watch"] / "quota")
    assert (result.verdict, explained(result)["throttled"].cause) == ("slower", "cpu-quota")
    result = compare(runs["watch"] / "healthy", runs["watch"] / "one-slot")
    assert (result.verdict, explained(result)["queue"].difference) == (
        "inconclusive",
        "setting.slots",
    )


@pytest.mark.parametrize("name", ["paused", "restart"])
def test_two_windows_add_up_to_their_watch(runs, name):
    whole, *parts = (sample_window(runs["watch"] / name, w).diagnosis for w in (None, "..5", "5.."))
    assert sum(p.stages[0].output_tokens for p in parts) == whole.stages[0].output_tokens
    seconds = [sum(line.seconds for line in one.budget) for one in (whole, *parts)]
    assert sum(seconds[1:]) == pytest.approx(seconds[0], rel=0.03)


def test_traces_are_explained_by_kernels_and_idle_time(runs):
    graph, eager, larger = (runs["h200"] / n for n in ("0.5b-graph", "0.5b-eager", "8b-graph"))
    result = compare(graph, eager)
    idle = explained(result)["launching"]
    assert (result.verdict, result.metric, idle.cause) == ("slower", "step_ms", "launch-bound")
    assert idle.difference == "kernel.full_graph_share" and idle.share > 0.8
    assert next(iter(explained(compare(graph, larger)))) == "matmul"
    raw = sample("vllm-0.26.0-gpu/eager-c1.pt.trace.json")
    assert compare(raw, graph).verdict == "faster"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("hello", {}, "nothing that can be compared"),
        ('{"completed": 1, ', {}, "not valid JSON"),
        ('{"completed": -1, "duration": 1}', {}, "no whole result"),
        ("Successful requests: xxx", {}, "no number after"),
        (table() * 1001, {}, "over the limit"),
        (table(streams=1) + table(streams=2), {}, "no load in common"),
        (log(reports=0), {}, "no figure in common"),
        (table(), {"metric": "step_ms"}, "do not both have step_ms"),
        (table(), {"b_window": "..5"}, "part of one watch"),
    ],
    ids=range(10),
)
def test_bad_sides(text, options, message):
    with pytest.raises(InputError, match=message):
        compare(*saved(a=table(), b=text), **options)


def test_a_window_takes_offsets_and_dates():
    for text in ("60..2m", "1min..-8m", "1970-01-01T00:02Z..1970-01-01T01:03+01:00"):
        assert parse_window(text, 60, 600) == (60, 120)


@given(st.text("0123456789.-:TZ mhd", max_size=24))
def test_a_window_lies_within_the_watch_or_is_refused(text):
    try:
        from_s, until_s = parse_window(text, 1e9, 600)
    except InputError:
        return
    assert 0 <= from_s < until_s <= 600


@given(
    st.lists(st.integers(1, 999), min_size=1, max_size=3),
    st.sampled_from(["", "> ", "pod-1 | 2025-01-01T10:00:00Z ", "\x1b[32m"]),
    st.sampled_from(["\n", "\r\n", "\nINFO: done\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_is_read_however_it_was_pasted(tmp_path_factory, times, prefix, end, encoding):
    lines = "".join(map(table, times)).splitlines()
    file = tmp_path_factory.getbasetemp() / "pasted"
    file.write_bytes("".join(prefix + line + end for line in lines).encode(encoding))
    found = [
        (one.latency_ms["mean_tpot"], one.max_concurrency) for _, one in read_pasted(file).results
    ]
    assert found == [(tpot, 8) for tpot in times]


@given(st.dictionaries(st.text("ab", max_size=2), st.lists(st.text("a,}[ ", max_size=4))))
def test_a_nested_argument_hides_no_other(tmp_path_factory, nested):
    file = tmp_path_factory.getbasetemp() / "log"
    file.write_text(log(arguments=f"'a_config': Config(mode=<Mode.A: 1>, b={nested}), "))
    options = {one.name: one.value for one in read_pasted(file).logs()[0].stated.options}
    assert options.keys() == {"--a-config", "--max-num-seqs"} and options["--max-num-seqs"] == "64"


figures = st.sampled_from([0, 1, 2, 1e-300, 0.3, 40, 1e15, None, "inf"])
RESULT_KEYS = (
    *("failed", "total_input_tokens", "total_output_tokens", "request_rate", "max_concurrency"),
    *("mean_ttft_ms", "mean_tpot_ms", "mean_e2el_ms", "completed", "duration", "burstiness"),
)


@given(st.dictionaries(st.sampled_from(RESULT_KEYS), figures, max_size=4))
def test_any_figures_give_a_page_or_a_clear_error(tmp_path_factory, changes):
    folder, usual = tmp_path_factory.mktemp("results"), dict.fromkeys(RESULT_KEYS, 8)
    for name, keys in (("a", {}), ("b", changes)):
        (folder / name).write_text(json.dumps(usual | {"failed": 0} | keys))
    try:
        result = compare(folder / "a", folder / "b", out=folder / "page")
    except InputError:
        return
    assert all(0 < one.low < one.high for one in result.metrics.values())
