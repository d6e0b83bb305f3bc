import gzip
import json
import tempfile
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.errors import InputError
from stallscope.traces.pytorch.stream import EventStream
from stallscope.traces.source import Source

LOOK_ALIKES = ['}, {"ph": "X"', "}]}", '"traceEvents": [', "\\", '"', "],", "\n  },\n  {", "é"]
texts = st.lists(st.sampled_from(LOOK_ALIKES) | st.text(max_size=3), max_size=3).map("".join)
nested = st.lists(st.fixed_dictionaries({"name": texts, "ts": st.integers(0, 9)}), max_size=3)
events = st.fixed_dictionaries(
    {"name": texts, "ts": st.integers(0, 10**12), "args": st.fixed_dictionaries({"x": nested})}
).flatmap(lambda event: st.permutations(list(event.items())).map(dict))
layouts = st.fixed_dictionaries(
    {
        "indent": st.sampled_from([None, 0, 2, "\t"]),
        "separators": st.sampled_from([(",", ":"), (", ", ": "), (" ,\r\n", " : ")]),
        "ensure_ascii": st.booleans(),
    }
)
FRAMES = [
    (b"[", b"]"),
    (b'\xef\xbb\xbf {"traceEvents":[', b"]}"),
    (b'{"a": [{"id": 0}, {"id": 1}], "traceEvents" : [\n', b'\n], "b": [{"id": 0}, {"id": 1}]}'),
]
block_sizes = st.integers(1, 400)


@st.composite
def traces(draw):
    """The text, where its events begin, and each event with the place where it ends."""
    (text, tail), layout, ends = draw(st.sampled_from(FRAMES)), draw(layouts), []
    start = len(text)
    for event in draw(st.lists(events, max_size=6)):
        text += layout["separators"][0].encode() if ends else b""
        text += json.dumps(event, **layout).encode()
        ends.append(((event["name"], event["ts"]), len(text)))
    return text + tail, start, ends


def read(data, block_bytes=2**16):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace")
        path.write_bytes(data)
        with path.open("rb") as file:
            stream = EventStream(Source(path, file, lambda _: None), block_bytes)
            return [event for block in stream for event in block], stream


def seen(events):
    return [(event.name, event.ts) for event in events]


@given(traces(), block_sizes)
def test_any_layout_in_blocks_of_any_size_gives_what_json_loads_does(trace, block_bytes):
    whole = json.loads(trace[0])
    expected = whole if isinstance(whole, list) else whole["traceEvents"]
    found, stream = read(trace[0], block_bytes)
    assert seen(found) == [(event["name"], event["ts"]) for event in expected]
    assert not stream.cut_short
    assert not stream.skipped


@given(traces(), block_sizes, st.data())
def test_a_cut_anywhere_gives_the_events_before_it(trace, block_bytes, data):
    text, start, ends = trace
    for cut in data.draw(st.lists(st.integers(start, len(text) - 1), min_size=5, max_size=5)):
        found, stream = read(text[:cut], block_bytes)
        assert seen(found) == [event for event, end in ends if end <= cut]
        assert stream.cut_short
        assert not stream.skipped


def test_a_cut_in_the_compressed_bytes_loses_nothing_that_can_be_unpacked():
    text = json.dumps([{"name": f"k{ts**3}", "ts": ts} for ts in range(60)]).encode()
    packed = gzip.compress(text)
    for cut in range(100, len(packed)):
        intact = zlib.decompressobj(wbits=31).decompress(packed[:cut])
        found, stream = read(packed[:cut], 256)
        assert (len(found), stream.cut_short) == (intact.count(b"}"), True)


@pytest.mark.parametrize("block_bytes", [7, 2**16])
@pytest.mark.parametrize(
    ("name", "more", "mended"),
    [
        (b"a\x01\tb\nc", b"", "a\x01\tb\nc"),
        (b"config.py(0): \xff", b"", "config.py(0): \ufffd"),
        (rb"torch\cuda\utils.py", b"", r"torch\cuda\utils.py"),
        (b"C:\\", b"", "C:\\"),
        (b'Library("a", "b")', b"", 'Library("a", "b")'),
        (b'5" disk', b"", '5" disk'),
        (b"k: inf, nan", b', "blocks per SM": inf, "x": -nan, "y": NaN', "k: inf, nan"),
        (b"k", b', "Process Group Description": , "Group size": 2', "k"),
        (b"k", b', "Concrete Inputs": [""a"", "\\x"],', "k"),
    ],
)
def test_what_kineto_writes_wrongly_is_mended(name, more, mended, block_bytes):
    broken = b'{"name": "%b", "ts": 2, "args": {"correlation": 9%b}}' % (name, more)
    text = b'{"traceEvents": [{"name": "a", "ts": 1}, %b, {"name": "b", "ts": 3}, %b]}'
    found, stream = read(text % (broken, broken), block_bytes)
    assert seen(found) == [("a", 1), (mended, 2), ("b", 3), (mended, 2)]
    assert found[1].args.correlation == 9
    assert not stream.cut_short


def test_an_event_beyond_mending_costs_only_itself():
    found, stream = read(
        b'[{"ts": 1}, {"ts": ?}, {"ts": []}, 7, {"ts": 1%b}, {"ts": 2},]' % (b"0" * 5000)
    )
    assert ([event.ts for event in found], stream.skipped) == ([1, 2], 4)


@pytest.mark.parametrize(
    ("start", "filler", "count", "message"),
    [
        (b'[{"name": "', b"x", 17 * 2**20, "an event over the limit of 16 MiB"),
        (b'[{"args": ', b"[", 100_000, "nested too deeply"),
        (b"", b'{"traceEvents": []}', 2, "several traces joined"),
    ],
)
def test_limits_are_named(start, filler, count, message):
    with pytest.raises(InputError, match=message):
        read(start + filler * count)
