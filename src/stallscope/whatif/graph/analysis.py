"""A trace's graph, its duration without the profiler, and its critical path."""

from collections.abc import Callable
from functools import cached_property

import msgspec
import numpy as np

from stallscope.floors.devices import DevicePeaks, find_device
from stallscope.run.trace_reader import TraceRun
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.trace.assembly import Model, Rank
from stallscope.timeline.trace.floors import Floors, find_floors
from stallscope.timeline.trace.gaps import explain_gaps
from stallscope.timeline.trace.graph import PathPart
from stallscope.timeline.trace.lines import CriticalLine, Gap, Idle
from stallscope.timeline.trace.steps import Phase
from stallscope.whatif.graph.changes import without_profiler
from stallscope.whatif.graph.replay import Change, Path, Replayer


class TraceAnalysis:
    """Gains and shares are of `unprofiled_s`: the window's length without the profiler's cost."""

    def __init__(self, run: TraceRun, model: Model) -> None:
        self.run, self.model, self.ranks = run, model, model.ranks
        self._replayer = Replayer(model.graph, [rank.window for rank in model.ranks])
        self._no_profiler = self.everywhere(without_profiler)
        self.traced_s = self._replayer.traced_s()
        replayed_s = self._replayer.duration_s(Change())
        self.replay_error = float(ratio(abs(replayed_s - self.traced_s), self.traced_s))
        self.unprofiled_s = self._replayer.duration_s(self._no_profiler)
        self.steps = float(np.mean([len(rank.steps) - rank.first_step for rank in self.ranks]))
        self.on_gpu = any(len(rank.process.operations) for rank in self.ranks)

    def everywhere(self, change: Callable[[Rank], Change]) -> Change:
        return sum(map(change, self.ranks), Change())

    def duration_s(self, change: Change) -> float:
        if not change:
            return self.unprofiled_s
        # Savings overlap only roughly, so together they could take out more than there is.
        return max(self._replayer.duration_s(self._no_profiler + change), self.unprofiled_s / 1000)

    def speedup(self, change: Change) -> float:
        return max(self.unprofiled_s / self.duration_s(change), 1.0)

    def path(self, change: Change) -> Path:
        timed = next(n for n in range(len(self.ranks)) if n not in change.left_out)
        return self._replayer.critical_path(self._no_profiler + change, timed)

    @cached_property
    def critical(self) -> Path:
        return self.path(Change())

    @cached_property
    def peaks(self) -> DevicePeaks | None:
        question, devices = self.run.manifest.question, [r.process.device for r in self.ranks]
        device = next(filter(None, devices), None)
        known = find_device(question.device or (device.name if device else ""))
        if not (
            bandwidth := question.bytes_per_s or (None if known else device and device.bytes_per_s)
        ):
            return known
        unknown = DevicePeaks("the device", 0, np.inf, np.inf, np.inf, None, None)
        return msgspec.structs.replace(known or unknown, bytes_per_s=bandwidth)

    @cached_property
    def gaps(self) -> tuple[tuple[Idle, ...], tuple[Gap, ...]]:
        return explain_gaps(self.ranks)

    @property
    def unexplained_idle_share(self) -> float:
        """Of the devices' time as traced. The critical path may go round it."""
        seconds = sum(idle.seconds for idle in self.gaps[0] if idle.reason == "unexplained")
        whole_s = sum(np.ptp(r.process.operations.end_s) for r in self.ranks if len(r.streams.node))
        return float(ratio(seconds, whole_s))

    @cached_property
    def floors(self) -> list[Floors]:
        return [find_floors(self.run, rank, self.peaks) for rank in self.ranks]

    def seconds_by_state(self, path: Path) -> Floats:
        return np.asarray(self._by_phase_and_state(path).sum(axis=0))

    def budget(self) -> tuple[CriticalLine, ...]:
        seconds = self._by_phase_and_state(self.critical)
        return tuple(
            CriticalLine(Phase(phase).label, PathPart(state).label, float(seconds[phase, state]))
            for phase, state in zip(*np.nonzero(seconds), strict=True)
        )

    def critical_work_s(self, rank: Rank) -> Floats:
        """For each of its operations. A collective's is the time in which it moved data."""
        path, node = self.critical, rank.streams.node
        moving_s = path.lag_s[node] * (path.lag_state[node] == PathPart.COLLECTIVES)
        return np.asarray(path.work_s[node] + moving_s)

    def _by_phase_and_state(self, path: Path) -> Floats:
        nodes = self.model.graph.nodes
        phase = np.zeros(len(nodes), np.int8)
        for rank in self.ranks:
            steps, streams = rank.steps, rank.streams
            phase[rank.host.node] = steps.phase[steps.at(rank.host.time_s).clip(min=0)]
            phase[streams.node] = phase[streams.entry] = steps.phase[steps.of_operation.clip(min=0)]
        row, size = phase * len(PathPart), len(Phase) * len(PathPart)
        seconds = np.bincount(row + path.lag_state, path.lag_s, size)
        seconds += np.bincount(row + nodes.work_state, path.work_s, size)
        return np.asarray(seconds, float).reshape(len(Phase), len(PathPart))
