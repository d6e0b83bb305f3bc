from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mock_server import event
from stallscope.load.stream import MAX_LINE_BYTES, StreamError, StreamParser
from support import SAMPLES, needs_samples


def parse(*pieces):
    parser = StreamParser()
    return parser, [tokens for piece in pieces for tokens in parser.feed(piece)]


@given(st.lists(st.integers(1, 5), min_size=1), st.lists(st.integers(0, 2000)), st.booleans())
def test_counts_do_not_depend_on_how_the_bytes_are_split(sizes, cuts, crlf):
    totals = [sum(sizes[: index + 1]) for index in range(len(sizes))]
    events = [event("🦙", usage={"completion_tokens": total}) for total in totals]
    stream = b": hello\n\n" + event("") + b"".join(events) + event("", "stop") + b"data:[DONE]\n\n"
    stream = stream.replace(b"\n", b"\r\n") if crlf else stream
    parser, counts = parse(*(stream[a:b] for a, b in pairwise([0, *sorted(cuts), None])))
    assert counts == sizes
    assert parser.finished
    assert parser.done


@given(st.binary())
def test_junk_in_an_event_is_a_stream_error_or_no_token(junk):
    try:
        assert parse(b"data: " + junk + b"\n")[1] == []
    except StreamError as error:
        assert error.kind == "bad-stream"


def test_a_total_in_the_closing_event_is_not_a_burst_of_tokens():
    parser, counts = parse(
        event("ab"), event("cd"), event("", "length", usage={"completion_tokens": 8})
    )
    assert counts == [1, 1]
    assert parser.output_tokens == 8


def test_the_engines_own_prefill_time_is_kept():
    parser, _ = parse(b'data: {"choices":[],"metrics":{"time_to_first_token_ms":2.5}}\n')
    assert parser.prefill_ns == 2_500_000


def test_an_endless_line_hits_the_limit():
    with pytest.raises(StreamError):
        parse(*[b"x" * 2**20] * (MAX_LINE_BYTES // 2**20 + 1))


@needs_samples
@pytest.mark.parametrize(
    ("name", "chunks", "tokens"),
    [
        ("llama.cpp-9222/chat-usage.sse", 12, 12),
        ("llama.cpp-9222/chat-timings-progress.sse", 12, 12),
        ("llama.cpp-9222/completions-multibyte.sse", 4, 12),
        ("vllm-0.26.0-gpu/chat-continuous-usage.sse", 6, 6),
    ],
)
def test_real_streams(name, chunks, tokens):
    parser, counts = parse((SAMPLES / name).read_bytes())
    assert (len(counts), parser.output_tokens, parser.finished) == (chunks, tokens, True)
