"""The engine's steps as columns: the scheduler's side, and that of each step's slowest rank."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import EngineSetting, Execution, Graph, Step
from stallscope.run.reader import Run
from stallscope.signals.series import Columns, Flags, Floats, Ints, run_seconds

# With fewer, the part of the probe that records them was off for some of the run.
_ENOUGH_COVERED = 0.95


@dataclass(frozen=True)
class Marks:
    """When the host, or the device, got to the model's start, its end, and the sampling's end."""

    forward_s: Floats
    launched_s: Floats
    end_s: Floats


@dataclass(frozen=True)
class Launches:
    """The worker's side. `rank_wait_s` is how long the mean rank waited for the last to start.

    The device's marks are measured in the steps that are `timed`, and follow from those elsewhere.
    """

    start_s: Floats
    host: Marks
    run_s: Floats
    full_graph: Flags
    timed: Flags
    device: Marks | None
    clock_error_s: Floats
    rank_wait_s: Floats


@dataclass(frozen=True)
class Steps(Columns):
    """A step is `done_s` when both host and device are through with it, and `delivered_s` later."""

    number: Ints
    start_s: Floats
    done_s: Floats
    delivered_s: Floats
    sequences: Ints
    tokens: Ints
    waiting: Ints
    kv_usage: Floats
    lacked_kv: Flags
    launches: Launches | None
    settings: dict[str, int]

    @property
    def device(self) -> Marks | None:
        return self.launches.device if self.launches else None


def read_steps(run: Run) -> Steps:
    """The run must have the steps of one engine."""
    number, rows = np.unique(run.column(Step, "step"), return_index=True)

    def column(name: str) -> Ints:
        return np.asarray(run.column(Step, name)[rows])

    start_s, delivered_s = (run_seconds(run, column(name)) for name in ("start_ns", "end_ns"))
    done_s = delivered_s
    if launches := _read_launches(run, number, start_s):
        done_s = np.maximum(launches.host.end_s, (launches.device or launches.host).end_s)
    done_s = np.maximum.accumulate(np.maximum(np.minimum(done_s, delivered_s), start_s))
    return Steps(
        number=number,
        start_s=start_s,
        done_s=done_s,
        delivered_s=np.maximum.accumulate(np.maximum(delivered_s, done_s)),
        sequences=column("sequences"),
        tokens=column("prefill_tokens") + column("decode_tokens"),
        waiting=column("waiting"),
        kv_usage=run.column(Step, "kv_usage")[rows],
        lacked_kv=run.column(Step, "lacked_kv")[rows].astype(bool),
        launches=launches,
        settings={row.name: row.value for row in run.rows(EngineSetting)},
    )


def _read_launches(run: Run, numbers: Ints, scheduled_s: Floats) -> Launches | None:
    of_step = run.column(Execution, "step")
    rows = np.flatnonzero(np.isin(of_step, numbers))
    if len(np.unique(of_step[rows])) < _ENOUGH_COVERED * len(numbers):
        return None
    on_device = run.column(Execution, "device_end_ns") >= 0
    began_s = forward_began_s(run)
    rows = rows[np.lexsort((began_s[rows], of_step[rows]))]
    place = np.searchsorted(numbers, of_step[rows])
    is_last = np.diff(place, append=-1) != 0
    last, executed = rows[is_last], place[is_last]

    def spread(values: Floats, otherwise: Floats | float) -> Floats:
        """A step that only preempts runs nothing."""
        every = np.zeros(len(numbers)) + otherwise
        every[executed] = values
        return every

    def times_s(name: str) -> Floats:
        return spread(run_seconds(run, run.column(Execution, name)[last]), scheduled_s)

    def length_s(name: str) -> Floats:
        return spread(run.column(Execution, name)[last].clip(min=0) / NS_PER_S, 0.0)

    def marks(prefix: str) -> Marks:
        names = ("forward_ns", "launched_ns", "end_ns")
        return Marks(*np.maximum.accumulate([times_s(prefix + name) for name in names]))

    host, timed = marks(""), spread(on_device[last].astype(float), 0.0) > 0
    mean_began_s = np.bincount(place, began_s[rows])[executed] / np.bincount(place)[executed]
    return Launches(
        start_s=times_s("start_ns"),
        host=host,
        run_s=length_s("run_ns"),
        full_graph=spread(run.column(Execution, "graph")[last] == Graph.FULL.value, 1.0) > 0,
        timed=timed,
        device=_filled_in(marks("device_"), host, timed) if timed.any() else None,
        clock_error_s=length_s("clock_error_ns"),
        rank_wait_s=spread(began_s[last] - mean_began_s, 0.0),
    )


def forward_began_s(run: Run) -> Floats:
    """For each execution: on the device, where that was timed."""
    on_device, on_host = (run.column(Execution, n) for n in ("device_forward_ns", "forward_ns"))
    return run_seconds(run, np.where(on_device >= 0, on_device, on_host))


def _filled_in(device: Marks, host: Marks, timed: Flags) -> Marks:
    """A step goes untimed only if it repeats the last timed one, on a device that waits for it."""
    like = np.maximum.accumulate(np.where(timed, np.arange(len(timed)), timed.argmax()))
    ran = host.launched_s > host.forward_s
    launched_s = host.forward_s + (device.launched_s - device.forward_s)[like] * ran
    behind_s = np.minimum(device.end_s - host.end_s, device.end_s - device.launched_s)[like]
    guessed_s = host.forward_s, launched_s, np.maximum(launched_s, host.end_s + behind_s * ran)
    measured_s = device.forward_s, device.launched_s, device.end_s
    return Marks(*np.where(timed, measured_s, guessed_s))


def previous(values: Floats, back: int = 1) -> Floats:
    return np.concatenate([np.full(back, -np.inf), values])[: len(values)]
