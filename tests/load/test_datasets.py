import csv
import io
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError
from stallscope.load.datasets.numbers import read_count
from stallscope.load.datasets.reader import read_dataset
from support import measure, stallscope, warns

PROMPTS = ["Hello, world", 'Say "hi"; twice']


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(name, text, column=None):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, name)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_dataset(file, column, None).entries


def send(mock, name, text, **load):
    Path(name).write_text(text)
    return measure(mock, dataset=name, **load)


def chat(*texts):
    speakers = ["human", "gpt"] * len(texts)
    return {
        "conversations": [{"from": s, "value": t} for s, t in zip(speakers, texts, strict=False)]
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'Hello, world\r\n\r\nSay "hi"; twice'),
        ("a.csv", 'id,prompt\n1,"Hello, world"\n2,"Say ""hi""; twice"\n'),
        ("a.CSV", '\ufeffMy export\n\nID; Prompt \n1;Hello, world\n;\n2;"Say ""hi""; twice"\n'),
        ("a.tsv", 'question\tid\nHello, world\t1\nSay "hi"; twice\t2\n'),
        ("a.jsonl", lines(*({"Prompt": text} for text in PROMPTS)) + "\n"),
        ("a.json", json.dumps(PROMPTS, indent=1)),
        ("a.json", lines(*({"text": text} for text in PROMPTS))),
        ("sharegpt.json", json.dumps([chat(text, "Hi") for text in PROMPTS])),
    ],
)
def test_every_format_gives_the_same_prompts(name, text):
    assert [entry.turns[0] for entry in read(name, text)] == PROMPTS


def test_parquet(tmp_path):
    pq.write_table(pa.table({"body_text": PROMPTS, "max_tokens": [5, None]}), "a.parquet")
    entries = read_dataset(tmp_path / "a.parquet", "body_text", None).entries
    assert [(e.turns[0], e.output_tokens) for e in entries] == [(PROMPTS[0], 5), (PROMPTS[1], 0)]


@given(
    st.lists(st.text('ab,;|\t"\n é', min_size=1).map(lambda text: f"x{text}y"), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_what_a_spreadsheet_writes_comes_back(prompts, separator):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("id", "prompt"), *enumerate(prompts)])
    assert [entry.turns[0] for entry in read("a.csv", table.getvalue())] == prompts


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    *("prompt", "messages", "conversations", "body", "role", "from", "value", "n"),
                    *("content", "input_length", "timestamp", "hash_ids", "max_tokens"),
                ]
            ),
            inner,
        )
    ),
)


@given(st.lists(_JSON, min_size=1, max_size=3).map(lambda rows: lines(*rows)) | st.binary())
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.parquet"])
def test_any_file_gives_requests_or_a_clear_error(name, text):
    try:
        assert all(entry.turns or entry.body or entry.input_tokens for entry in read(name, text))
    except InputError as error:
        assert name in str(error)


@given(st.integers(0, 10_000_000), st.sampled_from(["", ",", " ", "'"]))
def test_a_count_may_have_a_thousands_separator(count, separator):
    assert read_count("x", f"{count:,}".replace(",", separator)) == count


