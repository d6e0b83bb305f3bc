"""The two CSV files are columns and rows of what `ncu` wrote on an H100."""

import csv
import io
from pathlib import Path

import msgspec
import pytest

from stallscope.errors import InputError
from stallscope.run.trace_tables import KernelCounters

PAGES = [Path(__file__).with_name(f"ncu-{page}.csv") for page in ("raw", "details")]
HEADER = '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'


def details(*metrics):
    return HEADER + "".join('"0","k","{}","{}","{}"\n'.format(*metric) for metric in metrics)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_both_pages_give_the_same_counters(imported, page):
    gather, product = imported(page).rows(KernelCounters)
    assert (gather.name[:26], product.name) == ("void at::vectorized_gather", "_product")
    expected = (657_728, 7_167_488, 0.0023, 0.0062, 36_690_432 + 4_231_168, 0.88)
    assert msgspec.structs.astuple(gather)[1:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.parametrize("delimiter", ";\t,")
def test_a_spreadsheet_with_decimal_commas_changes_nothing(imported, saved, page, delimiter):
    def local(cell):
        return cell.translate(str.maketrans(".,", ",.")) if cell[:1].isdigit() else cell

    rows = [row for row in csv.reader(page.read_text().splitlines()) if len(row) > 2]
    sheet = csv.writer(text := io.StringIO(), delimiter=delimiter)
    sheet.writerows([["\ufeffMy kernels"], [], [title.upper() for title in rows[0]], [""] * 20])
    sheet.writerows(map(local, row) for row in rows[1:])
    assert imported(saved(text.getvalue())).rows(KernelCounters) == imported(page).rows(
        KernelCounters
    )


def test_older_units_among_the_programs_output(imported, saved):
    table = details(
        ("Duration", "usecond", "1,000.50"),
        ("Memory Throughput", "%", "40"),
        ("Memory Throughput", "Gbyte/second", "2"),
        ("Achieved Occupancy", "%", "n/a"),
    )
    run = imported(saved('{"loss": 1}\n==PROF== Connected\nsaid "hi\n' + table + "done\n"))
    assert run.rows(KernelCounters) == [KernelCounters("k", 1_000_500, 2_001_000)]


@pytest.mark.parametrize("text", ["2,144", "2.144", "2 144", "2'144", "2.144E+03"])
def test_nanoseconds_are_whole(imported, saved, text):
    run = imported(saved(details(("Duration", "ns", text))))
    assert run.rows(KernelCounters) == [KernelCounters("k", 2144)]


def test_a_cut_table_gives_its_whole_lines(imported, saved):
    run = imported(saved(PAGES[0].read_text()[:-90]))
    assert (len(run.rows(KernelCounters)), run.manifest.files[0].cut_short) == (1, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (details(("Duration", "us", "2.144")), "line 2: '2.144' may be 2.144 or 2144"),
        (details(("Duration", "us", "3-Feb")), "not a number"),
        (details(("Duration", "", "3")), "has no unit"),
        (details(("Registers Per Thread", "", "32")), "ncu --csv --set basic"),
        ("==ERROR== ERR_NVGPUCTRPERM - no permission\n", "run it as root"),
        ("==WARNING== No kernels were profiled.\n", "profiled no kernel"),
    ],
    ids=["ambiguous", "date", "unit", "metrics", "permission", "kernels"],
)
def test_what_cannot_be_read_is_named(imported, saved, text, message):
    with pytest.raises(InputError, match=message):
        imported(saved(text))
