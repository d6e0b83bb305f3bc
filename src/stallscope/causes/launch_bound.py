"""The GPU finishes kernels faster than the host launches them, and idles in between. A CUDA graph
launches a whole step at once.

The signal is decode steps without a full graph, whose kernels ran as fast as they were launched.
Prefill steps do not count, since any server launches them kernel by kernel. A host-bound engine
that has graphs is a limit, not a finding. Without the probe it is found where the server runs in
eager mode and the engine's thread runs 70% of the time. It names the changed settings that can take
a graph away.

In a trace it is also the host's work around a graph of under 3 ms. The profiler slows the host, so
there it must take 25% of the time.
"""

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence, LogEvidence
from stallscope.causes.base.logged import slowed
from stallscope.causes.base.overheads import with_options
from stallscope.causes.base.trace_facts import profiler_cost
from stallscope.engines.knobs import Feature
from stallscope.engines.option_kinds import Kind
from stallscope.run.probe_tables import Setting
from stallscope.signals.series import Flags, Floats
from stallscope.timeline.assumptions import GRAPH_LAUNCH_US
from stallscope.timeline.costs.suspects import changed_of_kind
from stallscope.timeline.sources.estimates import runs_eagerly
from stallscope.timeline.state import State
from stallscope.timeline.trace.assembly import Rank
from stallscope.units import counted, duration
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis

# How much faster the rest of the host's work gets with a graph differs from host to host.
_WARM_ERROR = 1.2
_UNTIMED_ERROR = 1.4
# The profiler's part in a launch is not known well enough to blame launches for less.
_LEAST_SHARE = 0.25
# A graph this short is over before its host can have the next step ready.
_SHORT_GRAPH_S = 3e-3


def detect(seen: LiveEvidence) -> Candidate | None:
    probed = seen.probed
    if not (probed and probed.device and (launches := probed.steps.launches)):
        return _without_device_times(seen)
    decoding = probed.during & probed.batches.decoding
    starved = decoding & probed.device.starved
    share = seen.timeline.share(State.LAUNCHING)
    if not starved.any():
        return Candidate(ruled_out_reason="no decode step waited for its kernels to be launched")
    launching_ms = (launches.host.launched_s - launches.host.forward_s)[starved].mean() * 1000
    kernels_ms = probed.device.forward_s[starved].mean() * 1000
    largest = probed.steps.tokens[probed.during & launches.full_graph].max(initial=0)
    if is_eager := probed.steps.settings.get(Setting.EAGER):
        culprit, advice = seen.advice.eager_setting, f"Remove {seen.advice.eager_setting}"
    else:
        culprit = (
            f"batches of over {largest} tokens" if largest else "decoding without a full graph"
        )
        advice = f"Get these steps into a full CUDA graph: {seen.advice.more_graphs}"
    found = Candidate(
        f"{starved.sum() / decoding.sum():.0%} of the decode steps ran without a full "
        "CUDA graph. Launching the model's kernels one by one takes the host "
        f"{launching_ms:.1f} ms, and they keep the GPU busy for about {kernels_ms:.1f} ms.",
        f"{advice}, so that a step is one launch.",
        ruled_out_reason=f"launching decode steps kernel by kernel cost {share:.0%}",
        uncertainty=lambda gain: gain.widened(_WARM_ERROR),
        culprit=culprit,
        assumed=(GRAPH_LAUNCH_US,),
    )
    return found if is_eager else with_options(found, changed_of_kind(seen.run, Kind.GRAPHS))


