"""Each form in which Vidur, LiteLLM and Qwen-Bailian export a trace gives the same requests."""

import csv
import gzip
import io
import json
import re
import shutil
from datetime import datetime, timedelta, timezone
from itertools import accumulate
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError, Load
from stallscope.load.datasets.reader import read_dataset
from stallscope.load.plan import plan_load
from support import measure, warns

SAMPLES = Path(__file__).with_name("traces")
LOGS = json.loads((SAMPLES / "litellm-spend-logs.json").read_text())
BAILIAN = list(map(json.loads, (SAMPLES / "qwen-bailian.jsonl").read_text().splitlines()))
SAID = [{"role": "user", "content": "What did the river do in spring? " * 30}]


def read(text, name="a.json", needed=None, unit=None):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text))
    return read_dataset(Path(name), None, needed, unit)


def sample(name):
    return requests(read_dataset(SAMPLES / name, None, None))


def requests(dataset):
    first_s = dataset.entries[0].time_s
    return [
        (round(e.time_s - first_s, 3), e.input_tokens, e.output_tokens, list(e.blocks))
        for e in dataset.entries
    ]


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def joined(values, between="\n", **style):
    return between.join(json.dumps(value, **style) for value in values)


def page(number, rows):
    return {"data": rows, "total": 10, "page": number, "page_size": 6, "total_pages": 2}


def started(spell):
    return [row | {"startTime": spell(datetime.fromisoformat(row["startTime"]))} for row in LOGS]


PAGES = [page(1, LOGS[:3:-1]), page(2, LOGS[4::-1])]
PAYLOADS = [
    row | {"messages": [{"role": "user", "content": "redacted-by-litellm"}], "cache_hit": None}
    for row in started(datetime.timestamp)
]
OF_THE_UI = [
    {"Start Time": row["startTime"], "Status": "success", "Spend (USD)": 0}
    | {name.title().replace("_", " "): row[name] for name in row if "tokens" in name}
    for row in LOGS
]
_HEAD, _BODY = table(LOGS, "|").replace("|", " | ").split("\n", 1)
EXPORTS = {
    "newest first": ("a.json", LOGS[::-1]),
    "a list of pages": ("a.json", PAGES),
    "a page a line": ("a.jsonl", joined(PAGES)),
    "joined pages": ("a.json", joined(PAGES, "", indent=1)),
    "a batch a line": ("a.ndjson", joined([LOGS[:5], LOGS[5:]])),
    "under the table's name": ("a.json", {"LiteLLM_SpendLogs": LOGS}),
    "payloads": ("a.ndjson", joined(PAYLOADS)),
    "joined payloads": ("a", joined(PAYLOADS, "")),
    "a callback's": ("a.log", joined({"standard_logging_object": row} for row in PAYLOADS)),
    "with a later time": ("a.json", [row | {"timestamp": row["endTime"]} for row in LOGS]),
    "the Logs page": ("a.csv", table(OF_THE_UI)),
    "psql": ("a.txt", f"Logs\n{_HEAD}\n-----+-----\n{_BODY}(10 rows)\n"),
    "camel case": ("a.json", json.dumps(LOGS).replace("_tokens", "Tokens")),
}


@pytest.mark.parametrize(("name", "text"), EXPORTS.values(), ids=EXPORTS)
def test_litellm_exports(name, text):
    assert requests(read(text, name)) == sample("litellm-spend-logs.json")


@given(
    st.sampled_from(
        ["%Y-%m-%d %H:%M:%S.%f", "%m/%d/%Y, %I:%M:%S.%f %p", "%a, %d %b %Y %H:%M:%S,%f"]
    ),
    st.sampled_from(["%z", " %z", " %Z"]),
    st.lists(st.integers(-20, 20), min_size=10, max_size=10),
)
def test_each_row_may_have_its_own_zone(form, zone_form, half_hours):
    zones = (timezone(timedelta(minutes=30 * n)) for n in half_hours)
    rows = started(lambda t: (t + timedelta(10)).astimezone(next(zones)).strftime(form + zone_form))
    assert requests(read(table(rows, ";"), "a.csv")) == sample("litellm-spend-logs.json")


