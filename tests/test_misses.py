"""The guard on predictions must itself refuse what it is meant to."""

import pytest

from misses import assert_gains


def test_near_gains_and_pinned_misses_pass():
    gains = {"near": (2.1, 2), "high": (3.02, 2), "none": (None, 2)}
    assert_gains(gains, within=0.1, misses={"high": 1.5, "none": None})


@pytest.mark.parametrize(
    ("predicted", "misses"),
    [
        (3.0, {}),
        (None, {}),
        (float("nan"), {}),
        (3.1, {"case": 1.5}),
        (2.9, {"case": 1.5}),
        (2.0, {"case": 1.5}),
        (2.0, {"case": 1.0}),
        (None, {"case": 1.5}),
        (3.0, {"case": None}),
        (2.0, {"no-such-case": 1.5}),
    ],
)
def test_any_other_value_fails(predicted, misses):
    with pytest.raises(AssertionError, match="case"):
        assert_gains({"case": (predicted, 2)}, within=0.1, misses=misses)