@pytest.mark.parametrize(
    ("times", "gap_s"),
    [
        (["1,188", "2,5"], 1.312),
        (["1.188", "1.189,5"], 1.5),
        (["1,188", "1,189.5"], 1.5),
        (["1.188", "2.188"], 1),
        (["\uff11\uff0e\uff15", "2"], 0.5),
        (["12/05/2024 23:59:59", "13/05/2024 00:00:01"], 2),
        (["5/12/2024 11:59:59 PM", "5/13/2024 12:00:01 AM"], 2),
        (["01/02/2024 14:00:00", "01/02/2024 14:00:03.5"], 3.5),
        (["01.02.2024 23:59:59", "02.02.2024 00:00:01"], 2),
        (["31 May 2024 23:59:59", "1 June 2024 00:00:01"], 2),
    ],
)
def test_any_row_may_show_the_notation_of_the_times(times, gap_s):
    first, second = read("a.csv", "timestamp_s;prompt\n" + "".join(f"{t};a\n" for t in times))
    assert second.time_s - first.time_s == pytest.approx(gap_s)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "timestamp_s;prompt\n1,188;a\n2;b\n", "'1,188' may have a decimal mark"),
        ("a.csv", "arrival,prompt\n1/2/2024 9:00:00,a\n1/3/2024 9:00:00,b\n", "day or the month"),
        ("a.csv", "arrival,prompt\n31/05/2024 14:00,a\n", "line 2: arrival must be"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "line 3: it is not valid JSON"),
        ("a.jsonl", lines({"prompt": "a"}, {"prompt": 7}), "line 2: prompt must be text"),
        ("a.jsonl", lines({"prompt": "a"}, {"messages": []}), "line 2: messages must be"),
        ("a.jsonl", lines({"x": "a"}), "line 1: .* --column"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": ""}\n]', "line 3: prompt is empty"),
        ("a.csv", 'prompt,max_tokens\n"a\nb",1\nc,many\n', "line 4: max_tokens must be"),
        ("a.csv", "prompt,max_tokens\na,b,3\n", "line 2: it has 3 cells"),
        ("a.txt", "a\né\n".encode("latin-1"), "line 2: it is not UTF-8"),
        ("a.jsonl", '{"messages": ' + "[" * 10**5, "line 1: .*nested"),
        ("a.txt", "\n", "holds no request"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_by_its_line(name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


def test_a_bad_row_far_down_stops_the_run_before_the_server_is_contacted(mock):
    Path("a.jsonl").write_text(lines(*[{"prompt": "a"}] * 500, {"prompt": None}))
    done = stallscope("bench", mock.url, "--dataset", "a.jsonl", "--requests", 1)
    assert (done.returncode, mock.paths) == (2, [])
    assert "a.jsonl, line 501" in done.stderr


def test_a_whole_body_is_sent_as_it_is(mock):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "What?"}, image]}],
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "response_format": {"type": "json_object"},
        "max_tokens": 2,
    }
    send(mock, "a.jsonl", lines(body))
    ours = {"model": "mock", "stream": True, "stream_options": {"include_usage": True}}
    assert mock.bodies == [body | ours]
    assert read_dataset(Path("a.jsonl"), None, None).file.has_media
    del body["messages"][0]["content"][1]
    Path("b.jsonl").write_text(lines(body))
    assert read_dataset(Path("b.jsonl"), None, None).file.has_media is False


def test_a_recorded_conversation_gives_its_turns_and_the_lengths_of_its_answers(mock):
    rows = [chat("one", "x" * 8, "two", "x" * 20), {"conversations": []}]
    result = send(mock, "a.json", json.dumps(rows), turns=9, output_tokens=None)
    assert (mock.prompts, [body["max_tokens"] for body in mock.bodies]) == (["one", "two"], [2, 5])
    assert warns(result, "1 row of a.json")


def test_a_mooncake_trace_keeps_its_times_lengths_and_shared_blocks(mock):
    rows = [
        {"timestamp": 1000, "input_length": 600, "output_length": 2, "hash_ids": [0, 1]},
        {"timestamp": 1600, "input_length": 700, "output_length": 4, "hash_ids": [0, 2]},
    ]
    stage = send(mock, "a.jsonl", lines(*rows), speed=2).stages[0]
    first, second = (prompt.split() for prompt in mock.prompts)
    assert (len(first), len(second), stage.output_tokens) == (600, 700, 6)
    assert first[:512] == second[:512]
    assert first[512:530] != second[512:530]
    assert stage.offered_per_s == pytest.approx(1 / 0.3)


def test_block_ids_may_have_a_point_unless_digits_were_lost():
    row = {"timestamp": 0, "input_length": 600, "output_length": 2}
    assert list(read("a.jsonl", lines(row | {"hash_ids": [0.0, 7.0]}))[0].blocks) == [0, 7]
    with pytest.raises(InputError, match="line 1: hash_ids must be whole"):
        read("a.jsonl", lines(row | {"hash_ids": [0, 1e19]}))


def test_a_boolean_is_no_block_id():
    row = {"timestamp": 0, "input_length": 600, "output_length": 2, "hash_ids": [0, True]}
    with pytest.raises(InputError, match="line 1: hash_ids must be whole"):
        read("a.jsonl", lines(row))


def test_a_burstgpt_trace_is_in_seconds_and_its_failures_are_skipped():
    header = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    rows = "45,GPT-4,10,20,30,API log\n5,ChatGPT,7,3,10,API log\n9,ChatGPT,8,0,8,API log\n"
    entries = read("a.csv", header + rows)
    assert [(e.time_s, e.input_tokens, e.output_tokens) for e in entries] == [
        (5, 7, 3),
        (45, 10, 20),
    ]