def test_a_bucket_is_read_as_a_folder():
    for number, row in enumerate(PAYLOADS):
        (day := Path("bucket", str(number % 2))).mkdir(parents=True, exist_ok=True)
        (day / f"{number}.json.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    assert requests(read_dataset(Path("bucket"), None, None)) == sample("litellm-spend-logs.json")
    shutil.copy(SAMPLES / "litellm-spend-logs.json", "bucket")
    assert read_dataset(Path("bucket"), None, None).file.skipped_for == "10 exported twice"
    shutil.copy(SAMPLES / "vidur.csv", "bucket")
    with pytest.raises(InputError, match=r"vidur\.csv, line 2: a folder may hold only"):
        read_dataset(Path("bucket"), None, None)


@pytest.mark.parametrize("write", [json.dumps, table])
def test_rows_that_no_model_answered_are_counted(write):
    changes = [
        *({"status": "failure"}, {"cache_hit": True}),
        *({"call_type": call} for call in ("aembedding", "aretrieve_batch", "aget_responses")),
        *({"completion_tokens": None}, {"prompt_tokens": "NULL"}),
    ]
    rows = [{"status": "success"} | row for row in (*LOGS, *(LOGS[0] | one for one in changes))]
    dataset = read(write(rows), "a")
    assert requests(dataset) == sample("litellm-spend-logs.json")
    assert dataset.file.skipped_for == (
        "3 of other calls than completions, 2 with a length of 0 or none, 1 that failed, "
        "1 that the gateway's cache answered"
    )


def test_a_log_sends_its_whole_prompts_and_nothing_else(mock):
    row = LOGS[0] | {"api_key": "secret", "completion_tokens": 2}
    cut = [{"role": "user", "content": SAID[0]["content"] + "(litellm_truncated skipped 9 chars)"}]
    read(
        [
            row | {"messages": SAID, "model_parameters": {"max_tokens": 999, "user": "secret"}},
            row | {"proxy_server_request": json.dumps({"messages": SAID, "metadata": "secret"})},
            row | {"messages": cut},
            row | {"messages": SAID, "prompt_tokens": 900},
            row | {"messages": SAID, "call_type": "atext_completion"},
        ]
    )
    result = measure(mock, dataset="a.json", time_unit="none")
    assert [len(prompt.split()) for prompt in mock.prompts] == [210, 210, 241, 900, 241]
    assert {(body["model"], body["max_tokens"]) for body in mock.bodies} == {("mock", 2)}
    assert mock.bodies[0].keys() == mock.bodies[3].keys()
    assert warns(result, "a.json: made-up text of the logged length replaces 2 prompts")
    lengths = read_dataset(Path("a.json"), "prompt_tokens", None).entries
    assert [entry.input_tokens for entry in lengths] == [241, 241, 241, 900, 241]


@pytest.mark.parametrize(
    "header",
    ["Time,PromptTokenCount,CompletionTokenCount", "arrivedAt,numPrefillTokens,numDecodeTokens"],
)
def test_vidur_inputs(header):
    _, *rows = (SAMPLES / "vidur.csv").read_text().splitlines()
    text = f"Date,{header}\n" + "".join(f"2023-08-21,{row}\n" for row in rows)
    assert requests(read(text + "Total,,2682,470\n", "a.csv")) == sample("vidur.csv")


def test_lengths_alone_are_the_recorded_ones():
    text = "num_total_tokens,max_tokens,num_prefill_tokens,num_decode_tokens\n30.0,99,20.0,10.0\n"
    (entry,) = read(text, "a.csv").entries
    assert (entry.input_tokens, entry.output_tokens, entry.time_s) == (20, 10, None)


@given(st.permutations(range(6)), st.lists(st.integers(0, 99), min_size=6, max_size=6), st.data())
def test_vidur_metrics_add_up_gaps_in_the_order_of_arrival(order, eighths, data):
    times_s = list(accumulate([0, *(n / 8 for n in eighths[1:])]))
    rows = [
        {
            "Request Id": n,
            "request_inter_arrival_delay": eighths[n] / 8 if n else "",
            "request_num_tokens": 99,
            "request_num_prefill_tokens": n + 1,
            "request_num_decode_tokens": 0 if n == 2 else 7,
        }
        for n in order
    ]
    needed = data.draw(st.integers(1, 6))
    expected = [(times_s[n], n + 1, 7, []) for n in range(6) if n != 2]
    assert requests(read(table(rows), "a.csv", needed)) == expected[:needed]


@pytest.mark.parametrize("form", ["[, ]", "[ ]", "{,}", " | "])
def test_bailian_as_a_table(form):
    def cell(ids):
        return form[0] + form[1:-1].join(map(str, ids)) + form[-1]

    rows = [row | {"hash_ids": cell(row["hash_ids"])} for row in BAILIAN[::-1]]
    dataset = read(table([rows[-1] | {"parent_chat_id": ""}, *rows[:-1]], "\t"), "a.tsv")
    assert (requests(dataset), dataset.block_tokens) == (sample("qwen-bailian.jsonl"), 16)


@given(
    st.sampled_from([16, 64, 512]),
    st.lists(st.integers(3000, 9000), min_size=4, max_size=8),
    st.sampled_from([(0, 1), (0, 0), (700, 0)]),
)
def test_the_block_size_is_that_of_most_rows(size, lengths, covered):
    answer, partial = covered
    rows = [
        {"input_length": n, "output_length": 700}
        | {"hash_ids": [0] * ((n + answer + partial * (size - 1)) // size)}
        for n in lengths
    ]
    dataset = read([*rows, rows[0] | {"hash_ids": [0] * 2000}])
    assert (dataset.block_tokens, dataset.file.notes) == (size, ())


def test_a_stated_block_size_holds():
    row = {"num_prefill_tokens": 600, "block_hash_ids": "[1, 2]", "block_size": 16}
    assert read(table([row]), "a.csv").block_tokens == 16


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        (PAGES[0], "1 of the export's 2 pages"),
        ([LOGS[0], LOGS[1] | {"model_group": "code"}], "such as chat and code, all go to one"),
        (started(lambda time: f"{time:%Y-%m-%d %H:%M}"), "only whole minutes"),
        ([row | {"hash_ids": [0, 1]} for row in BAILIAN], "16 were assumed; .* block_size"),
        ([{"input_tokens": 9, "tokens_out": 3}], "tokens_out was not read"),
        ([{"num_prefill_tokens": 9}], "lengths are missing"),
        ([{"input_tokens": 9, "endTime": 3}], "endtime was not read"),
    ],
)
def test_what_the_replay_may_miss_is_said(rows, note):
    (said,) = read(rows).file.notes
    assert re.search(note, said)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"startTime": "2026-03-09", "spend": 2, "models": {}}], "summarize=false"),
        ({"results": [], "metadata": {"total_spend": 0}}, "a row for each request"),
        ([{"Date": "2026-03-09", "Requests": 40, "Prompt Tokens": 900}], "adds up 40 requests"),
        ([{"arrived_at": 0, "num_total_tokens": 9}], "found no prompt"),
        ([row | {"timestamp": round(row["timestamp"] * 1000)} for row in BAILIAN], "--time-unit"),
        ([{"Date": day, "Time": 1, "PromptTokenCount": 9} for day in "12"], "rows of one date"),
        ([{"time": "14:00:01", "input_tokens": 9}], "--time-unit none"),
        ([{"inter_request_time": gap, "input_tokens": 9} for gap in (0, 400)], "--time-unit s"),
        ([{"inter_request_time": gap, "input_tokens": 9} for gap in (0.5, None)], "do not add up"),
        ([BAILIAN[0] | {"hash_ids": "[0 1 ... 7 8]"}], "must be a whole list"),
        ([LOGS[0] | {"spend": float("nan")}], "line 1: it is not valid JSON .* at 'NaN"),
        ([BAILIAN[0] | {"hash_ids": "[0, 1, 2"}], "must be a whole list"),
    ],
)
def test_what_could_be_misread_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        read(rows)


@pytest.mark.parametrize(
    "text",
    [
        "--\n-- PostgreSQL database dump\n--\n",
        "-[ RECORD 1 ]---\nprompt_tokens | 9\n",
        "0,338,10\n0.346,346,53\n",
        "a1\tacompletion\t241\t10\tchat\na2\tacompletion\t289\t72\tchat\n",
    ],
)
def test_a_table_without_a_header_is_not_sent_as_prompts(text):
    with pytest.raises(InputError, match=r"as CSV|without a header"):
        read(text, "a.txt")


def test_a_log_is_replayed_as_it_was_served(mock):
    row = LOGS[0] | {"completion_tokens": 2}
    embedding = row | {"call_type": "aembedding", "prompt_tokens": 7, "completion_tokens": 0}
    read([row, row | {"stream": False}, row | {"model_parameters": {"stream": False}}, embedding])
    measure(mock, dataset="a.json", time_unit="none")
    assert [body["stream"] for body in mock.bodies] == [True, False, False]
    (source,) = plan_load(Load(dataset="a.json", endpoint="embeddings"), 0).sources
    assert [entry.input_tokens for entry in source.dataset.entries] == [7]
