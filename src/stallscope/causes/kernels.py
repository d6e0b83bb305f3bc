"""The GPU is busy, but with a kernel that takes far longer than its work needs."""

from dataclasses import replace

from stallscope.causes.suspect import Case, Suspect
from stallscope.diagnosis.findings import duration
from stallscope.timeline.budget import spent_s
from stallscope.timeline.timeline import Activity
from stallscope.timeline.trace.floors import REACHABLE
from stallscope.timeline.trace.names import label_of, tile_of
from stallscope.whatif.gains import Gain
from stallscope.whatif.replay import Fix

# Tuning may stop short of a good kernel.
_LEAST_REACHED = 0.5


def slow_kernel(case: Case) -> Suspect | None:
    if not (case.inside and (seen := case.inside.slowdown.experts)):
        return None
    own, tile = seen.experts, "x".join(map(str, tile_of(seen.experts.name)))
    figures = (
        f"in a step of {seen.tokens} token(s) the experts' kernels take {duration(own.seconds)}, "
        f"{own.seconds / own.floor_s:.1f}x their floor"
    )
    alibi = figures + ", but the dense layers are as slow" * (
        seen.is_slow and not seen.excess_s.any()
    )
    evidence = (
        f"{label_of(own.name)} is slow: {figures}. The floor is estimated from the model, with "
        "even routing."
    )
    advice = (
        f"Tune its tiles{f', now {tile},' * bool(tile)} with `stallscope tune` on this run. "
        f"The prediction is for {REACHABLE:.0%} of the device's peak, which tuning may not reach."
    )
    if (rival := seen.rival) and seen.excess_s.any():
        saving = (
            f"stallscope's decode kernel would save the GPU about "
            f"{duration(rival.replaced_s - rival.seconds)} of a step"
        )
        evidence += f" With the routing and the sums that it takes over, {saving}."
        # Where the host is nearly as slow as the GPU, it hides most of that.
        alibi += f"; {saving}, but little of the requests' time here; `stallscope tune` tries it"
        advice = (
            f"Run `stallscope tune` on this run, which tries that kernel and other tiles than "
            f"{tile}. The prediction is for the kernel's speed, as measured on an H200."
        )
    return Suspect(
        "slow-kernel",
        Fix.GOOD_KERNELS,
        spent_s(case.timeline, Activity.SLOW_KERNEL),
        evidence=evidence,
        advice=advice,
        alibi=alibi,
        doubt=_short_of_it,
        culprit=own.name,
    )


def _short_of_it(gain: Gain) -> Gain:
    wider = gain.widened(1.15)
    return replace(wider, low=min(wider.low, 1 / (1 - _LEAST_REACHED * (1 - 1 / gain.speedup))))
