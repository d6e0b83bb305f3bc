"""The GPU waited for the host's launches, or was itself slowed: by a neighbour, or by its clock."""

from dataclasses import replace

import numpy as np

from stallscope.causes.suspect import Case, Suspect
from stallscope.run.probe_tables import Setting
from stallscope.run.tables import Gpu
from stallscope.signals.gpus import THROTTLE_REASONS, fixable_reasons, held_back
from stallscope.timeline.budget import spent_s
from stallscope.timeline.timeline import Activity
from stallscope.whatif.gains import Gain
from stallscope.whatif.replay import Fix

# How much faster the rest of the host's work gets with a graph differs from host to host.
_WARM_ERROR = 1.2
_UNTIMED_ERROR = 1.4


def launch_bound(case: Case) -> Suspect | None:
    if not (inside := case.inside):
        return _launch_bound_from_outside(case)
    if not (inside.device and (launches := inside.steps.launches)):
        return None
    decoding = inside.during & inside.batches.decoding
    starved = decoding & inside.device.starved
    lost_s = spent_s(case.timeline, Activity.LAUNCHING)
    if not starved.any():
        alibi = "no decode step waited for its kernels to be launched"
        return Suspect("launch-bound", Fix.GRAPHS, lost_s, "", "", alibi)
    launching_ms = (launches.host.launched_s - launches.host.forward_s)[starved].mean() * 1000
    kernels_ms = inside.device.forward_s[starved].mean() * 1000
    largest = inside.steps.tokens[inside.during & launches.full_graph].max(initial=0)
    if inside.steps.settings.get(Setting.EAGER):
        culprit, advice = case.advice.eager_setting, f"Remove {case.advice.eager_setting}"
    else:
        culprit = (
            f"batches of over {largest} tokens" if largest else "decoding without a full graph"
        )
        advice = f"Get these steps into a full CUDA graph: {case.advice.more_graphs}"
    return Suspect(
        "launch-bound",
        Fix.GRAPHS,
        lost_s,
        evidence=f"{starved.sum() / decoding.sum():.0%} of the decode steps ran without a full "
        "CUDA graph. Launching the model's kernels one by one takes the host "
        f"{launching_ms:.1f} ms, and they keep the GPU busy for about {kernels_ms:.1f} ms.",
        advice=f"{advice}, so that a step is one launch.",
        alibi=f"launching decode steps kernel by kernel cost {case.share(lost_s):.0%}",
        doubt=lambda gain: gain.widened(_WARM_ERROR),
        culprit=culprit,
    )


def _launch_bound_from_outside(case: Case) -> Suspect | None:
    timeline, eager = case.timeline, case.advice.eager_setting
    host, lost_s = timeline.host, spent_s(timeline, Activity.LAUNCHING)
    if not (host and host.gpu_busy_s is not None and lost_s.any()):
        return None
    on_cpu, on_gpu = (s.sum() / timeline.busy_s.sum() for s in (host.run_s, host.gpu_busy_s))
    return Suspect(
        "launch-bound",
        Fix.GRAPHS,
        lost_s,
        evidence=f"The server runs with {eager}, so it launches each step kernel by kernel. The "
        f"engine's thread ran {on_cpu:.0%} of the busy time, and kernels only {on_gpu:.0%}. "
        "The gain is an estimate; the probe times the launches.",
        advice=f"Remove {eager}, so that a step is one launch.",
        alibi=f"kernels ran {on_gpu:.0%} of the busy time even with {eager}",
        doubt=lambda gain: gain.widened(_UNTIMED_ERROR),
        culprit=eager,
    )


