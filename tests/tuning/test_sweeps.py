from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError, tune_table
from stallscope.run.tuning import Range
from support import sample, stallscope, stallscope_json

HEADER = ["tokens", "block_m", "block_n", "ms"]
ROWS = [[1, 16, 32, 1.125], [1, 32, 64, 10.5], [8, 16, 32, 30.25], [8, 32, 64, 12.125]]
SMALL, LARGE = {"block_m": 16, "block_n": 32}, {"block_m": 32, "block_n": 64}
TABLE = (Range(1, 3, SMALL), Range(4, 8, LARGE))


def read(text, **options):
    Path("sweep.csv").write_text(text, encoding="utf-8", newline="")
    return tune_table("sweep.csv", **options)


def csv(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


@given(
    separator=st.sampled_from([",", ";", "\t", ", "]),
    end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    above=st.sampled_from(["", "\ufeff", "Tile sweep, run 3\n\n"]),
    case=st.sampled_from([str.lower, str.upper, lambda name: name.replace("_", " ").title()]),
    rows=st.permutations(ROWS),
    columns=st.permutations(range(4)),
    indexed=st.booleans(),
)
def test_a_sweep_reads_the_same_however_it_was_saved(
    separator, end, above, case, rows, columns, indexed
):
    lines = [[row[place] for place in columns] for row in [list(map(case, HEADER)), *rows]]
    lines = [[number or "", *line] if indexed else line for number, line in enumerate(lines)]
    text = csv(lines, separator, end)
    assert read(above + (text.replace(".", ",") if separator == ";" else text)).table == TABLE


def test_failures_repeats_and_other_figures_are_no_tiles():
    rows = [[*row, 0.1 + row[3], "ok"] for row in [*ROWS, *ROWS, [1, 16, 32, 99.0]]]
    result = read(csv([[*HEADER, "spread", "notes"], *rows, [8, 64, 64, "OOM", "", "too large"]]))
    assert result.table == TABLE
    assert result.warnings == (
        "Skipped 1 row without a time.",
        "These columns are no knobs: spread, notes.",
    )


def test_a_measurement_in_whole_numbers_can_be_ignored():
    text = csv([[*HEADER, "Shared Bytes"], *([*row, row[1] * row[2]] for row in ROWS)])
    assert read(text).table != TABLE
    result = stallscope_json("tune", "table", "sweep.csv", "--ignore", "Shared Bytes")
    assert [found["config"] for found in result["table"]] == [SMALL, LARGE]
    with pytest.raises(InputError, match="no column 'regs'"):
        read(text, ignore=["regs"])


def test_a_time_may_carry_its_unit():
    rows = [
        [*row[:3], f"{row[3] * 1000:g} µs" if row[0] == 1 else f"{row[3]}ms", "H200"]
        for row in ROWS
    ]
    assert read(csv([[*HEADER, "gpu"], *rows])).table == TABLE


def test_a_row_for_the_default_gives_the_gain_and_keeps_its_place():
    result = read(csv([HEADER, *ROWS, [1, "default", "default", 2.25], [8, "", "", 12.2]]))
    assert result.table == (Range(1, 1, SMALL), Range(2, 8, None))
    assert [size.speedup for size in result.sizes] == [2, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("rows,block_m,ms\n4,16,1\n", "rows are tokens times"),
        ("tokens,block_m,ms\n", "no row"),
        ("tokens,ms\n1,2\n", "no column holds a knob"),
        ("tokens,block_m,block_m,ms\n1,1,2,3\n", "twice"),
        ("tokens,block_m,ms\n0,16,1\n", "line 2: tokens must be from 1"),
        ("tokens,block_m,ms\n1.5,16,1\n", "line 2: tokens must be a whole number"),
        ("tokens,block_m,ms\n1,16,1\n1,3z,1\n", "line 3: block_m has whole numbers elsewhere"),
        ("tokens,block_m,ms\n1,16,-1\n", "line 2: ms must be a time above 0"),
        ("tokens;block_m;us\n1;16;987\n1;32;1,234\n", "line 3: the commas"),
        ("tokens,block_m,ms\n1,16,1,5\n", "line 2: it has 4 cells"),
    ],
)
def test_a_bad_sweep_is_told_why(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_markup_in_a_sweep_stays_text():
    read(csv([["tokens", "<i>tile", "ms"], [1, "<script>a", 1], [1, "\x1b[31m", 2]]), out="out")
    page = Path("out/report.html").read_text()
    assert "&lt;script&gt;a" in page and "<script" not in page and "<i>" not in page
    assert "\x1b" not in stallscope("tune", "table", "sweep.csv").stdout


def test_the_cliff_between_four_and_five_tokens_is_found():
    result = stallscope_json("tune", "table", sample("tile-sweeps/ryzen-gpt-oss.csv"))
    found = [(r["min_tokens"], r["max_tokens"], r["config"]["block_n"]) for r in result["table"]]
    assert found == [(1, 1, 32), (2, 4, 32), (5, 8, 128)]
    assert [(c["below_tokens"], c["above_tokens"]) for c in result["cliffs"]] == [(4, 5)]
    assert "above 8 tokens, the engine keeps its default" in result["beyond"]
