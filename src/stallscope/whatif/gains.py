"""What a fix would gain, and how far that figure can be trusted."""

import math
from dataclasses import dataclass, replace

import numpy as np

from stallscope.run.manifest import Workload
from stallscope.signals.series import Total
from stallscope.timeline.budget import request_time_s
from stallscope.timeline.timeline import Activity, Timeline
from stallscope.whatif.replay import Fix, Replayed, WhatIf, decode_work_s, replay

# What one run cannot show: cold caches after a switch, and the machine's drift between runs.
_MODEL_ERROR = 0.1
_BLOCKS = 5
_CEILING_ERROR = 4.0


@dataclass(frozen=True)
class Gain:
    """Mean request time now, over mean request time after the fix."""

    speedup: float
    low: float
    high: float
    ttft_speedup: float

    def widened(self, factor: float) -> "Gain":
        return replace(
            self, low=min(self.low, max(self.low / factor, 1.0)), high=self.high * factor
        )


class Predictor:
    """Gains are ratios of two replays, so that an error common to both cancels."""

    def __init__(self, timeline: Timeline, workload: Workload) -> None:
        self._timeline, self._workload = timeline, workload
        self._replays: dict[WhatIf, Replayed] = {}
        measured_s = float(request_time_s(timeline).mean())
        self.replay_error = (
            self.replayed(Fix.NOTHING).e2e_s / measured_s - 1 if measured_s > 0 else 0.0
        )

    def replayed(
        self, fix: Fix, slowdown: float = 1.0, slope_errors: float = 0.0, slots: int | None = None
    ) -> Replayed:
        what_if = WhatIf(fix, slowdown, slope_errors, slots)
        if what_if not in self._replays:
            self._replays[what_if] = replay(self._timeline, self._workload, what_if)
        return self._replays[what_if]

    def speedup(self, fix: Fix, after: Fix = Fix.NOTHING, slots: int | None = None) -> float:
        return _times(self.replayed(after).e2e_s, self.replayed(after | fix, slots=slots).e2e_s)

    def gain(self, fix: Fix) -> Gain:
        """The interval moves the engine's speed and the cost of a batch by two standard errors."""
        now, speedup = self.replayed(Fix.NOTHING), self.speedup(fix)
        spread = math.exp(math.hypot(_MODEL_ERROR, 2 * _drift(self._timeline), self.replay_error))
        if self._timeline.step_cost.is_ceiling and Fix.NO_LONG_PROMPTS in fix:
            spread *= _CEILING_ERROR
        by_speed = [
            _times(now.e2e_s, self.replayed(fix, slowdown).e2e_s)
            for slowdown in (spread, 1 / spread)
        ]
        by_slope = [
            _times(
                self.replayed(Fix.NOTHING, 1.0, errors).e2e_s, self.replayed(fix, 1.0, errors).e2e_s
            )
            for errors in (-2.0, 2.0)
        ]
        logs = np.log(np.array([by_speed, by_slope]) / speedup)
        return Gain(
            speedup=speedup,
            low=speedup / math.exp(math.hypot(*logs.min(axis=1).clip(max=0))),
            high=speedup * math.exp(math.hypot(*logs.max(axis=1).clip(min=0))),
            ttft_speedup=_times(now.ttft_s, self.replayed(fix).ttft_s),
        )


def _times(before_s: float, after_s: float) -> float:
    return max(before_s, 1e-6) / max(after_s, 1e-6)


def _drift(timeline: Timeline) -> float:
    """The relative standard error of the undisturbed step time, over blocks of the run."""
    model = Total.of_slices(timeline.edges, decode_work_s(timeline, timeline.step_cost))
    if model.values[-1] <= 0:
        return 0.0
    took_s = Total.of_slices(model.values, timeline.seconds[Activity.DECODE])
    blocks_s = took_s.per_slice(np.linspace(0, model.values[-1], _BLOCKS + 1))
    return float(blocks_s.std(ddof=1) / blocks_s.mean() / _BLOCKS**0.5) if blocks_s.any() else 0.0
