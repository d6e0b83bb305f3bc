"""A kernel takes much longer than its bytes and arithmetic need on this GPU, as when its tile was
not tuned for the shape.

In a server it needs a model with experts and [a kernel window](method.md#kernel-windows), and only
decode steps of the window's size count. The experts' kernels take over twice what a tuned kernel
would. Or gpt-oss runs up to 32 tokens in vLLM's default tile on one
Hopper GPU, and takes over 1.3 times as long as [the decode kernel](tuning.md#the-decode-kernel)
would; that time is **only scaled** from an H200 for other GPUs and for gpt-oss-120b. A GPU whose
dense layers are as slow does not count. Skewed routing, as with random weights, lowers the true
floor and may hide it.

It is also any class of kernels that holds most of the excess of [slow steps](method.md#step-costs),
if no setting accounts for that. **That was not run on a server with a known slow kernel.**

In a trace it is any kernel with a known floor that takes over twice what a tuned one would.
"""

from dataclasses import replace

import numpy as np

from stallscope.causes.base.candidate import Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence, LoadEvidence
from stallscope.causes.base.overheads import overhead
from stallscope.causes.base.trace_facts import FLOOR_SOURCES, how_often, longest_name
from stallscope.timeline.assumptions import (
    DECODE_KERNEL_PEAK_SHARE,
    EXPERTS_START_US,
    KERNEL_PEAK_SHARE,
    KERNEL_START_US,
)
from stallscope.timeline.state import State
from stallscope.timeline.trace.floors import SLOW, Basis
from stallscope.timeline.trace.names import Family, family_of, label_of, tile_of
from stallscope.units import counted, duration
from stallscope.whatif.gains import Gain
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.replay import Change

# Tuning may stop short of a good kernel.
_LEAST_REACHED = 0.5


def detect_under_load(seen: LoadEvidence) -> Candidate | None:
    advice = "Try another of the engine's back ends for that class; `--profile` shows its shapes."
    return overhead(seen, State.SLOW_KERNEL, advice) or detect(seen)


def detect(seen: LiveEvidence) -> Candidate | None:
    if not (seen.probed and (kernels := seen.probed.slowdown.experts)):
        return None
    own, tile = kernels.experts, "x".join(map(str, tile_of(kernels.experts.name)))
    figures = (
        f"in a step of {counted(kernels.tokens, 'token')} the experts' kernels take "
        f"{duration(own.seconds)}, {own.seconds / own.floor_s:.1f}x their floor"
    )
    reason = figures + ", but the dense layers are as slow" * (
        kernels.is_slow and not kernels.excess_s.any()
    )
    evidence = (
        f"{label_of(own.name)} is slow: {figures}. The floor is estimated from the model, with "
        "even routing."
    )
    advice = (
        f"Tune its tiles{f', now {tile},' * bool(tile)} with `stallscope tune` on this run. "
        f"The prediction is for {KERNEL_PEAK_SHARE.value:.0%} of the device's peak, which "
        "tuning may not reach."
    )
    if (replacement := kernels.replacement) and kernels.excess_s.any():
        saving = (
            f"stallscope's decode kernel would save the GPU about "
            f"{duration(replacement.replaced_s - replacement.seconds)} of a step"
        )
        evidence += f" With the routing and the sums that it takes over, {saving}."
        # Where the host is nearly as slow as the GPU, it hides most of that.
        reason += f"; {saving}, but little of the requests' time here; `stallscope tune` tries it"
        advice = (
            f"Run `stallscope tune` on this run, which tries that kernel and other tiles than "
            f"{tile}. The prediction is for the kernel's speed, as measured on an H200."
        )
    return Candidate(
        evidence,
        advice,
        ruled_out_reason=reason,
        uncertainty=_short_of_it,
        assumed=(DECODE_KERNEL_PEAK_SHARE,)
        if replacement
        else (KERNEL_PEAK_SHARE, EXPERTS_START_US),
        culprit=own.name,
    )


def _short_of_it(gain: Gain) -> Gain:
    wider = gain.widened(1.15)
    return replace(wider, low=min(wider.low, 1 / (1 - _LEAST_REACHED * (1 - 1 / gain.speedup))))


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    if not any(floors.basis.any() for floors in trace.floors):
        return None
    change, worst = Change(), (0.0, trace.ranks[0], trace.floors[0], np.zeros(0, bool))
    for rank, floors in zip(trace.ranks, trace.floors, strict=True):
        operations, known = rank.process.operations, (floors.basis > 0) & ~floors.reads_host
        good_s = floors.tuned_s
        slow = known & (operations.length_s > SLOW * good_s)
        change += changes.shortened(rank, slow, good_s[slow])
        lost_s = float((operations.length_s - good_s)[slow].sum())
        worst = max(worst, (lost_s, rank, floors, slow), key=lambda entry: entry[0])
    lost_s, rank, floors, slow = worst
    if not lost_s:
        return Candidate(
            ruled_out_reason="no kernel with a known floor is far from it",
            graph_fix=GraphFix("tune", 8, change),
        )
    chosen, name = longest_name(rank, slow)
    mean_s, floor_s = rank.process.operations.length_s[chosen].mean(), floors.seconds[chosen].mean()
    basis, tile = Basis(floors.basis[chosen].min()), "x".join(map(str, tile_of(name)))
    evidence = (
        f"{label_of(name)} takes {duration(mean_s)}, {how_often(trace, chosen.sum())}. "
        f"Its floor is {duration(floor_s)}, {FLOOR_SOURCES[basis]}."
    )
    advice = (
        f"Tune its tiles{f', now {tile},' * bool(tile)} for these shapes, or use another backend. "
        f"{'`stallscope tune` does that. ' * (family_of(name, False) is Family.EXPERTS)}"
        f"The prediction is for {KERNEL_PEAK_SHARE.value:.0%} of the device's peak, which "
        "tuning may not reach."
    )
    # Counters bound this kernel, but not another that does the same with less work.
    bounds = 0.15, 5.0 if basis is Basis.COUNTERS else 1.3
    ruled_out_reason = f"{label_of(name)} is {mean_s / floor_s:.1f}x its floor"
    return Candidate(
        evidence,
        advice,
        ruled_out_reason=ruled_out_reason,
        culprit=name,
        assumed=(KERNEL_PEAK_SHARE, KERNEL_START_US),
        uncertainty=lambda gain: gain.within(*bounds),
        graph_fix=GraphFix("tune", 8, change),
    )


CAUSE = Cause(
    "slow-kernel",
    __doc__,
    Source.PROBE,
    tested_on="vLLM on a GPU; PyTorch programs on an H200",
    detectors=(detect, detect_under_load, detect_in_trace),
    states=(State.SLOW_KERNEL,),
    trace_terms=("matmul", "experts"),
)
