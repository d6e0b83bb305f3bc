"""A thread's CPU time in each step, from as few readings of its clock as will do.

A reading is a system call, which was seen to slow a step by 7 us. So a step that follows another
closely starts from that one's reading, and one that is no longer than usual may take none.
"""

from collections.abc import Sequence

from stallscope.probe.device_timer import StepTimes

SHORT_PAUSE_NS = 700_000

_LEAST_STEPS = 32
_LONGER = 1.25
# Handing over the GIL takes a healthy thread off its CPU for up to this share of its time.
_USUAL_OFF_CPU = 0.1


class CpuTimes:
    """A step that ends within `quick_ns` of the one before it needs no reading."""

    def __init__(self) -> None:
        self.quick_ns = 0
        self._usual_ns = self._off_cpu_ns = self._last_end_ns = 0
        self._unread = False

    def fill_in(self, steps: Sequence[StepTimes]) -> None:
        """Sets each one's `run_ns`. A step without a reading counts as running throughout."""
        off_cpu_ns, last_end_ns, unread = self._off_cpu_ns, self._last_end_ns, self._unread
        periods_ns, all_lost_ns = [], 0
        for step in steps:
            periods_ns.append(period_ns := step.end_ns - last_end_ns)
            last_end_ns, lost_ns = step.end_ns, 0
            if step.cpu_start_ns:
                off_cpu_ns, unread = step.start_ns - step.cpu_start_ns, False
            if step.cpu_end_ns:
                lost_ns = last_end_ns - step.cpu_end_ns - off_cpu_ns
                off_cpu_ns, all_lost_ns = off_cpu_ns + lost_ns, all_lost_ns + lost_ns
                if unread:
                    # The rest was lost in the steps before, a little in each.
                    lost_ns = min(lost_ns, max(period_ns - self._usual_ns, 0))
            step.run_ns = max(last_end_ns - step.start_ns - lost_ns, 0)
            unread = not step.cpu_end_ns
        self._off_cpu_ns, self._last_end_ns, self._unread = off_cpu_ns, last_end_ns, unread
        if len(steps) >= _LEAST_STEPS:
            self._usual_ns = sorted(periods_ns)[len(steps) // 2]
            steady = all_lost_ns < _USUAL_OFF_CPU * self._usual_ns * len(steps)
            self.quick_ns = int(_LONGER * self._usual_ns) * steady
