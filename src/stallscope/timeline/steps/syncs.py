"""Time that the host spent waiting for the device in the middle of launching a step."""

import numpy as np

from stallscope.run.deep_tables import CudaCall
from stallscope.run.reader import Run
from stallscope.signals.deep import waiting_calls
from stallscope.signals.series import Floats, Intervals
from stallscope.timeline.steps.steps import Launches, Marks, previous

_DRAINED_S = 150e-6
_LEAST_CONTRAST_S = 500e-6
_FOLLOWS = 0.6
_ALWAYS = 0.9


def find_waits(run: Run, launches: Launches, device: Marks) -> dict[str, Floats]:
    """Seconds in each step, by the part of it in which the host waited."""
    host = launches.host
    spans = {
        "preparing the inputs": (launches.start_s, host.forward_s),
        "launching the model": (host.forward_s, host.launched_s),
        "sampling": (host.launched_s, host.end_s),
    }
    if len(run.tables[CudaCall]):
        waiting = Intervals.of_rows(run, CudaCall).where(waiting_calls(run)).covered()
        return {part: waiting.between(*span) for part, span in spans.items()}
    free_s = {
        "preparing the inputs": previous(device.end_s),
        "sampling": device.launched_s,
    }
    return {part: _inferred_wait_s(*spans[part], free_s[part]) for part in free_s}


def _inferred_wait_s(start_s: Floats, end_s: Floats, device_free_s: Floats) -> Floats:
    """A span that waits grows with the device's backlog, and always leaves the device drained.

    A span that is only slow does not grow. Without steps of both kinds, nothing is inferred.
    """
    span_s, backlog_s = end_s - start_s, (device_free_s - start_s).clip(min=0)
    nothing = np.zeros_like(span_s)
    deep = backlog_s > max(np.quantile(backlog_s, 0.75) / 2, _LEAST_CONTRAST_S)
    if deep.sum() < 3 or (~deep).sum() < 2:
        return nothing
    contrast_s = np.median(backlog_s[deep]) - np.median(backlog_s[~deep])
    own_s = np.median(span_s[~deep])
    drained = device_free_s[deep] < end_s[deep] + _DRAINED_S
    grows = np.median(span_s[deep]) - own_s >= _FOLLOWS * contrast_s
    mostly_waits = np.median(backlog_s[deep]) >= _FOLLOWS * np.median(span_s[deep])
    if not (grows and mostly_waits and drained.mean() >= _ALWAYS):
        return nothing
    return np.asarray(np.minimum(backlog_s, (span_s - own_s).clip(min=0)) * deep)