def _without_device_times(seen: LiveEvidence) -> Candidate | None:
    timeline, eager = seen.timeline, seen.advice.eager_setting
    host = timeline.host
    if not (host and host.uses_accelerator and runs_eagerly(seen.run.manifest.server)):
        return None
    warning = f"The server runs with {eager}. The probe shows what that costs."
    if host.gpu_busy_s is None or not timeline.seconds[State.LAUNCHING].any():
        return Candidate(warning=warning)
    on_cpu, on_gpu = (s.sum() / timeline.busy_s.sum() for s in (host.run_s, host.gpu_busy_s))
    return Candidate(
        f"The server runs with {eager}, so it launches each step kernel by kernel. The "
        f"engine's thread ran {on_cpu:.0%} of the busy time, and kernels only {on_gpu:.0%}. "
        "The gain is an estimate; the probe times the launches.",
        f"Remove {eager}, so that a step is one launch.",
        ruled_out_reason=f"kernels ran {on_gpu:.0%} of the busy time even with {eager}",
        uncertainty=lambda gain: gain.widened(_UNTIMED_ERROR),
        culprit=eager,
        warning=warning,
    )


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    if not any(len(rank.streams.launched) for rank in trace.ranks):
        return None
    rank = max(trace.ranks, key=lambda rank: rank.host.dispatch_s.sum())
    replayed = changes.replayed_steps(rank)
    if replayed.mean() >= 0.5:
        return _around_graphs(trace, rank, replayed)
    figures = _figures(rank, ~replayed)
    return Candidate(
        f"{figures}, so the GPU waits for each.",
        "Capture the pass in a CUDA graph: turn off the engine's eager mode, or use "
        'torch.compile with mode="reduce-overhead".',
        ruled_out_reason=figures,
        least_share=max(_LEAST_SHARE, trace.unexplained_idle_share),
        uncertainty=lambda gain: gain.within(0.4, 1.6),
        assumed=(profiler_cost(rank),),
        graph_fix=GraphFix("graph", 7, trace.everywhere(changes.captured)),
    )


def _around_graphs(trace: TraceAnalysis, rank: Rank, replayed: Flags) -> Candidate:
    """The wait for each step's token comes with decoding, so it is no cause of its own here."""
    steps, figures = rank.steps, _figures(rank, replayed)
    graphs = replayed.sum() if steps.source else len(rank.streams.launched)
    short = bool(_device_s(rank, replayed) < _SHORT_GRAPH_S * graphs)
    lengths_s = np.diff(steps.start_s, append=rank.host.time_s[-1])[rank.first_step :]
    # Prefills beside them do not make these steps any less bound by their host.
    weight = float(np.average(replayed[rank.first_step :], weights=lengths_s + 1e-12))
    return Candidate(
        f"The model runs in a graph, but {figures}. The GPU waits for the next step.",
        "Give each step more work with a larger batch, capture input building and sampling "
        "too, or use a faster CPU core. The prediction is for a host that keeps up.",
        ruled_out_reason=f"the model runs in a graph, and {figures}",
        least_share=max(_LEAST_SHARE * weight, NOTICEABLE_SHARE, trace.unexplained_idle_share),
        uncertainty=lambda gain: gain.within(0.3, 1.4),
        assumed=(profiler_cost(rank),),
        graph_fix=GraphFix(
            "graph",
            7,
            trace.everywhere(
                lambda rank: changes.without_host(
                    rank, changes.replayed_steps(rank), own_work=short
                )
            ),
            explains="no-sync" if short else None,
        ),
    )


def _figures(rank: Rank, chosen: Flags) -> str:
    host, steps, count = rank.host, rank.steps, chosen.sum()

    def inside(times_s: Floats) -> Flags:
        return np.append(chosen, False)[steps.at(times_s)]

    launches = inside(rank.issue_s[~np.isnan(rank.issue_s)]).sum()
    host_s = (host.dispatch_s - host.profiler_s)[inside(host.time_s)].sum()
    return (
        f"{counted(launches / count, 'launch')}{' a step' * bool(steps.source)} cost the host "
        f"about {duration(host_s / count)}, "
        f"for {duration(_device_s(rank, chosen) / count)} of kernels"
    )


def _device_s(rank: Rank, chosen: Flags) -> float:
    return float(rank.streams.work_s[np.append(chosen, False)[rank.steps.of_operation]].sum())


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    own, eager = seen.timeline.deployment, seen.advice.eager_setting
    if not own.without_graphs or own.platform in (None, "cpu"):
        return None
    advice = f"Remove {eager} if it is set, or else {seen.advice.more_graphs}."
    return slowed(seen, State.LAUNCHING, "Decode steps run without a CUDA graph.", advice)


CAUSE = Cause(
    "launch-bound",
    __doc__,
    Source.PROBE,
    tested_on="vLLM on a GPU; PyTorch programs on an H200",
    detectors=(detect, detect_in_trace, detect_in_log),
    states=(State.LAUNCHING,),
    settings=(
        "cuda_graphs",
        "async_scheduling",
        "CUDA_LAUNCH_BLOCKING",
        "TORCH_COMPILE_DISABLE",
        "TORCHDYNAMO_DISABLE",
        "VLLM_TRACE_FUNCTION",
    ),
    feature=Feature.CUDA_GRAPHS,
    trace_terms=(State.LAUNCHING.value, State.HOST_WORK.value),
)
