"""A quick subset of the lab, on real llama.cpp. A shared machine may add a neighbour of its own."""

import pytest

from stallscope.lab.cases.catalogue import kind_rotation
from support import OF_A_SHARED_MACHINE, stallscope, stallscope_json

pytestmark = pytest.mark.llama

KINDS = ["stopped", "healthy"]


def test_faults_are_injected_and_named_and_the_cases_can_be_scored_again():
    names = [kind and kind.name for kind in kind_rotation("llama.cpp")]
    seeds = ",".join(str(names.index(name)) for name in KINDS)
    card = stallscope_json("lab", "run", "--seeds", seeds, "--out", "cases")

    assert [case["truth"]["kind"] for case in card["cases"]] == KINDS, card["skipped"]
    for case in card["cases"]:
        found = set(case["answers"]["host"]["found"]) - OF_A_SHARED_MACHINE
        assert found == set(case["truth"]["causes"]), case["truth"]["how"]
    assert stallscope_json("lab", "score", "cases")["scores"] == card["scores"]
    assert "Right cause first" in stallscope("lab", "score", "cases").stdout


def test_random_fields_are_drawn_timed_and_scored():
    arguments = "--seeds", "0", "--only", "field", "--decoys", "0", "--out", "drawn"
    card = stallscope_json("lab", "random", *arguments)
    assert card["skipped"] == []
    assert all(case["truth"]["measured_speedup"] >= 1.5 for case in card["cases"])
