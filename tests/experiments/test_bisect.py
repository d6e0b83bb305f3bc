"""The searches, the edits between commands, and `bisect` on mock servers: only its protocol."""

import shlex
import sys
from pathlib import Path
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError, Load, ServerError, bisect
from stallscope.experiments.edits import applied, edits_between, with_defaults
from stallscope.experiments.search import first_slow, smallest_slow_set
from stallscope.lab.servers import free_port
from support import stallscope_json

LOAD = Load(requests=3, output_tokens=4, warmup=0)


def searched(count, needed, suspects=0, refuses=lambda chosen: False):
    asked = set()

    def is_slow(chosen):
        asked.add(frozenset(chosen))
        return None if refuses(chosen) else needed <= set(chosen)

    return smallest_slow_set(range(count), is_slow, suspects), len(asked)


@given(st.integers(1, 20), st.data())
def test_the_search_finds_just_the_items_that_are_needed(count, data):
    needed = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    assert searched(count, needed, data.draw(st.integers(0, count)))[0] == sorted(needed)


@given(st.permutations(range(8)))
def test_an_item_that_needs_another_to_start_is_no_culprit(order):
    culprit, lone, partner = order[:3]
    found, _ = searched(8, {culprit}, refuses=lambda c: lone in c and partner not in c)
    assert found == [culprit]


def test_one_among_twelve_takes_few_tests():
    assert median(searched(12, {place})[1] for place in range(12)) <= 5
    assert searched(12, {0}, suspects=1) == ([0], 1)


@given(st.integers(2, 30), st.data())
def test_the_first_slow_value_is_found_past_those_that_do_not_start(count, data):
    first = data.draw(st.integers(1, count - 1))
    broken = data.draw(st.sets(st.integers(1, count))) - {count - 1}
    fast, slow = first_slow(count, lambda n: None if n in broken else n >= first)
    assert fast < first <= slow and set(range(fast + 1, slow)) <= broken


def words(text):
    return tuple(shlex.split(text))


def test_edits_turn_one_command_into_the_other():
    good = words("env A=1 B=2 taskset -c 1 vllm serve m -tp 1 --dtype=half --sizes 1 2 --x 1")
    bad = words("env A=1 C=3 taskset -c 1 vllm serve m --dtype half --tensor-parallel-size 2 --x 1")
    edits = edits_between(good, bad)
    said = ["without B", "--tensor-parallel-size 2", "without --sizes", "C=3"]
    assert list(map(str, edits)) == said
    assert edits_between(applied(good, (edit.apply for edit in edits)), bad) == []
    assert edits_between(applied(bad, (edit.undo for edit in edits)), good) == []


def test_the_defaults_keep_what_a_server_needs():
    bad = words(
        "env VLLM_TRACE_FUNCTION=1 vllm serve m --port 1 --max-model-len 99 --max-num-seqs 2"
    )
    assert with_defaults(bad, keep_sizes=False) == words("vllm serve m --port 1 --max-model-len 99")
    assert with_defaults(bad, keep_sizes=True)[-2:] == ("--max-num-seqs", "2")


@pytest.fixture
def server():
    port = free_port()
    program = shlex.join([sys.executable, str(Path(__file__).with_name("paced.py"))])
    return f"127.0.0.1:{port}", f"{program} --port {port}"


def test_the_culprit_is_found_and_a_second_search_starts_nothing(server):
    url, program = server
    good, bad = (
        f"{program} --host-ms 30",
        f"KEY_TOKEN=hunter2hunter2 {program} --host-ms 200 --bias 1",
    )
    load = "--requests", 3, "--output-tokens", 4, "--warmup", 0
    arguments = "bisect", url, "--good", good, "--bad", bad, *load, "--out", "out"
    result = stallscope_json(*arguments)
    assert [one["change"] for one in result["culprits"]] == ["--host-ms 200"]
    assert result["mended"].endswith("--bias 1 --host-ms 30")
    assert result["answers"]["status"] == "passed"
    assert not any(b"hunter2" in f.read_bytes() for f in Path("out").rglob("*") if f.is_file())
    started = Path("pids").read_text()
    assert stallscope_json(*arguments)["culprits"] == result["culprits"]
    assert Path("pids").read_text() == started
    with pytest.raises(InputError, match="other commands"):
        bisect(url, LOAD, good=good, bad=f"{program} --host-ms 99", out="out")


def test_a_mended_command_that_answers_differently_is_said_to(server):
    url, program = server
    bad = f"{program} --host-ms {{}} --bias {{}}"
    result = bisect(url, LOAD, bad=bad, over=["30", "200"], html=False)
    assert result.answers.status == "wrong" and "answers differently" in result.summary


def test_a_value_that_does_not_start_stays_a_suspect(server):
    url, program = server
    result = bisect(url, LOAD, bad=f"{program} --host-ms {{}}", over=["30", "x", "200"], html=False)
    assert [one.change for one in result.culprits] == ["x or 200"]
    assert result.mended.endswith("--host-ms 30") and "x did not start" in result.warnings[0]


def test_an_end_that_does_not_start_is_an_error(server):
    url, program = server
    with pytest.raises(ServerError, match="with the good command, the server exited"):
        bisect(url, LOAD, good=f"{program} --crash", bad=program)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"good": "vllm serve a", "bad": "vllm serve b"}, "use --over"),
        ({"good": "vllm serve a", "bad": "vllm serve a"}, "differ in no flag"),
        ({"bad": "serve --fast"}, "give --good too"),
        ({"bad": "vllm serve a", "over": ["1", "2"]}, "where its values go"),
        ({"bad": "vllm serve {}", "over": ["1", "1"]}, "two or more"),
        ({"good": "sh -c 'a -x'", "bad": "sh -c 'a -y'"}, "sh -c"),
        ({"bad": ""}, "empty"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        bisect("127.0.0.1:1", **options)
