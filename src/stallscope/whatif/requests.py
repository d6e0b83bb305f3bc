"""Gains for one engine under a load, from replays of its requests."""

import math
from dataclasses import replace

import numpy as np

from stallscope.run.manifest import Workload
from stallscope.signals.series import Total
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.stepcost import cheapest_step_tokens
from stallscope.whatif.gains import Gain
from stallscope.whatif.replay import Replayed, decode_work_s, replay
from stallscope.whatif.scenario import Scenario

# What one run cannot show: cold caches after a switch, and the machine's drift between runs.
_MODEL_ERROR = 0.1
_BLOCKS = 5
_CEILING_ERROR = 4.0
_LARGER_BATCHES = frozenset({State.WAITING, State.PREEMPTED, State.CAPPED, State.UNSENT})


class RequestReplay:
    """Gains are ratios of two replays, so that an error common to both cancels."""

    def __init__(self, timeline: RequestTimeline, workload: Workload) -> None:
        self._timeline, self._workload = timeline, workload
        self._replays: dict[Scenario, Replayed] = {}
        measured_s = float(timeline.request_s.mean())
        self.error = self.replayed(Scenario()).e2e_s / measured_s - 1 if measured_s > 0 else 0.0

    def replayed(self, scenario: Scenario) -> Replayed:
        if scenario not in self._replays:
            self._replays[scenario] = replay(self._timeline, self._workload, scenario)
        return self._replays[scenario]

    def speedup(self, scenario: Scenario) -> float:
        """Against the run as it was, with the same cost of a larger batch."""
        now = self.replayed(Scenario(slope_errors=scenario.slope_errors))
        return _times(now.e2e_s, self.replayed(scenario).e2e_s)

    def gain(self, scenario: Scenario) -> Gain:
        """The interval moves the engine's speed and the cost of a batch by two standard errors."""
        cost, speedup = self._timeline.step_cost, self.speedup(scenario)
        spread = math.exp(math.hypot(_MODEL_ERROR, 2 * _drift(self._timeline), self.error))
        assumed = [cost.prior] if cost.prior and scenario.removed & _LARGER_BATCHES else []
        if cost.is_ceiling and State.LONG_PREFILL in scenario.removed:
            spread *= _CEILING_ERROR
            assumed.append(cheapest_step_tokens(on_cpu=self._timeline.on_cpu))
        varied = [
            [replace(scenario, slowdown=scenario.slowdown * f) for f in (spread, 1 / spread)],
            [replace(scenario, slope_errors=errors) for errors in (-2.0, 2.0)],
        ]
        logs = np.log([[self.speedup(one) / speedup for one in pair] for pair in varied])
        return Gain(
            speedup=speedup,
            low=speedup / math.exp(math.hypot(*logs.min(axis=1).clip(max=0))),
            high=speedup * math.exp(math.hypot(*logs.max(axis=1).clip(min=0))),
            ttft_speedup=_times(self.replayed(Scenario()).ttft_s, self.replayed(scenario).ttft_s),
            assumed=tuple(assumed),
        )


def _times(before_s: float, after_s: float) -> float:
    return max(before_s, 1e-6) / max(after_s, 1e-6)


def _drift(timeline: RequestTimeline) -> float:
    """The relative standard error of the undisturbed step time, over blocks of the run."""
    model = Total.of_slices(timeline.edges, decode_work_s(timeline, timeline.step_cost))
    if model.values[-1] <= 0:
        return 0.0
    took_s = Total.of_slices(model.values, timeline.seconds[State.DECODE])
    blocks_s = took_s.per_slice(np.linspace(0, model.values[-1], _BLOCKS + 1))
    return float(blocks_s.std(ddof=1) / blocks_s.mean() / _BLOCKS**0.5) if blocks_s.any() else 0.0
