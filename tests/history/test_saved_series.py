"""`explain` on what people save from Prometheus and Grafana. A real Prometheus answers."""

import csv
import gzip
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from constructed_series import HOUR, SCRAPE_S, START_S, Replica
from monitoring import ask, prometheus, write

from stallscope import InputError, analyse, explain, history
from support import stallscope_json, warns

pytestmark = pytest.mark.needs("prometheus")

END_S = START_S + 3600
EVERY = '{__name__=~"vllm:.*|up"}'
PANELS = {
    "Num Running": "vllm:num_requests_running",
    "Num Waiting": "vllm:num_requests_waiting",
    "Generation Tokens/Sec": "rate(vllm:generation_tokens_total[1m])",
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    replica = Replica("qwen-0", HOUR)
    replica.slowness[120:160] = 4
    with prometheus(tmp_path_factory.mktemp("prometheus")) as url:
        write(url, replica.series())
        yield url


def answer(url, query=EVERY, step=SCRAPE_S, start=START_S):
    return ask(url, "query_range", query=query, start=start, end=END_S, step=step)


def saved(content, name="saved"):
    Path(name).write_bytes(content)
    return name


def table(url, legends=None):
    """Rows as Grafana joins them by time. Without `legends`, a column is named by its labels."""
    columns = {}
    for legend, query in (legends or {None: EVERY}).items():
        for one in json.loads(answer(url, query))["data"]["result"]:
            labels = ", ".join(f'{name}="{value}"' for name, value in one["metric"].items())
            columns[legend or f"{{{labels}}}"] = dict(one["values"])
    times = sorted({time for own in columns.values() for time in own})
    rows = ([time, *(own.get(time, "") for own in columns.values())] for time in times)
    return [["Time", *columns], *rows]


def as_csv(rows, time="%Y-%m-%d %H:%M:%S", number=str, above="", encoding="utf-8", **dialect):
    with Path("export.csv").open("w", newline="", encoding=encoding) as file:
        file.write(above)
        (writer := csv.writer(file, **dialect)).writerow(rows[0])
        for at, *cells in rows[1:]:
            shown = datetime.fromtimestamp(at, UTC).strftime(time) if time else 1000 * at
            writer.writerow([shown, *map(number, cells)])
    return "export.csv"


def summary(result):
    return [(i.cause, round(i.start_s / 60), round(i.duration_s / 60)) for i in result.incidents]


def test_a_saved_answer_gives_what_history_does(url):
    live = history(url, start=START_S, end=END_S, html=False)
    result = explain(saved(gzip.compress(answer(url))))
    assert summary(result) == summary(live) == [("slow-steps", 30, 10)]
    assert analyse(result.run) == result


def test_it_may_be_piped_and_conforms(url):
    document = stallscope_json("explain", saved(answer(url)))
    assert [one["cause"] for one in document["incidents"]] == ["slow-steps"]


def test_steps_finer_than_the_scrapes_are_no_stalls(url):
    result = explain(saved(answer(url, step=2)), html=False)
    assert summary(result) == [("slow-steps", 30, 10)]
    assert result.step_s == pytest.approx(SCRAPE_S, abs=1)


def test_raw_samples_and_separate_queries_are_read(url):
    raw = ask(url, "query", query=f"{EVERY}[1h]", time=END_S)
    assert summary(explain(saved(raw), html=False)) == [("slow-steps", 30, 10)]
    files = [
        saved(answer(url, f'{{__name__=~"vllm:{names}.*"}}', start=START_S + shift), str(shift))
        for shift, names in enumerate(("[a-m]", "[n-z]"))
    ]
    assert summary(explain(files, html=False)) == [("slow-steps", 30, 10)]


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"time": None},
        {"time": "%Y-%m-%dT%H:%M:%SZ", "delimiter": ";", "number": lambda n: n.replace(".", ",")},
        {"time": "%d %b %Y %I:%M:%S %p", "above": "Last night\n\n", "quoting": csv.QUOTE_ALL},
        {"above": "sep=\t\r\n", "delimiter": "\t", "encoding": "utf-16"},
    ],
)
def test_grafanas_csv_is_read_however_it_was_saved(url, form):
    assert summary(explain(as_csv(table(url), **form), html=False)) == [("slow-steps", 30, 10)]


def test_a_row_for_each_sample_is_read_too(url):
    header, *rows = table(url)
    long = [[row[0], name, cell] for row in rows for name, cell in zip(header, row, strict=True)]
    long = [["Time", "Series", "Value"], *(row for row in long if row[1] != "Time" and row[2])]
    assert summary(explain(as_csv(long), html=False)) == [("slow-steps", 30, 10)]


def test_the_panels_of_vllms_dashboard_show_a_slow_engine_but_its_queue_alone_does_not(url):
    result = explain(as_csv(table(url, PANELS)), html=False)
    assert [one.cause for one in result.incidents] == ["slow-steps"]
    assert warns(result, "no zone")
    gauges = {legend: query for legend, query in PANELS.items() if "Num" in legend}
    result = explain(as_csv(table(url, gauges)), html=False)
    assert (result.assessment, result.findings) == ("slow", ())
    assert "cannot be told from a slower engine" in result.incidents[0].evidence


def test_what_cannot_be_read_is_refused_with_the_reason(url):
    rounded = as_csv(table(url), number=lambda n: n and f"{float(n) / 1000:.1f} K")
    with pytest.raises(InputError, match="switch off Formatted data"):
        explain(rounded)
    for content, reason in {
        answer(url, "rate(vllm:generation_tokens_total[1m])"): "have no names",
        ask(url, "query", query=EVERY, time=END_S - 60): "only one moment",
        answer(url)[:5000]: "no whole answer",
        b'{"status":"error","errorType":"bad_data","error":"exceeded"}': "error of Prometheus",
        b"Time,P99\n2026-06-01 00:00:00,1\n": "no column of an engine's series, only 'P99'",
        b"Time,Num Waiting\n01/02/2026 00:00:00,1\n01/02/2026 00:00:15,1\n": "day or the month",
        b"Time,Num Waiting\n2026-06-01 00:00:00,many\n": "where a number should be",
    }.items():
        with pytest.raises(InputError, match=reason):
            explain(saved(content))
    assert not Path("stallscope-runs").exists()


def test_a_spreadsheets_days_and_missing_cells_make_no_difference(url):
    header, *rows = table(url, PANELS)
    rows[5][-1], rows[6][-1], rows[-1][-1] = "", "#N/A", ""
    days = ([f"{at / 86400 + 25569:.8f}", *cells] for at, *cells in rows)
    text = "".join(",".join(row) + "\n" for row in (header, *days))
    result = explain(saved(f"```\n{text}```\n".encode()), html=False)
    assert summary(result) == [("slow-steps", 30, 10)]
    assert result.incidents[0].time == "2026-06-01T00:30:00Z"
