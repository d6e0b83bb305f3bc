"""Decides which suspects are findings, and orders them by what removing them would recover."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stallscope.causes import caches, gpu, kernels, outside, placement, requests, scheduling, stops
from stallscope.causes.host.charges import host_charges
from stallscope.causes.host.scene import HostScene
from stallscope.causes.suspect import Case, Suspect
from stallscope.diagnosis.findings import RuledOut
from stallscope.diagnosis.results import Finding
from stallscope.signals.series import Floats
from stallscope.timeline.budget import held_up_s, request_time_s, spent_s
from stallscope.timeline.timeline import Activity, Holdup
from stallscope.whatif.replay import Fix, fix_for

CAUSES = (
    outside.client_saturated,
    outside.connection_cap,
    outside.proxy_buffering,
    scheduling.prefill_interference,
    scheduling.queueing,
    caches.prefix_cache_miss,
    caches.speculation_loss,
    placement.numa_remote,
    placement.host_memory_bandwidth,
    requests.kv_preemption,
    requests.heavy_sampling,
    stops.gc_pause,
    stops.jit_compile,
    stops.frontend_bound,
    gpu.launch_bound,
    gpu.host_sync,
    gpu.gpu_contention,
    gpu.gpu_throttled,
    kernels.slow_kernel,
)

NOTICEABLE_SHARE = 0.10
# The tail is the slowest 5% of requests, if they take at least 1.5 times the median.
_TAIL_SHARE = 0.05
_TAIL_FACTOR = 1.5
_LEAST_SHARE_FOR_TAIL = 0.03


@dataclass(frozen=True)
class Ranking:
    findings: tuple[Finding, ...]
    ruled_out: tuple[RuledOut, ...]
    # With every finding fixed whose fix helps.
    joint_speedup: float
    guilty: Sequence[Suspect] = ()


def rank_causes(case: Case) -> Ranking:
    request_s = request_time_s(case.timeline)
    suspects = [*_on_host(case), *(suspect for cause in CAUSES if (suspect := cause(case)))]
    costly = [suspect for suspect in suspects if _is_costly(suspect.lost_s, request_s)]
    ruled_out = [
        RuledOut(s.cause, s.alibi) for s in suspects if s.alibi and not any(s is c for c in costly)
    ]
    guilty = []
    for suspect in costly:
        others = [other for other in costly if other is not suspect]
        if _is_symptom(suspect, others, request_s):
            reason = "a symptom of the slowed engine; the replay at full speed has next to none"
            ruled_out.append(RuledOut(suspect.cause, reason))
        else:
            guilty.append(suspect)
    findings = [_finding(case, suspect, guilty) for suspect in guilty]
    findings.sort(key=lambda finding: -finding.predicted_speedup)
    return Ranking(tuple(findings), tuple(ruled_out), _joint_speedup(case, guilty), guilty)


def _on_host(case: Case) -> list[Suspect]:
    timeline = case.timeline
    if not (host := timeline.host):
        return []
    scene = HostScene(
        case.run, host, timeline.edges, timeline.busy_s, timeline.seconds, case.advice
    )
    in_frontend_s = {Activity.PAUSED: held_up_s(timeline, Holdup.PAUSED)}
    return [
        Suspect(
            charge.cause,
            fix_for(charge.activity),
            spent_s(timeline, charge.activity) + in_frontend_s.get(charge.activity, 0.0),
            charge.evidence,
            charge.advice,
            charge.alibi,
            charge.doubt,
            culprit=charge.culprit,
        )
        for charge in host_charges(scene)
    ]


def _is_costly(lost_s: Floats, request_s: Floats) -> bool:
    share = lost_s.sum() / request_s.sum()
    tail = np.argsort(request_s)[-math.ceil(_TAIL_SHARE * len(request_s)) :]
    tail_s, median_s = request_s[tail].mean(), np.median(request_s)
    owns_tail = (
        tail_s >= _TAIL_FACTOR * median_s
        and lost_s[tail].mean() - np.median(lost_s) > (tail_s - median_s) / 2
    )
    return bool(share >= NOTICEABLE_SHARE or (share >= _LEAST_SHARE_FOR_TAIL and owns_tail))


def _is_symptom(suspect: Suspect, others: list[Suspect], request_s: Floats) -> bool:
    if suspect.share_left is None:
        return False
    left = suspect.share_left(_fixes(others) | Fix.NO_OTHER_LOSS)
    return bool(left < min(NOTICEABLE_SHARE, suspect.lost_s.sum() / request_s.sum() / 2))


def _finding(case: Case, suspect: Suspect, guilty: list[Suspect]) -> Finding:
    gain = suspect.doubt(case.predictor.gain(suspect.fix))
    others = _fixes(other for other in guilty if other is not suspect)
    return Finding(
        cause=suspect.cause,
        lost_share=case.share(suspect.lost_s),
        lost_seconds=float(suspect.lost_s.sum()),
        evidence=suspect.evidence,
        advice=suspect.advice,
        predicted_speedup=gain.speedup,
        predicted_speedup_low=gain.low,
        predicted_speedup_high=gain.high,
        predicted_ttft_speedup=gain.ttft_speedup,
        speedup_after_other_fixes=case.predictor.speedup(suspect.fix, after=others),
        culprit=suspect.culprit,
    )


def _joint_speedup(case: Case, guilty: list[Suspect]) -> float:
    every = _fixes(guilty)
    return max(
        1.0, *(case.predictor.speedup(fix) for fix in (every, *(every & ~s.fix for s in guilty)))
    )


def _fixes(suspects: Iterable[Suspect]) -> Fix:
    return functools.reduce(operator.or_, (suspect.fix for suspect in suspects), Fix.NOTHING)
