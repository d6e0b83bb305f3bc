"""One engine under a load: its timeline, its candidate causes, and their ranking."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from stallscope.causes.base.candidate import LEAST_SHARE, Candidate
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.registry import CAUSES, detect_all
from stallscope.diagnosis.engine.caveats import analysis_warnings, not_seen
from stallscope.diagnosis.engine.device_time import split_seconds
from stallscope.diagnosis.engine.floor import floor_distance, gpu_roofline
from stallscope.diagnosis.engine.limit import find_limit
from stallscope.diagnosis.engine.speed import check_speed
from stallscope.diagnosis.engine.stalls import Stall, find_stalls
from stallscope.diagnosis.engine.step_costs import changed_settings, step_terms
from stallscope.diagnosis.findings import Remedy
from stallscope.diagnosis.rank import Model, rank
from stallscope.diagnosis.startup.analysis import judge_startup, slow_settings
from stallscope.diagnosis.verdict import unexplained_losses
from stallscope.engines.catalogue import advice_for
from stallscope.run.reader import Run
from stallscope.signals.chunks import Streams
from stallscope.signals.deep import summarise_deep
from stallscope.signals.footprint import gpu_use, kernel_windows
from stallscope.signals.gpus import find_gpu_neighbours
from stallscope.signals.links import links_under_load
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.timeline.budget import request_budget
from stallscope.timeline.costs.account import account_for_steps
from stallscope.timeline.replicas.affinity import Affinity
from stallscope.timeline.sources.load import load_timeline
from stallscope.timeline.waste.find import waste_under_load
from stallscope.whatif.fleet import as_arrived
from stallscope.whatif.gains import Gain
from stallscope.whatif.requests import RequestReplay
from stallscope.whatif.scenario import together

# The tail is the slowest 5% of requests, if they take at least 1.5 times the median.
_TAIL_SHARE, _TAIL_FACTOR = 0.05, 1.5


class RequestModel(Model):
    def __init__(self, seen: LoadEvidence) -> None:
        self._timeline, self._replay = seen.timeline, seen.replay
        self.total_s = seen.timeline.total_s

    def speedup(self, fixed: Sequence[Candidate]) -> float:
        return self._replay.speedup(together(one.scenario for one in fixed))

    def gain(self, candidate: Candidate, confirmed: Sequence[Candidate]) -> Gain:
        gain = candidate.uncertainty(self._replay.gain(candidate.scenario)).with_fix_error()
        return replace(gain, ttft_speedup=1.0) if self._timeline.requests.whole.all() else gain

    def matters_anyway(self, candidate: Candidate, earlier: Sequence[Candidate]) -> bool:
        """It accounts for most of what the slowest requests take beyond the median."""
        if self.share(candidate, earlier) < LEAST_SHARE:
            return False
        request_s = self._timeline.request_s
        lost_s = self._timeline.lost_to(candidate.scenario.removed)
        tail = np.argsort(request_s)[-math.ceil(_TAIL_SHARE * len(request_s)) :]
        tail_s, median_s = request_s[tail].mean(), np.median(request_s)
        owns_tail = lost_s[tail].mean() - np.median(lost_s) > (tail_s - median_s) / 2
        return bool(tail_s >= _TAIL_FACTOR * median_s and owns_tail)


class EngineAnalysis:
    """Some of the load must have succeeded on it. If it served only a `share_of` the load, its
    requests are replayed as they arrived.
    """

    def __init__(
        self,
        run: Run,
        sent: Requests,
        streams: Streams,
        metrics: Metrics,
        share_of: Requests | None,
        affinity: Affinity | None = None,
    ) -> None:
        manifest = run.manifest
        neighbours = find_gpu_neighbours(run, *sent.answered_load().span_s)
        timeline, probed, self.steps_unused = load_timeline(run, sent, streams, metrics, neighbours)
        known_reuse = affinity.in_place_of if affinity else None
        timeline, waste = waste_under_load(run, timeline, sent, metrics, probed, known_reuse)
        timeline, account = account_for_steps(run, timeline, sent, probed, waste.reuse)
        self.startup = judge_startup(manifest.log, manifest.server)
        workload = as_arrived(manifest.workload) if share_of else manifest.workload
        self.seen = LoadEvidence(
            timeline=timeline,
            advice=advice_for(manifest.server),
            settings=slow_settings(self.startup),
            run=run,
            metrics=metrics,
            gpu_neighbours=neighbours,
            probed=probed,
            waste=waste,
            replay=RequestReplay(timeline, workload),
            load=share_of or timeline.requests,
            account=account,
        )
        self.model, self.replay_error = RequestModel(self.seen), self.seen.replay.error
        self.ranking = rank(detect_all(self.seen), self.model)
        self.budget, self.floor = request_budget(timeline), gpu_roofline(self.seen)
        self.speed = check_speed(self.seen)

    @cached_property
    def served(self) -> Requests:
        return self.seen.requests.where(self.seen.requests.ok)

    @property
    def total_s(self) -> float:
        return self.model.total_s

    @property
    def warnings(self) -> tuple[str, ...]:
        unexplained = (loss.sentence for loss in unexplained_losses(self.budget))
        return (*unexplained, *self.ranking.warnings, *analysis_warnings(self.seen))

    @property
    def not_seen(self) -> tuple[str, ...]:
        return not_seen(self.seen.run, self.seen, self.steps_unused)

    @cached_property
    def stalls(self) -> tuple[Stall, ...]:
        seen = self.seen
        if not seen.probed:
            return ()
        return find_stalls(seen.run, seen.timeline, seen.probed, seen.load.span_s)

    def remedies(self) -> Iterator[Remedy]:
        for one in self.ranking.ranked:
            cause = one.candidate.cause
            if (tried := CAUSES[cause].propose(one.candidate, self.seen)).changes:
                yield Remedy(cause, tried.changes, tried.speedup or one.gain.speedup, tried.metric)

    def details(self) -> dict[str, Any]:
        """The fields of a diagnosis that are of one engine."""
        run, timeline, probed = self.seen.run, self.seen.timeline, self.seen.probed
        gpu = gpu_use(run, *timeline.span_s)
        explained = self.ranking.ranked or unexplained_losses(self.budget)
        return {
            "limit": None if explained else find_limit(self.seen, gpu),
            "floor": floor_distance(self.seen),
            "device_seconds": split_seconds(run, timeline, probed) if probed else (),
            "step_costs": step_terms(self.seen.account),
            "changed_settings": changed_settings(run),
            "stalls": self.stalls,
            "gpu": gpu,
            "gpu_links": links_under_load(run, *timeline.span_s),
            "kernel_windows": kernel_windows(run, timeline.span_s[0]),
            "deep": summarise_deep(run, *timeline.span_s) if run.manifest.deep else None,
        }
