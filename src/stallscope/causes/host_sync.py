"""The host waits for the GPU, and the GPU then waits for the host. They take turns where they could
work at the same time.

The engine schedules synchronously; or a part of the host's step grows with the GPU's backlog and
leaves it drained; or `--deep` saw the wait. A wait inside the model needs `--deep` or a trace. The
prediction is for host and GPU overlapping.

In a trace it must take 15% of the time. For a wait in the middle of a forward pass, the prediction
is for the CUDA graph that the wait prevents.
"""

import numpy as np

from stallscope.causes.base.candidate import Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.causes.base.trace_facts import how_often, per_step, profiler_cost
from stallscope.engines.knobs import Feature
from stallscope.run.probe_tables import Setting
from stallscope.signals.series import Flags
from stallscope.timeline.state import State
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.sites import call_site_at, outermost_operator
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.replay import Change

# What the host does after a wait is partly the profiler's, so a small gain may not be real.
_LEAST_SYNC_SHARE = 0.15


def detect(seen: LiveEvidence) -> Candidate | None:
    probed = seen.probed
    if not (probed and probed.device):
        return None
    share, during = seen.timeline.share(State.HOST_SYNC), probed.during
    idle_ms = probed.seconds[State.HOST_SYNC][during].mean() * 1000
    if probed.steps.settings.get(Setting.OVERLAP, 1):
        part = max(probed.waits_s, key=lambda name: probed.waits_s[name][during].sum())
        wait_ms = probed.waits_s[part][during].mean() * 1000
        culprit, waits = f"a wait for the GPU while {part}", f"{wait_ms:.1f} ms while {part}"
        advice = (
            "Look there for code that reads a value back from the GPU (item, tolist, cpu), as in a "
            "logits processor or a plugin, and keep the value on the GPU. --deep lists the calls."
        )
    else:
        culprit, waits = "scheduling without overlap", "to finish before it prepares the next"
        advice = (
            f"Let the host prepare a step while the last one runs: {seen.advice.overlap_steps}."
        )
    return Candidate(
        f"In each step the host waits for the GPU {waits}. The GPU then waits "
        f"{idle_ms:.1f} ms for host work that could have run beside its own.",
        advice,
        ruled_out_reason=f"waits for the GPU that the host was seen to make cost {share:.0%}",
        culprit=culprit,
    )


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    avoidable = [changes.avoidable_waits(rank) for rank in trace.ranks]
    if not any(chosen.any() for chosen in avoidable):
        waited = any(len(rank.waits.call) for rank in trace.ranks)
        return (
            Candidate(ruled_out_reason="no call held the host", graph_fix=GraphFix("no-sync", 6))
            if waited
            else None
        )
    change = sum(map(changes.without_waits, trace.ranks, avoidable), Change())
    inside = [changes.waits_inside(rank, changes.forward_passes(rank)) for rank in trace.ranks]
    # Once, in a warm-up, says nothing of the steps.
    in_passes = sum(chosen.sum() for chosen in inside) >= trace.steps / 2
    rank, chosen = max(
        zip(trace.ranks, inside if in_passes else avoidable, strict=True),
        key=lambda pair: (pair[0].waits.length_s + 1e-12)[pair[1]].sum(),
    )
    site, count, waited_s = _worst_site(rank, chosen)
    evidence = f"{site} holds the host until the GPU is done, {how_often(trace, count)}"
    if in_passes:
        evidence += ", in the middle of the pass. No CUDA graph can hold such a call."
        advice = (
            "Do it before or after the pass, hand its result over in a buffer of fixed address, "
            "and capture the whole pass in a CUDA graph."
        )
    else:
        evidence += (
            f", for {per_step(trace, waited_s)}. The GPU then idles while the host prepares."
        )
        advice = (
            "Keep the value on the GPU, or copy it with non_blocking=True through pinned memory "
            "and read it a step later."
        )
    # Where the device idled for no reason that was seen, its host may only have waited for it.
    reason = f"the host waited {per_step(trace, waited_s)}, at little cost to the GPU"
    return Candidate(
        evidence,
        advice,
        ruled_out_reason=reason,
        culprit=site,
        assumed=(profiler_cost(rank),),
        least_share=max(_LEAST_SYNC_SHARE, trace.unexplained_idle_share),
        uncertainty=lambda gain: gain.within(0.7, 1.2),
        graph_fix=GraphFix("no-sync", 6, change, unblocks="graph" if in_passes else None),
    )


def _worst_site(rank: Rank, chosen: Flags) -> tuple[str, int, float]:
    """With how often it was passed, and for how long. A copy and its synchronise are one."""
    process, waits = rank.process, rank.waits
    call, waited_s = waits.call[chosen], waits.length_s[chosen]
    operator = outermost_operator(process, process.calls.start_s[call])
    site = np.where(operator >= 0, operator, process.calls.name[call])
    here = site == np.argmax(np.bincount(site, waited_s + 1e-12))
    longest = call[here][np.argmax(waited_s[here])]
    name = process.calls.names[process.calls.name[longest]]
    doing = call_site_at(process, process.calls.start_s[longest])
    count = int(np.sum(process.calls.name[call[here]] == process.calls.name[longest]))
    return f"{doing} ({name})" if doing else name, count, float(waited_s[here].sum())


CAUSE = Cause(
    "host-sync",
    __doc__,
    Source.PROBE,
    tested_on="vLLM on a GPU; PyTorch programs on an H200",
    detectors=(detect, detect_in_trace),
    states=(State.HOST_SYNC,),
    settings=("async_scheduling", "CUDA_LAUNCH_BLOCKING"),
    feature=Feature.ASYNC_SCHEDULING,
    trace_terms=(State.HOST_WORK.value,),
)
