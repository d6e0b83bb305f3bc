"""The device waits for its launches: one for each kernel, or all that surrounds a short graph."""

import numpy as np

from stallscope.causes.trace.suspect import NOTICEABLE_SHARE, Suspect
from stallscope.diagnosis.findings import duration
from stallscope.signals.series import Flags, Floats
from stallscope.timeline.trace.assembly import Rank
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import Study

# The profiler's part in a launch is not known well enough to blame launches for less.
_LEAST_SHARE = 0.25
# A graph this short is over before its host can have the next step ready.
_SHORT_GRAPH_S = 3e-3


def launch_bound(study: Study) -> Suspect | None:
    if not any(len(rank.streams.launched) for rank in study.ranks):
        return None
    rank = max(study.ranks, key=lambda rank: rank.host.dispatch_s.sum())
    replayed = changes.replayed_steps(rank)
    if replayed.mean() >= 0.5:
        return _around_graphs(study, rank, replayed)
    figures = _figures(rank, ~replayed)
    return Suspect(
        "launch-bound",
        "graph",
        study.everywhere(lambda rank: changes.captured(rank, changes.passes(rank))),
        evidence=f"{figures}, so the GPU waits for each.",
        advice="Capture the pass in a CUDA graph: turn off the engine's eager mode, or use "
        'torch.compile with mode="reduce-overhead".',
        alibi=figures,
        doubt=(0.4, 1.6),
        least_share=max(_LEAST_SHARE, study.unexplained_idle_share),
    )


def _around_graphs(study: Study, rank: Rank, replayed: Flags) -> Suspect:
    """The wait for each step's token comes with decoding, so it is no cause of its own here."""
    steps, figures = rank.steps, _figures(rank, replayed)
    graphs = replayed.sum() if steps.source else len(rank.streams.launched)
    short = bool(_device_s(rank, replayed) < _SHORT_GRAPH_S * graphs)
    lengths_s = np.diff(steps.start_s, append=rank.host.time_s[-1])[rank.first_step :]
    # Prefills beside them do not make these steps any less bound by their host.
    weight = float(np.average(replayed[rank.first_step :], weights=lengths_s + 1e-12))
    return Suspect(
        "launch-bound",
        "graph",
        study.everywhere(
            lambda rank: changes.without_host(rank, changes.replayed_steps(rank), own_work=short)
        ),
        evidence=f"The model runs in a graph, but {figures}. The GPU waits for the next step.",
        advice="Give each step more work with a larger batch, capture input building and sampling "
        "too, or use a faster CPU core. The prediction is for a host that keeps up.",
        alibi=f"the model runs in a graph, and {figures}",
        doubt=(0.3, 1.4),
        least_share=max(_LEAST_SHARE * weight, NOTICEABLE_SHARE, study.unexplained_idle_share),
        explains="host-sync" if short else None,
    )


def _figures(rank: Rank, counted: Flags) -> str:
    host, steps, count = rank.host, rank.steps, counted.sum()

    def inside(times_s: Floats) -> Flags:
        return np.append(counted, False)[steps.at(times_s)]

    launches = inside(rank.issue_s[~np.isnan(rank.issue_s)]).sum()
    host_s = (host.dispatch_s - host.profiler_s)[inside(host.time_s)].sum()
    return (
        f"{launches / count:,.0f} launch(es){' a step' * bool(steps.source)} take the host about "
        f"{duration(host_s / count)}, for {duration(_device_s(rank, counted) / count)} of kernels"
    )


def _device_s(rank: Rank, counted: Flags) -> float:
    return float(rank.streams.work_s[np.append(counted, False)[rank.steps.of_operation]].sum())
