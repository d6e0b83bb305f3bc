"""What each step lost, as the part of its period that would go if the cause did.

Host and device work side by side, so a step takes about as long as the slower of them. Causes are
taken out one after the other, and each gets only what that shortens.
"""

from dataclasses import dataclass

import numpy as np

from stallscope.run.probe_tables import PauseKind, Setting
from stallscope.run.reader import Run
from stallscope.signals.series import Flags, Floats, Intervals, Total, ratio
from stallscope.timeline.assumptions import GRAPH_LAUNCH_US, HOST_WITH_GRAPH, WARM_CACHES
from stallscope.timeline.state import State
from stallscope.timeline.steps.device import DeviceWork
from stallscope.timeline.steps.pauses import engine_pids, paused_s
from stallscope.timeline.steps.periods import Periods
from stallscope.timeline.steps.slowdown import Slowdown
from stallscope.timeline.steps.steps import Launches, Steps, previous

PAUSES = {
    PauseKind.PROBE: State.OBSERVER,
    PauseKind.COMPILE: State.COMPILING,
    PauseKind.GC: State.GC,
}

_SEQUENCES_THAT_DOUBLE_IT = 10
# Launching a step takes over this many times the host's other work for one sequence.
_LAUNCH_FACTOR = 5
# Up to this, a long time between two launches may be work, such as taking in requests.
_LONGEST_BETWEEN_S = 0.01
# Handing over the GIL takes a healthy thread off its CPU for some of its time.
_USUAL_OFF_CPU = 0.2
_USUAL_JITTER_S = 0.5e-3
_COUNTER_REACH_S = 0.25


@dataclass(frozen=True)
class Losses:
    """`host_s` and `device_s` are what each of the two needs for a step without the losses."""

    lost_s: dict[State, Floats]
    net_s: Floats
    host_s: Floats
    device_s: Floats
    between_s: Floats


def pauses_in(run: Run, periods: Intervals) -> dict[State, Floats]:
    """A collection inside a compilation is part of the compilation."""
    kinds, pids, paused = list(PAUSES), engine_pids(run), {}
    so_far_s = np.zeros_like(periods.end_s)
    for count, kind in enumerate(kinds, 1):
        together_s = periods.of(paused_s(run, pids, *kinds[:count]))
        paused[PAUSES[kind]], so_far_s = (together_s - so_far_s).clip(min=0), together_s
    return paused


def losses_without_device(run: Run, periods: Periods, host: dict[State, Total]) -> Losses:
    """The host's time is the step's: the CPU is the device, or the device was not timed."""
    lost_s = pauses_in(run, periods)
    running_s = (periods.length_s - sum(lost_s.values())).clip(min=0)
    taken = {state: periods.share(periods.of(total)) for state, total in host.items()}
    fits = 1 / np.maximum(sum(taken.values(), np.zeros_like(running_s)), 1)
    lost_s |= {state: running_s * share * fits for state, share in taken.items()}
    net_s = (periods.length_s - sum(lost_s.values())).clip(min=0)
    return Losses(lost_s, net_s, *np.zeros((3, len(net_s))))


class _Remainder:
    def __init__(self, period_s: Floats, device_s: Floats) -> None:
        self.left_s, self.device_s = period_s, device_s
        self.lost_s: dict[State, Floats] = {}

    def take(self, state: State, seconds: Floats, floor_s: Floats | float = 0.0) -> None:
        exposed_s = self.left_s - np.maximum(self.device_s, floor_s)
        self.lost_s[state] = np.minimum(seconds, exposed_s).clip(min=0)
        self.left_s = self.left_s - self.lost_s[state]


