"""Cuts the engine's busy time into one period for each step: what the step added to it.

Steps overlap, since the host prepares one while the device runs the one before. Periods do not.
"""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Flags, Floats, Intervals, Ints, Total, ratio
from stallscope.timeline.steps.members import Members
from stallscope.timeline.steps.steps import Steps, previous


@dataclass(frozen=True)
class Periods(Intervals):
    """`resumed` marks those before which the engine had no request."""

    resumed: Flags

    def total(self, amounts: Floats) -> Total:
        """Each period's amount, spread evenly over it."""
        after = np.cumsum(amounts)
        return Total(
            np.column_stack([self.start_s, self.end_s]).ravel(),
            np.column_stack([after - amounts, after]).ravel(),
        )

    def at(self, times_s: Floats) -> Ints:
        """The period under way, or else the next."""
        return np.searchsorted(self.end_s, times_s, side="right").clip(max=len(self.end_s) - 1)

    def share(self, amounts: Floats) -> Floats:
        return ratio(amounts, self.length_s)


def cut_periods(steps: Steps, members: Members) -> Periods:
    earliest_s = steps.start_s.copy()
    np.minimum.at(earliest_s, members.last_step, members.arrived_s)
    # The first arrival among the sequences whose last step is this one or a later one.
    needed_s = np.minimum.accumulate(earliest_s[::-1])[::-1]
    resumed = needed_s > previous(steps.done_s)
    start_s = np.where(resumed, needed_s, previous(steps.done_s))
    end_s = np.minimum(steps.delivered_s, np.append(start_s[1:], np.inf))
    return Periods(start_s, np.maximum(end_s, start_s), resumed)
