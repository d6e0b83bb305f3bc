"""What requests waited outside the engine, where no client's times are known."""

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import LoopTick
from stallscope.run.reader import Run
from stallscope.signals.series import Floats, Intervals, ratio, run_seconds, true_runs
from stallscope.timeline.assumptions import LOOP_TURNS, WAIT_IN_PAUSE
from stallscope.timeline.state import State
from stallscope.timeline.steps.frontend import Frontend
from stallscope.timeline.steps.steps import previous

# An event loop that is this late is stuck. What it held reaches the engine this soon after.
_STUCK_S, _HANDOVER_S = 0.02, 0.05


def frontend_waits_s(
    run: Run, frontend: Frontend, present: Intervals, edges: Floats
) -> dict[State, Floats]:
    """Request-seconds in each slice. A request that entered or left the engine at a spell in which
    the server was stuck waited for the longest turn of that spell."""
    ticks_s = run_seconds(run, run.column(LoopTick, "time_ns"))
    late_s = run.column(LoopTick, "late_ns") / NS_PER_S
    stopped = true_runs(np.diff(frontend.paused.values) > 0)
    turns = Intervals(
        np.append((ticks_s - late_s)[late_s >= _STUCK_S], frontend.paused.times[stopped[:, 0]]),
        np.append(ticks_s[late_s >= _STUCK_S], frontend.paused.times[stopped[:, 1]]),
    )
    if not len(order := np.argsort(turns.start_s)):
        return {}
    starts_s, ends_s = turns.start_s[order], np.maximum.accumulate(turns.end_s[order])
    opens = np.flatnonzero(starts_s > previous(ends_s) + _HANDOVER_S)
    starts_s, ends_s = starts_s[opens], np.maximum.reduceat(ends_s, opens)
    turn_s = LOOP_TURNS.value * np.maximum.reduceat(turns.length_s[order], opens)

    def passage(at_s: Floats, direction: int) -> Intervals:
        spell = (np.searchsorted(starts_s, at_s) - 1).clip(min=0)
        near = (at_s > starts_s[spell]) & (at_s < ends_s[spell] + _HANDOVER_S)
        here_s = at_s.clip(starts_s[spell], ends_s[spell])
        there_s = (here_s + direction * turn_s[spell] * near).clip(starts_s[spell], ends_s[spell])
        return Intervals(np.minimum(here_s, there_s), np.maximum(here_s, there_s))

    way_in, way_out = passage(present.start_s, -1), passage(present.end_s, 1)
    inbound = frontend.inbound_delays(way_in.start_s, way_in.end_s)
    # A request makes the loop's own work, but comes to a pause by chance.
    inbound[State.PAUSED] *= WAIT_IN_PAUSE.value
    lost: dict[State, Floats] = {}
    for way, delays in (
        (way_in, inbound),
        (way_out, frontend.delays(way_out.start_s, way_out.end_s)),
    ):
        for state, held_s in delays.items():
            sliced_s = way.level(ratio(held_s, way.length_s)).integral().per_slice(edges)
            lost[state] = lost.get(state, 0.0) + sliced_s
    return lost
