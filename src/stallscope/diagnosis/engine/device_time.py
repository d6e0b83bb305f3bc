"""What the device did in each second of the load, beside what `utilization.gpu` said."""

import msgspec
import numpy as np

from stallscope.run.reader import Run
from stallscope.signals.series import Floats, Level, Total, ratio
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.steps.device import utilisation
from stallscope.timeline.steps.probed import ProbedSteps

BUSY_PARTS = ("decode", "prefill", "sampling", "copies", "rank_wait", "other_processes")
NO_REQUESTS, FRONTEND, HOST_WORK = "no-requests", "frontend", State.HOST_WORK.value

_LEAST_SHARE = 0.0005
_NOT_IDLE = (State.GPU_SHARED, State.GPU_THROTTLED, State.SLOW_KERNEL)


class DeviceSecond(msgspec.Struct, frozen=True):
    """Shares of the second that starts `start_s` after the load. All but `utilization` add up to 1.

    `idle` is by the host's reason.
    """

    start_s: float
    length_s: float
    decode: float
    prefill: float
    sampling: float
    copies: float
    rank_wait: float
    other_processes: float
    idle: dict[str, float]
    utilization: float | None


def device_time(
    timeline: RequestTimeline, probed: ProbedSteps, edges: Floats
) -> tuple[dict[str, Floats], dict[str, Floats]] | None:
    """Seconds in each slice: of the busy parts, and idle by reason.

    None for a GPU that was not timed. Without a GPU, the device is the CPU.
    """
    if not probed.steps.launches or (timeline.on_gpu and not probed.device):
        return None

    def sliced(amounts_s: Floats) -> Floats:
        return probed.periods.total(amounts_s).per_slice(edges)

    busy_s, lost_s = _split_steps(probed)
    idle_s = {reason: sliced(amounts_s) for reason, amounts_s in lost_s.items()}
    idle_s[FRONTEND] = _starved_by_frontend(probed).per_slice(edges)
    idle_s[NO_REQUESTS] = np.diff(edges) - sliced(probed.periods.length_s) - idle_s[FRONTEND]
    return dict(zip(BUSY_PARTS, map(sliced, busy_s), strict=True)), idle_s


def split_seconds(
    run: Run, timeline: RequestTimeline, probed: ProbedSteps
) -> tuple[DeviceSecond, ...]:
    from_s, until_s = timeline.requests.span_s
    # The last one takes in a remainder of under half a second.
    edges = np.append(from_s + np.arange(max(round(until_s - from_s), 1)), until_s)
    if not (spent := device_time(timeline, probed, edges)):
        return ()
    length_s = np.diff(edges)
    busy = [ratio(seconds, length_s) for seconds in spent[0].values()]
    idle = {reason: ratio(seconds, length_s) for reason, seconds in spent[1].items()}
    total = utilisation(run)
    counted = ratio(total.per_slice(edges), length_s) if total else None
    parts = np.round(busy, 4).T.tolist()
    return tuple(
        DeviceSecond(
            start_s=round(float(edges[i] - from_s), 3),
            length_s=round(float(length_s[i]), 3),
            **dict(zip(BUSY_PARTS, parts[i], strict=True)),
            idle={name: round(float(s[i]), 4) for name, s in idle.items() if s[i] >= _LEAST_SHARE},
            utilization=None if counted is None else round(float(counted[i]), 3),
        )
        for i in range(len(length_s))
    )


def _split_steps(probed: ProbedSteps) -> tuple[list[Floats], dict[str, Floats]]:
    """For each step: the busy parts in the order of `BUSY_PARTS`, and the idle ones."""
    launches, batches, seconds = probed.steps.launches, probed.batches, probed.seconds
    assert launches
    lost_s = {a.value: s for a, s in probed.losses.lost_s.items() if a not in _NOT_IDLE}
    if work := probed.device:
        parts_s = np.array([work.forward_s, work.sampling_s, work.inputs_s])
        others_s = work.busy_s * probed.slowdown.by_neighbours
        parts_s *= 1 - probed.slowdown.by_neighbours
    else:
        host, others_s = launches.host, np.zeros(len(probed.steps))
        parts_s = np.array(
            [host.launched_s - host.forward_s, host.end_s - host.launched_s, others_s]
        )
        parts_s *= np.minimum(ratio(probed.losses.net_s, parts_s.sum(axis=0)), 1)
    forward_s, sampling_s, copies_s = parts_s
    decoding_s = sum((seconds[a] for a in (State.DECODE, State.OTHER_CLIENT_DECODE)), 0 * forward_s)
    decode_share = ratio(decoding_s, probed.losses.net_s)
    decode_s = forward_s * np.where(batches.prompt_tokens > 0, decode_share, 1.0)
    idle_s = (probed.periods.length_s - parts_s.sum(axis=0) - others_s).clip(min=0)
    lost_s[HOST_WORK] = (idle_s - sum(lost_s.values())).clip(min=0)
    # While the last rank is held up, the others spin in a collective.
    rank_wait_s = np.minimum(launches.rank_wait_s, idle_s)
    kept = ratio(idle_s - rank_wait_s, sum(lost_s.values()))
    busy_s = [decode_s, forward_s - decode_s, sampling_s, copies_s, rank_wait_s, others_s]
    return busy_s, {reason: amounts_s * kept for reason, amounts_s in lost_s.items()}


def _starved_by_frontend(probed: ProbedSteps) -> Total:
    """Time in which the engine had no request while the API server's loop was stuck."""
    periods, frontend = probed.periods, probed.frontend
    starts_s = np.append(periods.start_s[0] - 60, periods.end_s)
    ends_s = np.append(periods.start_s, periods.end_s[-1] + 60)
    idle = Level.of_intervals(starts_s, ends_s)
    edges = np.unique(np.concatenate([idle.times, frontend.working.times]))
    stuck_s = frontend.working.per_slice(edges) + frontend.blocked.per_slice(edges)
    return Total.of_slices(edges, stuck_s * idle.at(edges[:-1]))