def losses_with_device(
    run: Run,
    steps: Steps,
    periods: Periods,
    work: DeviceWork,
    slowdown: Slowdown,
    host: dict[State, Total],
    waits_s: Floats,
    decoding: Flags,
) -> Losses:
    """`waits_s` is the host's waiting for the device while it launched. `host` has its counters."""
    launches, device = steps.launches, steps.device
    assert launches and device
    step = _Remainder(periods.length_s, work.busy_s)
    paused = pauses_in(run, periods)
    for state, seconds in paused.items():
        step.take(state, seconds)

    overlaps = bool(steps.settings.get(Setting.OVERLAP, 1))
    between_s, usual_between_s = _between_launches_s(steps, periods, overlaps)
    launching_s = launches.host.end_s - launches.start_s
    paused_for_s = sum(paused.values(), np.zeros_like(launching_s))
    unpaused_s = (launching_s - paused_for_s).clip(min=0)
    working_s = _working_s(launches, work, unpaused_s - waits_s)
    excess_s = (between_s - usual_between_s - (paused_for_s - launching_s).clip(min=0)).clip(min=0)
    off_cpu_s = (unpaused_s - launches.run_s).clip(min=0)
    host_s = _take_off_cpu(
        step, periods, host, working_s + usual_between_s, off_cpu_s, excess_s, waits_s
    )

    def take_from_device(state: State, slower_s: Floats) -> None:
        step.device_s = step.device_s - slower_s
        step.take(state, slower_s, floor_s=host_s * overlaps)

    take_from_device(State.GPU_SHARED, step.device_s * slowdown.by_neighbours)
    take_from_device(State.GPU_THROTTLED, step.device_s * slowdown.by_clock)
    if slowdown.experts:
        take_from_device(State.SLOW_KERNEL, np.minimum(slowdown.experts.excess_s, step.device_s))

    serial_s = waits_s if overlaps else np.minimum(host_s, step.device_s)
    step.take(State.HOST_SYNC, serial_s, floor_s=host_s)

    # A step with a prefill is launched kernel by kernel on any healthy server.
    model_share = ratio(launches.host.launched_s - launches.host.forward_s, launching_s)
    in_graph_s = (host_s - working_s * model_share) * HOST_WITH_GRAPH.value
    in_graph_s += GRAPH_LAUNCH_US.value / 1e6
    saved_s = (host_s - in_graph_s).clip(min=0) * (decoding & work.starved)
    step.take(State.LAUNCHING, saved_s)
    return Losses(step.lost_s, step.left_s, host_s - saved_s, step.device_s, usual_between_s)


def _working_s(launches: Launches, work: DeviceWork, at_most_s: Floats) -> Floats:
    """The CPU time of a launch, without spinning in a wait for the device."""
    working_s: Floats = np.minimum(launches.run_s, at_most_s.clip(min=0))
    # Far ahead of the device, a launch spins until the driver's queue has room.
    eager = ~launches.full_graph
    if not (ahead := eager & ~work.starved).any():
        return working_s
    most_s = 2 * np.quantile(working_s[eager], 0.25)
    return np.asarray(np.where(ahead, np.minimum(working_s, most_s), working_s))


def _take_off_cpu(
    step: _Remainder,
    periods: Periods,
    counters: dict[State, Total],
    host_s: Floats,
    off_cpu_s: Floats,
    excess_s: Floats,
    waits_s: Floats,
) -> Floats:
    """Books time off the CPU in a launch, and `excess_s` between two. Returns the host's need."""
    left_s = off_cpu_s + excess_s
    for state, taken_s in _explain_off_cpu(periods, left_s, counters).items():
        # Host code is slower once other processes have had its CPU's caches.
        cache_miss_s = np.minimum(taken_s, host_s) * (1 - WARM_CACHES.value)
        step.take(state, taken_s + cache_miss_s)
        host_s, left_s = host_s - cache_miss_s, left_s - taken_s
    usual_s = _USUAL_OFF_CPU * host_s + np.minimum(excess_s, _LONGEST_BETWEEN_S)
    ordinary_s = np.minimum(left_s, usual_s)
    step.take(State.UNEXPLAINED, left_s - ordinary_s - waits_s - _USUAL_JITTER_S)
    return host_s + ordinary_s


def _between_launches_s(steps: Steps, periods: Periods, overlaps: bool) -> tuple[Floats, Floats]:
    """From when the host was free to go on until it launched, and the ordinary part of that.

    It takes in results, sends them on, and schedules, which grows with the batch.
    """
    launches, device = steps.launches, steps.device
    assert launches and device
    free_s = np.maximum(previous(launches.host.end_s), previous(device.end_s, 1 + overlaps))
    free_s = np.where(periods.resumed, periods.start_s, free_s)
    between_s = (launches.start_s - free_s).clip(min=0)
    size = 1 + steps.sequences / _SEQUENCES_THAT_DOUBLE_IT
    # A thread that competes for its CPU tends to lose it just here, in nearly every step.
    quickest_s = min(np.quantile(between_s / size, 0.1), np.median(launches.run_s) / _LAUNCH_FACTOR)
    usual_s = size * quickest_s
    return between_s, np.where(between_s > 2 * usual_s + _USUAL_JITTER_S, usual_s, between_s)


def _explain_off_cpu(
    periods: Periods, left_s: Floats, counters: dict[State, Total]
) -> dict[State, Floats]:
    """The step says when the thread was off its CPU. The sampled counters nearby say why."""
    nearby = periods.start_s - _COUNTER_REACH_S, periods.end_s + _COUNTER_REACH_S
    why = {a: counters[a].between(*nearby) for a in counters if a is not State.UNEXPLAINED}
    whole_s = np.maximum(periods.total(left_s).between(*nearby), sum(why.values(), 0.0 * left_s))
    return {state: left_s * ratio(seconds, whole_s) for state, seconds in why.items()}
