"""Recordings of `benchmarks/cluster/named.py`: real engines, each named with --metrics."""

import pytest

from stallscope import analyse
from support import cases_in, causes, unpack

FOUND = {
    "healthy-six-streams-watch": [],
    "other-weights-run": ["slow-replica", "different-model"],
    "quota-watch-metrics": ["slow-replica"],
    "turns-vllm-watch-metrics": ["prefill-interference"],
    "weights-vllm-run": ["uneven-routing"],
}
WHERE = {
    "other-weights-run": "127.0.0.1:45935",
    "quota-watch-metrics": "127.0.0.1:38795",
    "weights-vllm-run": "127.0.0.1:40255",
}


@pytest.mark.parametrize("name", cases_in("replicas"))
def test_the_fault_is_named_on_its_replica_and_no_other_replica_is_called_slow(name, tmp_path):
    result = analyse(unpack("replicas", tmp_path) / name, html=False)
    assert causes(result) == FOUND[name]
    if name in WHERE:
        assert {one.replica for one in result.findings} == {WHERE[name]}
