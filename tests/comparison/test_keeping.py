"""What `--prove` keeps, on comparisons of a real run with its clock stretched."""

from types import SimpleNamespace

import pytest

from stallscope.comparison.experiment import _rated
from stallscope.comparison.experiment_results import Experiment, Status, VariantResult
from stallscope.comparison.metrics import Criterion
from stallscope.comparison.samples import sample_run
from stallscope.comparison.selection import choose, is_settled
from stallscope.comparison.verdict import compare_sides
from stallscope.run.reader import read_run
from stretching import with_stages
from support import unpack


@pytest.fixture(scope="module")
def tried(tmp_path_factory):
    sample = sample_run(read_run(unpack("h100-0.5b-healthy", tmp_path_factory.mktemp("run"))), "")

    def variant(name, factors, fields, before=()):
        a = [with_stages(sample, (f, {"within_slo": 0.5} | dict(before))) for f in (1, 1.1)]
        b = [with_stages(sample, (f, {"within_slo": 0.5} | fields)) for f in factors]
        found = compare_sides(a, b, Criterion(), ())
        result = VariantResult(
            name=name,
            status=Status.RESULT,
            reason=None,
            trials=2,
            failure=None,
            failures=found.failures[1],
            comparisons={"load": found},
        )
        return _rated(result, SimpleNamespace(ablation=False))

    def experiment(**variants):
        results = tuple(variant(name, *given) for name, given in variants.items())
        return Experiment(
            **dict.fromkeys(Experiment.__struct_fields__) | {"variants": (None, *results)}
        )

    return experiment


def test_the_fastest_value_is_kept(tried):
    chosen, reasons = choose(tried(good=((0.5, 0.5), {}), better=((0.3, 0.3), {})), ())
    assert (chosen, reasons["good"]) == ("better", "another value did better")


def test_the_slo_comes_before_speed(tried):
    fast, timely = ((0.3, 0.3), {"within_slo": 0.2}), ((1, 1.1), {"within_slo": 1.0})
    assert choose(tried(fast=fast, timely=timely), ())[0] == "timely"


def test_an_unclear_gain_needs_more_rounds_unless_its_finding_is_gone(tried):
    experiment = tried(change=((0.8, 1.0), {}))
    assert (choose(experiment, ())[0], is_settled(experiment, (), 2)) == (None, False)
    chosen, reasons = choose(experiment, {"change"})
    assert (chosen, is_settled(experiment, {"change"}, 2)) == ("change", True)
    assert "unproved" in reasons["change"]


def test_failures_come_before_speed(tried):
    failing, slow = {"failed": 300}, (2, 2)
    chosen, reasons = choose(tried(fast=((0.3, 0.3), failing), good=((0.5, 0.5), {})), {"fast"})
    assert chosen == "good" and "of its requests failed" in reasons["fast"]
    assert choose(tried(fast=((0.3, 0.3), failing, failing)), {"fast"})[0] is None
    mended = tried(fewer=((0.3, 0.3), {"failed": 30}, failing), none=(slow, {}, failing))
    chosen, reasons = choose(mended, ())
    assert (chosen, is_settled(mended, (), 1)) == ("none", True)
    assert reasons["none"].startswith("0% of requests fail, down from")


def test_a_cure_that_is_slower_is_not_kept(tried):
    assert choose(tried(change=((2, 2), {})), {"change"})[0] is None
