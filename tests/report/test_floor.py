"""A server with nothing to fix is told its distance from the floor, or what would give it."""

import pytest
from report.test_agreement import stored, texts

from stallscope.report.results.any_result import document_of


@pytest.mark.parametrize(
    ("name", "inner", "said"),
    [
        ("h200-probe-8b-healthy", "", "a decode step takes 5.15 ms, 1.6x the 3.2 ms"),
        ("h100-8b-healthy", "", "a decode step takes 6.84 ms, 1.4x the 4.89 ms"),
        ("llama-healthy", "", "not known; `stallscope roofline MODEL`"),
        ("watch", "healthy", "not known; `stallscope diagnose` on the engine's host"),
        ("format-1", "explain", "not known; it needs a GPU server's log"),
    ],
)
def test_each_output_has_the_floor(name, inner, said):
    for text in texts(document_of(stored(name, inner))):
        assert f"Floor: {said}".replace("`", "") in text.replace("`", "")


def test_a_job_has_none():
    assert all("Floor" not in text for text in texts(document_of(stored("watch", "job"))))
