"""The protocol of a validation, on a mock server. Its verdicts are tested on real recordings."""

import re
import sys
from pathlib import Path

import pytest

from stallscope import InputError, analyse, validate_table
from stallscope.lab.servers import free_port
from stallscope.run.tuning import Range, Shape, Table, Target
from stallscope.tuning.tables import read_table, write_table
from stallscope.workflows.tuning import validating

TARGET = Target("matmul_ogs", "NVIDIA H200", {}, Shape(32, 4, 2880, 2880, "mxfp4"))
RANGES = (Range(1, 4, {"block_m": 2}), Range(5, 64, {"block_m": 64}))


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(validating, "_STREAMS", (1, 6))
    monkeypatch.setattr(validating, "_STAGE_S", 0.2)
    write_table(Table(target=TARGET, table=RANGES), Path("given"))


def validated(mood, **options):
    server = Path(__file__).with_name("tiled.py")
    command = [f"MOOD={mood}", sys.executable, str(server), "--port", str(free_port())]
    return validate_table("given", command, out="out", html=False, **options)


def test_the_range_that_loses_goes_back_to_the_default():
    result = validated("follows")
    assert [load.tokens for load in result.validation.loads][:2] == [1, 8]
    assert result.table == (RANGES[0], Range(5, 64, None)) == read_table(Path("out")).table
    assert "6 streams" in result.validation.cuts[0].reason
    assert read_table(Path("given")).table == RANGES
    assert analyse("out", html=False) == result


def test_a_table_that_kills_the_server_is_withdrawn():
    result = validated("crashes")
    assert "withdrawn" in result.verdict and "out of memory" in result.verdict
    assert not read_table(Path("out")).tuned and not result.variables


def test_a_table_with_which_requests_fail_is_withdrawn():
    result = validated("drops")
    assert re.match(
        r"\d+% of the requests failed \(.*\) with the table\. .*withdrawn", result.verdict
    )
    assert not read_table(Path("out")).tuned


def test_a_server_that_fails_anyway_proves_nothing():
    result = validated("always drops")
    assert "without the table" in result.verdict.partition(". ")[0]
    assert result.validation.error and not result.validation.loads


def test_a_table_without_tiles_starts_no_server():
    write_table(Table(target=TARGET, table=(Range(1, 8, None),)), Path("given"))
    with pytest.raises(InputError, match="changes no tile"):
        validated("follows")
    assert not Path("out").exists()


def test_other_back_ends_are_set_against_the_table_where_they_can_run(monkeypatch):
    monkeypatch.setattr(validating, "_STREAMS", (1,))
    result = validated("follows", backends=("humming", "marlin"))
    humming, marlin = result.validation.backends
    assert "not installed" in humming.error and not humming.loads
    assert marlin.error is None and marlin.loads[0].ratio.ratio > 2
    assert "The best other back end is `--moe-backend marlin`" in result.verdict
    assert analyse("out", html=False) == result


@pytest.mark.parametrize("name", ["", "--enforce-eager", "Marlin", "a b"])
def test_what_is_no_name_of_a_back_end_starts_no_server(name):
    with pytest.raises(InputError, match="--backends"):
        validated("follows", backends=[name])
    assert not Path("out").exists()
