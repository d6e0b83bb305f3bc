"""How predicted gains are held against measured ones.

A known miss is pinned to its error, which is the predicted gain over the measured one, or None
where nothing was predicted. A better value fails as a worse one does, so that the pin and
docs/accuracy.md are changed together.
"""

import pytest

BAND = 0.02


def assert_gains(gains, *, within, misses):
    """`gains` has each case's predicted and measured gain; all but `misses` are near enough."""
    assert gains, "there are no cases"
    wrong = [f"{case} is pinned, but is no case" for case in misses if case not in gains]
    for case, (predicted, measured) in gains.items():
        error = predicted and predicted / measured
        is_miss = error is None or not abs(error - 1) <= within
        pin = misses.get(case)
        if is_miss != (case in misses) or (is_miss and error != (pin and pytest.approx(pin, BAND))):
            wanted = f"pinned at {pin}" if case in misses else f"not within {within:.0%}"
            wrong.append(f"{case}: {predicted} / {measured} = {error}, {wanted}")
    assert not wrong, "\n".join(wrong)


def assert_replays(results, *, misses):
    """Without a change, a replay is within 3% of its run."""
    off = {case: one.replay_error for case, one in results.items() if not one.replay_error <= 0.03}
    assert off == pytest.approx(misses, BAND), off


def first_gain(result):
    return result.findings[0].predicted_speedup if result.findings else None


def outside_interval(findings, measured):
    """The cases whose finding's interval does not hold the measured gain."""
    return {
        case
        for case, best in findings.items()
        if not best.predicted_speedup_low < measured[case] < best.predicted_speedup_high
    }


def lab_gains(card, level):
    """By seed, for the cases in which that level names every injected cause."""
    return {
        case.truth.seed: (case.answers[level].predicted_speedup, case.truth.gain)
        for case in card.cases
        if case.truth.causes and set(case.truth.causes) <= set(case.answers[level].found)
    }
