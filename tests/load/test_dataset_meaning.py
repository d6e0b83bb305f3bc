"""A dataset is read as its author meant it, or refused: its times, its parts, and what is none."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError, Load
from stallscope.load.datasets.reader import read_dataset
from stallscope.load.plan import plan_load
from support import measure, stallscope, warns

PASSAGE = "The river rose in spring, and the town moved its market up the hill. " * 3
ASKED = "Where is the market?"


def write(content, name="a.jsonl"):
    rows = content if isinstance(content, list) else None
    Path(name).write_text("\n".join(map(json.dumps, rows)) if rows else content)
    return Path(name)


def read(content, name="a.jsonl", column=None, unit=None):
    return read_dataset(write(content, name), column, None, unit).entries


def offsets_s(entries):
    return pytest.approx([entry.time_s - entries[0].time_s for entry in entries], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "input_tokens", "output_tokens", "span_s", "block_tokens"),
    [
        ("vidur.csv", 2682, 470, 3.912, None),
        ("qwen-bailian.jsonl", 2712, 659, 3.617, 16),
        ("litellm-spend-logs.json", 2340, 558, 3.755, None),
    ],
)
def test_known_traces(name, input_tokens, output_tokens, span_s, block_tokens):
    dataset = read_dataset(Path(__file__).with_name("traces") / name, None, None)
    entries = dataset.entries
    assert sum(entry.input_tokens for entry in entries) == input_tokens
    assert sum(entry.output_tokens for entry in entries) == output_tokens
    assert entries[-1].time_s - entries[0].time_s == pytest.approx(span_s)
    assert (len(entries), dataset.block_tokens) == (10, block_tokens)


@given(
    st.integers(10**9, 3 * 10**9),
    st.lists(st.integers(1, 10_000), min_size=1, max_size=4).map(lambda more: [0, *sorted(more)]),
    st.sampled_from([1, 10**3, 10**6, 10**9]),
    st.sampled_from(["timestamp", "Time", "arrival_time", "created_at"]),
    st.sampled_from(
        [
            {"input_length": 9, "output_length": 2, "hash_ids": [1]},
            {"Request tokens": 9},
            {"prompt": "Hello"},
            {"prompt": "Hello", "temperature": 0},
            {"messages": [{"role": "user", "content": "Hello"}]},
            {"body": {"prompt": "Hello"}},
            {"conversations": [{"from": "human", "value": "Hello"}]},
        ]
    ),
)
def test_unix_times_keep_their_pace_in_any_unit_and_row(start_s, times_s, per_s, name, row):
    entries = read([row | {name: (start_s + time_s) * per_s} for time_s in times_s])
    assert offsets_s(entries) == times_s
    assert not any(name in (entry.body or ()) for entry in entries)


@pytest.mark.parametrize(
    ("header", "first", "second", "unit", "gap_s"),
    [
        ("timestamp,prompt", "2026-03-09 14:00:00", "2026-03-09T14:00:02Z", None, 2),
        ("timestamp,prompt", 0, 0.5, None, 0.5),
        ("timestamp,prompt", 0, 500, "ms", 0.5),
        ("Timestamp (ms),prompt", 0, 500, None, 0.5),
        ("arrival_time_us,input_tokens", 0, 500, None, 0.0005),
        ("timestamp_ns,prompt", 0, 2 * 10**9, None, 2),
        ("timestamp,input_length", 0, 500, None, 0.5),
        ("timestamp,input_length", 0, 500.5, None, 0.5005),
        ("timestamp,input_length", 0, 500, "s", 500),
    ],
)
def test_other_times(header, first, second, unit, gap_s):
    entries = read(f"{header}\n{first},7 000\n{second},7 000\n", "a.csv", unit=unit)
    assert offsets_s(entries) == [0, gap_s]


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("timestamp,prompt", 0, 500),
        ("timestamp,input_tokens", 5, 7),
        ("timestamp,input_length", 0, 0.3),
        ("timestamp,input_length", 0, 2),
        ("timestamp,input_length", 0, 1_700_000_000),
        ("timestamp_ms,prompt", 1_700_000_000, 1_700_000_002),
        ("timestamp,prompt", 46000.5, 46000.50002),
        ("timestamp,prompt", 0.5, ""),
    ],
)
def test_times_that_can_be_read_two_ways_are_refused_unless_they_are_not_used(
    header, first, second
):
    file = write(f"{header}\n{first},7 000\n{second},7 000\n", "a.csv")
    with pytest.raises(InputError, match=r"a\.csv.*--time-unit"):
        plan_load(Load(dataset=file), 0)
    for options in ({"time_unit": "none"}, {"rate": 2}):
        assert plan_load(Load(dataset=file, **options), 0).workload.stages[0].trace_speed is None


def test_dates_that_span_months_are_not_waited_for():
    file = write([{"prompt": "Hello", "created_at": day} for day in ("2025-01-01", "2025-04-11")])
    with pytest.raises(InputError, match="takes 100 days"):
        plan_load(Load(dataset=file), 0)
    assert plan_load(Load(dataset=file, duration=5), 0).workload.stages[0].trace_speed == 1


def test_a_column_that_is_only_called_time_is_none():
    assert read([{"prompt": "Hello", "time": "morning"}])[0].time_s is None


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"question": ASKED, "context": PASSAGE, "answer": PASSAGE * 2}, [PASSAGE, ASKED]),
        ({"input": ASKED, "context": PASSAGE}, [PASSAGE, ASKED]),
        ({"prompt": ASKED, "Passage": PASSAGE}, [PASSAGE, ASKED]),
        ({"prompt": PASSAGE + ASKED, "context": PASSAGE, "question": ASKED}, [PASSAGE + ASKED]),
        ({"query": ASKED, "documents": [{"text": "one"}, {"text": "two"}]}, ["one\ntwo", ASKED]),
        ({"question": ASKED, "text": PASSAGE}, [PASSAGE, ASKED]),
        ({"question": ASKED, "instruction": "Be brief"}, ["Be brief", ASKED]),
        ({"question": ASKED, "choices": ["up", "down"]}, [ASKED, "up\ndown"]),
        ({"question": ASKED, "A": "up", "B": "down", "C": 3}, [ASKED, "up", "down", "3"]),
        ({"instruction": ASKED, "input": "x", "context": PASSAGE}, [ASKED, PASSAGE, "x"]),
        ({"instruction": ASKED, "input": "x", "text": f"### {ASKED} x ### Up"}, [ASKED, "x"]),
        ({"turns": [ASKED], "context": PASSAGE}, [PASSAGE, ASKED]),
    ],
)
def test_every_part_of_a_prompt_is_sent_once(row, parts):
    dataset = read_dataset(write([row]), None, None)
    assert (dataset.entries[0].turns, dataset.file.unsent) == (("\n\n".join(parts),), ())


def test_parts_beside_a_body_go_where_the_server_reads_them():
    more = {"system": "Be brief", "context": PASSAGE, "temperature": 0}
    chat, plain = read(
        [{"messages": [{"role": "user", "content": ASKED}], **more}, {"prompt": ASKED, **more}]
    )
    assert [m["content"] for m in chat.body["messages"]] == ["Be brief", f"{PASSAGE}\n\n{ASKED}"]
    assert plain.body == {"prompt": f"Be brief\n{PASSAGE}\n\n{ASKED}", "temperature": 0}
    assert read([{"turns": [ASKED], "system": "Be brief"}])[0].system == "Be brief"


def test_a_column_that_may_be_a_part_is_asked_about(mock):
    rows = [{"question": ASKED, "wiki_page": PASSAGE}]
    with pytest.raises(InputError, match="--column wiki_page,question"):
        read(rows)
    both = measure(mock, dataset="a.jsonl", column="wiki_page,question")
    alone = measure(mock, dataset="a.jsonl", column="question")
    assert mock.prompts == [f"{PASSAGE}\n\n{ASKED}", ASKED]
    assert warns(alone, "wiki_page of a.jsonl was not sent") and not warns(both, "not sent")
    with pytest.raises(InputError, match="no row has the column 'wiki'"):
        read(rows, column="wiki,question")


def test_what_is_no_text_is_not_sent_as_text():
    with pytest.raises(InputError, match="image is part of the prompt"):
        read([{"question": ASKED, "image": "1.png"}])
    with pytest.raises(InputError, match="input holds only numbers"):
        read("input,output\n512,128\n", "a.csv")


@pytest.mark.parametrize("name", ["a.txt", "a", "a.json", "a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\n<!DOCTYPE html>\n<html><body>\nprompt\nSign in\n",
        "<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n</html>\r\n",
        '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
        "<Error><Code>NoSuchKey</Code></Error>",
        '{"error": "Invalid username or password."}',
        '{\n"message": "Gone for good",\n"status": "410"\n}',
        '{"message":"Forbidden"}',
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 672837942\n",
        "404: Not Found",
        "Entry not found",
        "HTTP/2 302\nlocation: /login\n",
    ],
)
def test_a_failed_download_is_refused(name, text):
    with pytest.raises(InputError, match="not a dataset; did its download fail"):
        read(text, name)


@pytest.mark.parametrize(
    "text",
    [
        "<html> is which tag?\nAnd the next?",
        "<s>[INST] Hello [/INST]</s>",
        "404: Not Found\nWhat does that mean?",
        '{"message": "Hello there"}',
        '{"prompt": "<!DOCTYPE html>", "error": "none"}',
    ],
)
def test_a_prompt_may_speak_of_pages_and_errors(text):
    assert len(read(text, "a.txt")) == len(text.splitlines())


def test_the_command_takes_the_unit(mock):
    write("timestamp,prompt\n0,Hello\n200,Bye\n", "a.csv")
    command = "bench", mock.url, "--dataset", "a.csv", "--json", "--no-html"
    assert (stallscope(*command).returncode, mock.paths) == (2, [])
    (stage,) = json.loads(stallscope(*command, "--time-unit", "ms").stdout)["stages"]
    assert stage["offered_per_s"] == pytest.approx(5)