def host_sync(case: Case) -> Suspect | None:
    inside = case.inside
    if not (inside and inside.device):
        return None
    lost_s, during = spent_s(case.timeline, Activity.HOST_SYNC), inside.during
    idle_ms = inside.seconds[Activity.HOST_SYNC][during].mean() * 1000
    if inside.steps.settings.get(Setting.OVERLAP, 1):
        part = max(inside.waits_s, key=lambda name: inside.waits_s[name][during].sum())
        wait_ms = inside.waits_s[part][during].mean() * 1000
        culprit, waits = f"a wait for the GPU while {part}", f"{wait_ms:.1f} ms while {part}"
        advice = (
            "Look there for code that reads a value back from the GPU (item, tolist, cpu), as in a "
            "logits processor or a plugin, and keep the value on the GPU. --deep lists the calls."
        )
    else:
        culprit, waits = "scheduling without overlap", "to finish before it prepares the next"
        advice = (
            f"Let the host prepare a step while the last one runs: {case.advice.overlap_steps}."
        )
    return Suspect(
        "host-sync",
        Fix.NO_SYNC,
        lost_s,
        evidence=f"In each step the host waits for the GPU {waits}. The GPU then waits "
        f"{idle_ms:.1f} ms for host work that could have run beside its own.",
        advice=advice,
        alibi=f"waits for the GPU that the host was seen to make cost {case.share(lost_s):.0%}",
        culprit=culprit,
    )


def gpu_contention(case: Case) -> Suspect | None:
    neighbours, inside = case.gpu_neighbours, case.inside
    timed = bool(inside and inside.device)
    if not neighbours.seen:
        return None
    lost_s = spent_s(case.timeline, Activity.GPU_SHARED)
    if not neighbours.busiest:
        alibi = "no other process ran kernels on the GPU"
        return Suspect("gpu-contention", Fix.GPU_ALONE, lost_s, "", "", alibi)
    listed = ", ".join(
        f"{name}, {percent:.0f}% of the time" for name, percent in neighbours.busiest
    )
    taken = inside.slowdown.by_neighbours.max() if inside else neighbours.share_of_busy
    return Suspect(
        "gpu-contention",
        Fix.GPU_ALONE,
        lost_s,
        evidence=f"The GPU also ran the kernels of {listed}. Processes take turns on it, so the "
        f"engine's work there takes {1 / (1 - taken):.1f} times as long.",
        advice="Stop that process or move it to another GPU, or give each a MIG instance.",
        # From outside, a thread that spins while it waits for the GPU hides the loss.
        alibi=f"the GPU also ran {listed}, but that cost only {case.share(lost_s):.0%}"
        if timed
        else None,
        doubt=lambda gain: gain if timed else gain.widened(_UNTIMED_ERROR),
        culprit=neighbours.busiest[0][0],
    )


def gpu_throttled(case: Case) -> Suspect | None:
    run = case.run
    if not (run.column(Gpu, "max_sm_clock_mhz") > 0).any():
        return None
    held, lost_s = held_back(run) > 0, spent_s(case.timeline, Activity.GPU_THROTTLED)
    if not held.any():
        alibi = "nothing but its default power limit lowered the GPU's clock"
        return Suspect("gpu-throttled", Fix.FULL_CLOCK, lost_s, "", "", alibi)
    if not (case.inside and case.inside.device):
        return None
    bits = int(np.bitwise_or.reduce(fixable_reasons(run)[held]))
    reasons = " and ".join(dict.fromkeys(n for bit, n in THROTTLE_REASONS.items() if bits & bit))
    clock, most = (run.column(Gpu, n)[held].mean() for n in ("sm_clock_mhz", "max_sm_clock_mhz"))
    return Suspect(
        "gpu-throttled",
        Fix.FULL_CLOCK,
        lost_s,
        evidence=f"In {held.mean():.0%} of the readings the GPU ran at {clock:.0f} of "
        f"{most:.0f} MHz, because of {reasons}.",
        advice="Check its cooling and power supply, and the limits that nvidia-smi -q -d "
        "CLOCK,POWER shows. The prediction takes kernels to scale with the clock.",
        alibi=f"the clock was lowered by {reasons}, which cost {case.share(lost_s):.0%}",
        doubt=_may_gain_nothing,
        culprit=f"the GPU, because of {reasons}",
    )


def _may_gain_nothing(gain: Gain) -> Gain:
    return replace(gain, low=min(gain.low, 1.0))
