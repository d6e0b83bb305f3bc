"""The device waits for its host: for input, after a synchronisation, or for launches."""

import numpy as np

from stallscope.analysis.series import Flags
from stallscope.analysis.trace import changes
from stallscope.analysis.trace.assembly import Rank
from stallscope.analysis.trace.replay import Change
from stallscope.analysis.trace.sites import doing_at, outermost_operator
from stallscope.analysis.trace.study import Study
from stallscope.causes.trace.suspect import Suspect, duration, how_often, per_step

# A graph this short is over before its host can have the next step ready.
_SHORT_GRAPH_S = 3e-3
_BUSY_SHARE = 0.75


def input_stall(study: Study) -> Suspect | None:
    rank = max(study.ranks, key=lambda rank: rank.host.other_s[rank.host.loading].sum())
    if not (loaders := next((spans for spans in rank.host.loaders if len(spans)), None)):
        return None
    name = loaders.names[loaders.name[np.argmax(loaders.end_s - loaders.start_s)]]
    waited = per_step(study, rank.host.other_s[rank.host.loading].sum())
    alone = "SingleProcess" in name
    return Suspect(
        "input-stall",
        "prefetch",
        study.everywhere(changes.prefetched),
        evidence=f"The host spent {waited} getting its next batch, in {name}, and had no work "
        "queued to cover that.",
        advice="Set the DataLoader's num_workers above 0, with pin_memory=True."
        if alone
        else "Raise the loader's workers and prefetch, or make each sample cheaper to read.",
        alibi=f"loading took {waited}",
        doubt=(0.6, 1.1),
        culprit=name,
    )


def host_sync(study: Study) -> Suspect | None:
    avoidable = [changes.avoidable_waits(rank) for rank in study.ranks]
    if not any(chosen.any() for chosen in avoidable):
        waited = any(len(rank.waits.call) for rank in study.ranks)
        return (
            Suspect("host-sync", "no-sync", Change(), alibi="no call held the host")
            if waited
            else None
        )
    change = sum(map(changes.without_waits, study.ranks, avoidable), Change())
    inside = [changes.waits_inside(rank, changes.passes(rank)) for rank in study.ranks]
    # Once, in a warm-up, says nothing of the steps.
    in_passes = sum(chosen.sum() for chosen in inside) >= study.steps / 2
    rank, chosen = max(
        zip(study.ranks, inside if in_passes else avoidable, strict=True),
        key=lambda pair: (pair[0].waits.end_s - pair[0].waits.begin_s)[pair[1]].sum(),
    )
    site, count, waited_s = _worst_site(rank, chosen)
    evidence = f"{site} holds the host until the GPU is done, {how_often(study, count)}"
    if in_passes:
        evidence += ", in the middle of the pass. No CUDA graph can hold such a call."
        advice = (
            "Do it before or after the pass, hand its result over in a buffer of fixed address, "
            "and capture the whole pass in a CUDA graph."
        )
    else:
        evidence += (
            f", for {per_step(study, waited_s)}. The GPU then idles while the host prepares."
        )
        advice = (
            "Keep the value on the GPU, or copy it with non_blocking=True through pinned memory "
            "and read it a step later."
        )
    alibi = f"the host waited {per_step(study, waited_s)}, at little cost to the GPU"
    unlocks = "launch-bound" if in_passes else None
    return Suspect(
        "host-sync", "no-sync", change, evidence, advice, alibi, (0.7, 1.2), site, unlocks
    )


def _worst_site(rank: Rank, chosen: Flags) -> tuple[str, int, float]:
    """With how often it was passed, and for how long. A copy and its synchronise are one."""
    process, waits = rank.process, rank.waits
    call, waited_s = waits.call[chosen], (waits.end_s - waits.begin_s)[chosen]
    operator = outermost_operator(process, process.calls.start_s[call])
    site = np.where(operator >= 0, operator, process.calls.name[call])
    here = site == np.argmax(np.bincount(site, waited_s))
    longest = call[here][np.argmax(waited_s[here])]
    name = process.calls.names[process.calls.name[longest]]
    doing = doing_at(process, process.calls.start_s[longest])
    count = int(np.sum(process.calls.name[call[here]] == process.calls.name[longest]))
    return f"{doing} ({name})" if doing else name, count, float(waited_s[here].sum())


def launch_bound(study: Study) -> Suspect | None:
    if not any(len(rank.streams.launched) for rank in study.ranks):
        return None
    rank = max(study.ranks, key=lambda rank: rank.host.dispatch_s.sum())
    host, steps, replayed = rank.host, rank.steps, changes.replayed_steps(rank)
    counted = replayed if replayed.mean() >= 0.5 else ~replayed
    count = counted.sum()
    launches = np.append(counted, False)[steps.at(rank.issue_s[~np.isnan(rank.issue_s)])].sum()
    host_s = (host.dispatch_s - host.profiler_s)[np.append(counted, False)[steps.at(host.time_s)]]
    device_s = rank.streams.work_s[np.append(counted, False)[steps.of_operation]]
    figures = (
        f"{launches / count:,.0f} launch(es){' a step' * bool(steps.source)} take the host about "
        f"{duration(host_s.sum() / count)}, for {duration(device_s.sum() / count)} of kernels"
    )
    if replayed.mean() < 0.5:
        return Suspect(
            "launch-bound",
            "graph",
            study.everywhere(lambda rank: changes.captured(rank, changes.passes(rank))),
            evidence=f"{figures}, so the GPU waits for each.",
            advice="Capture the pass in a CUDA graph: turn off the engine's eager mode, or use "
            'torch.compile with mode="reduce-overhead".',
            alibi=figures,
            doubt=(0.65, 1.5),
        )
    return Suspect(
        "launch-bound",
        "graph",
        study.everywhere(_around_graphs),
        evidence=f"The model runs in a graph, but {figures}. The GPU waits for the host's "
        "next step.",
        advice="Give each step more work with a larger batch, capture input building and sampling "
        "too, or use a faster CPU core. The prediction is for a host that keeps up.",
        alibi=f"the model runs in a graph, and {figures}",
        doubt=(0.3, 1.2),
    )


def _around_graphs(rank: Rank) -> Change:
    steps, host, replayed = rank.steps, rank.host, changes.replayed_steps(rank)
    device_s = rank.streams.work_s[np.append(replayed, False)[steps.of_operation]].sum()
    in_steps = np.append(replayed, False)[steps.at(host.time_s)] & ~host.loading & ~host.resting
    host_s = (host.dispatch_s - host.profiler_s + host.other_s)[in_steps].sum()
    graphs = replayed.sum() if steps.source else len(rank.streams.launched)
    # The profiler's share of the host's time is not known well enough to blame it for less.
    if device_s >= _BUSY_SHARE * host_s:
        return Change()
    outrun = bool(device_s < _SHORT_GRAPH_S * graphs)
    return changes.without_host(rank, replayed, own_work=outrun)
