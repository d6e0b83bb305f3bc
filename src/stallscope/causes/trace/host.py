"""The device waits for its host: for input, or after a synchronisation."""

import numpy as np

from stallscope.causes.trace.suspect import Suspect, how_often, per_step
from stallscope.signals.series import Flags
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.sites import doing_at, outermost_operator
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import Study
from stallscope.whatif.graph.replay import Change

# What the host does after a wait is partly the profiler's, so a small gain may not be real.
_LEAST_SYNC_SHARE = 0.15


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
        key=lambda pair: (pair[0].waits.end_s - pair[0].waits.begin_s + 1e-12)[pair[1]].sum(),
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
    return Suspect(
        "host-sync",
        "no-sync",
        change,
        evidence,
        advice,
        alibi,
        culprit=site,
        unlocks="launch-bound" if in_passes else None,
        # Where the device stood still unseen, its host may only have been waiting for it.
        least_share=max(_LEAST_SYNC_SHARE, study.unexplained_idle_share),
    )


def _worst_site(rank: Rank, chosen: Flags) -> tuple[str, int, float]:
    """With how often it was passed, and for how long. A copy and its synchronise are one."""
    process, waits = rank.process, rank.waits
    call, waited_s = waits.call[chosen], (waits.end_s - waits.begin_s)[chosen]
    operator = outermost_operator(process, process.calls.start_s[call])
    site = np.where(operator >= 0, operator, process.calls.name[call])
    here = site == np.argmax(np.bincount(site, waited_s + 1e-12))
    longest = call[here][np.argmax(waited_s[here])]
    name = process.calls.names[process.calls.name[longest]]
    doing = doing_at(process, process.calls.start_s[longest])
    count = int(np.sum(process.calls.name[call[here]] == process.calls.name[longest]))
    return f"{doing} ({name})" if doing else name, count, float(waited_s[here].sum())
