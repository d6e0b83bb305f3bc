import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mock_server import DONE, data, event, usage
from stallscope.load.wire.answer import Answer
from stallscope.load.wire.stream import MAX_EVENT_BYTES, StreamError, StreamParser
from stallscope.run.tables import UNKNOWN, TokenSource
from support import sample_bytes

CAPTURES = [name for name in sample_bytes() if name.endswith(".sse")]


def parse(*pieces):
    """Each piece arrives at the time of its number."""
    chunks = []
    answer = Answer(0, chunks.append, keep_text=True)
    parser = StreamParser(answer)
    for time_ns, piece in enumerate(pieces):
        parser.feed(piece, time_ns)
    return answer, chunks


def reading(*pieces):
    answer, chunks = parse(*pieces)
    sizes = [(chunk.choice, chunk.tokens) for chunk in chunks]
    return sizes, answer.count(), answer.finished, answer.prompt_tokens, "".join(answer.text)


def split(stream, cuts):
    return [stream[a:b] for a, b in pairwise([0, *sorted(cuts), None])]


@given(
    st.lists(st.integers(1, 5), min_size=1),
    st.lists(st.integers(0, 2000)),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
)
def test_counts_do_not_depend_on_how_the_bytes_are_split(sizes, cuts, newline):
    totals = [sum(sizes[: index + 1]) for index in range(len(sizes))]
    events = [event("🦙", usage={"completion_tokens": total}) for total in totals]
    stream = b": hello\n\n" + event("") + b"".join(events) + event("", "stop") + b"data:[DONE]\n\n"
    answer, chunks = parse(*split(stream.replace(b"\n", newline), cuts))
    assert [chunk.tokens for chunk in chunks] == sizes
    assert answer.finished


def test_last_tokens_without_text_come_with_the_total():
    counted = [event("a", usage={"completion_tokens": total}) for total in (1, 2)]
    _, chunks = parse(*counted, event("", "length"), usage(5), DONE)
    assert [(chunk.time_ns, chunk.tokens) for chunk in chunks] == [(0, 1), (1, 1), (3, 3)]


@pytest.mark.parametrize("name", CAPTURES)
@given(st.data())
def test_a_real_stream_reads_the_same_however_it_is_split(name, draws):
    stream = sample_bytes()[name]
    cuts = draws.draw(st.lists(st.integers(0, len(stream)), max_size=30))
    assert reading(*split(stream, cuts)) == reading(stream)


@pytest.mark.parametrize("name", CAPTURES)
def test_a_real_stream_has_the_servers_own_count(name):
    stream = sample_bytes()[name]
    assert reading(*split(stream, range(len(stream)))) == reading(stream)
    answer, _ = parse(stream)
    assert answer.finished
    if counts := re.findall(rb'"(?:completion_tokens|predicted_n)":(\d+)', stream):
        assert answer.count() == (int(counts[-1]), TokenSource.SERVER)


@given(st.binary())
def test_junk_in_an_event_is_a_stream_error_or_no_token(junk):
    try:
        assert parse(b"data: " + junk + b"\n\n")[1] == []
    except StreamError as error:
        assert error.kind == "bad-stream"


def test_events_without_output_are_no_chunks():
    role = event(delta={"role": "assistant", "content": ""})
    answer, chunks = parse(role, event(None), event("a"), event("", "stop"), usage(1), DONE)
    assert [chunk.time_ns for chunk in chunks] == [2]
    assert answer.count() == (1, TokenSource.SERVER)


@pytest.mark.parametrize(
    "thoughts",
    [
        [event(delta={"reasoning_content": "hm"})] * 2,
        [event(delta={"reasoning": "hm", "content": None})] * 2,
        [event("<think>hm"), event("</think>\n\n")],
    ],
)
def test_reasoning_is_output_but_not_the_answer(thoughts):
    answer, chunks = parse(*thoughts, event("42", "stop"))
    assert (len(chunks), answer.answer_ns) == (3, 2)


def test_a_tool_call_is_an_answer():
    call = event(delta={"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]})
    answer, chunks = parse(event(delta={"tool_calls": []}), call, call, event("", "tool_calls"))
    assert (len(chunks), answer.answer_ns, answer.finished) == (2, 1, True)


def test_a_total_in_the_closing_event_is_not_a_burst_of_tokens():
    closing = event("", "length", usage={"completion_tokens": 8})
    answer, chunks = parse(event("ab"), event("cd"), closing)
    assert [chunk.tokens for chunk in chunks] == [1, 1]
    assert answer.count() == (8, TokenSource.SERVER)


def test_lists_of_tokens_count_them_where_the_server_does_not():
    listed = data({"choices": [{"text": "ab", "logprobs": {"tokens": ["a", "b"]}}]})
    assert parse(listed, listed)[0].count() == (4, TokenSource.TOKEN_LISTS)
    assert parse(event("ab"))[0].count() == (UNKNOWN, TokenSource.CHUNKS)


def test_a_stream_has_finished_when_all_its_choices_have():
    opening = [event(index=0), event(index=1), event("", "stop", index=0)]
    assert not parse(*opening)[0].finished
    answer, chunks = parse(*opening, event("y", "stop", index=1), usage(3))
    assert [chunk.choice for chunk in chunks] == [0, 1, 1]
    assert (answer.finished, answer.count()[0]) == (True, 3)


def test_an_event_may_span_several_data_lines():
    document = json.dumps({"choices": [{"text": "a", "finish_reason": "stop"}]}, indent=1)
    stream = "".join(f"data: {line}\n" for line in document.splitlines()) + "\n"
    assert reading(stream.encode())[0] == [(0, 1)]


@pytest.mark.parametrize(
    "error",
    [
        data({"error": {"message": "boom"}}),
        data({"object": "error", "message": "boom"}),
        b"event: error\ndata: boom\n\n",
        b'error: {"message": "boom"}\n\n',
    ],
)
def test_each_spelling_of_an_error_is_one(error):
    with pytest.raises(StreamError) as raised:
        parse(event(), error)
    assert raised.value.kind == "error-event"
    assert b"boom" in raised.value.said


def test_the_engines_own_prefill_time_is_kept():
    answer, _ = parse(data({"choices": [], "metrics": {"time_to_first_token_ms": 2.5}}))
    assert answer.prefill_ns == 2_500_000


def test_an_endless_line_hits_the_limit():
    with pytest.raises(StreamError):
        parse(*[b"x" * 2**20] * (MAX_EVENT_BYTES // 2**20 + 1))
