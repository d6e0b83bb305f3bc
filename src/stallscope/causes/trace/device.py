"""The device works, but on copies, on kernels far from their floor, or on many small ones."""

from dataclasses import replace

import numpy as np

from stallscope.causes.trace.suspect import Suspect, how_often, per_step
from stallscope.diagnosis.findings import duration
from stallscope.diagnosis.trace.kernels import fusable_runs
from stallscope.run.probe_tables import Kernel
from stallscope.signals.series import Flags, Floats
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.floors import REACHABLE, SLOW, Basis, Floors
from stallscope.timeline.trace.names import Family, family_of, label_of, tile_of
from stallscope.whatif.graph import changes, fusion
from stallscope.whatif.graph.analysis import Study
from stallscope.whatif.graph.replay import Change

# Even a good kernel takes this long to start.
_START_S = 4e-6
_SMALL_COPY_BYTES = 64 * 2**10
_SOURCES = {
    Basis.COUNTERS: "by Nsight Compute's counters",
    Basis.SHAPES: "estimated from its shapes",
    Basis.MODEL: "estimated from the model, with even routing",
    Basis.GRID: "estimated from its grid",
}


def transfer_bound(study: Study) -> Suspect | None:
    if not study.on_gpu:
        return None
    change, options = Change(), []
    for rank, floors in zip(study.ranks, study.floors, strict=True):
        large, reads = _large_copies(study, rank), floors.reads_host
        change += changes.without_copies(rank, large)
        change += changes.shortened(rank, reads, _good_s(floors)[reads])
        options += [(rank, floors, chosen) for chosen in (large, reads) if chosen.any()]
    suspect = Suspect("transfer-bound", "resident", change, doubt=(0.6, 1.1))
    if not options:
        return replace(suspect, alibi="no large copy to or from the host")
    rank, floors, chosen = max(options, key=lambda o: o[0].streams.work_s[o[2]].sum())
    chosen, name = _longest_name(rank, chosen)
    operations = rank.process.operations
    seconds = max(operations.length_s[chosen].sum(), 1e-9)
    size = np.maximum(
        study.run.column(Kernel, "copied_bytes")[operations.row[chosen]], floors.moved_bytes[chosen]
    ).sum()
    figures = (
        f"{label_of(name)} takes {per_step(study, seconds)}, at {size / seconds / 1e9:.3g} GB/s"
    )
    advice = "Keep that data in GPU memory, or copy it ahead on another stream, beside the kernels."
    if "Pageable" in name:
        advice += " Pin the host's buffer first: a copy of pageable memory is slower, and blocks."
    evidence = figures + _transfer_evidence(Basis(floors.basis[chosen].min()))
    return replace(suspect, evidence=evidence, advice=advice, alibi=figures, culprit=name)


def _transfer_evidence(basis: Basis) -> str:
    if basis is Basis.NONE:
        return ", and the kernels wait for it."
    if basis is Basis.COUNTERS:
        return f", {_SOURCES[basis]}. It reads the host's memory."
    return (
        f", {_SOURCES[basis]}. That is the speed of the link to the host, so it most likely reads "
        "pinned host memory. The counter pcie__read_bytes of Nsight Compute would settle it."
    )


def slow_kernel(study: Study) -> Suspect | None:
    if not any(floors.basis.any() for floors in study.floors):
        return None
    change, worst = Change(), (0.0, study.ranks[0], study.floors[0], np.zeros(0, bool))
    for rank, floors in zip(study.ranks, study.floors, strict=True):
        operations, known = rank.process.operations, (floors.basis > 0) & ~floors.reads_host
        good_s = _good_s(floors)
        slow = known & (operations.length_s > SLOW * good_s)
        change += changes.shortened(rank, slow, good_s[slow])
        lost_s = float((operations.length_s - good_s)[slow].sum())
        worst = max(worst, (lost_s, rank, floors, slow), key=lambda entry: entry[0])
    lost_s, rank, floors, slow = worst
    if not lost_s:
        return Suspect(
            "slow-kernel", "tune", change, alibi="no kernel with a known floor is far from it"
        )
    chosen, name = _longest_name(rank, slow)
    mean_s, floor_s = rank.process.operations.length_s[chosen].mean(), floors.seconds[chosen].mean()
    basis, tile = Basis(floors.basis[chosen].min()), "x".join(map(str, tile_of(name)))
    evidence = (
        f"{label_of(name)} takes {duration(mean_s)}, {how_often(study, chosen.sum())}. "
        f"Its floor is {duration(floor_s)}, {_SOURCES[basis]}."
    )
    advice = (
        f"Tune its tiles{f', now {tile},' * bool(tile)} for these shapes, or use another backend. "
        f"{'`stallscope tune` does that. ' * (family_of(name, False) is Family.EXPERTS)}"
        f"The prediction is for {REACHABLE:.0%} of the device's peak, which tuning may not reach."
    )
    # Counters bound this kernel, but not another that does the same with less work.
    doubt = 0.15, 5.0 if basis is Basis.COUNTERS else 1.3
    alibi = f"{label_of(name)} is {mean_s / floor_s:.1f}x its floor"
    return Suspect("slow-kernel", "tune", change, evidence, advice, alibi, doubt, name)


def small_kernels(study: Study) -> Suspect | None:
    if not study.on_gpu:
        return None
    change = study.everywhere(lambda rank: fusion.fused(rank, fusion.small_runs(rank)))
    rank = max(study.ranks, key=lambda rank: len(rank.process.operations))
    if not (runs := fusable_runs(rank)):
        return Suspect("small-kernels", "fuse", change, alibi="no three small kernels in a row")
    small, first = fusion.small_runs(rank).operations, runs[0]
    seconds = rank.process.operations.length_s[small].sum()
    figures = f"runs of small kernels take {per_step(study, seconds)}"
    return Suspect(
        "small-kernels",
        "fuse",
        change,
        evidence=f"{figures.capitalize()}, {duration(seconds / len(small))} a kernel. "
        f"The costliest has {first.length} and comes {how_often(study, first.count)}: "
        f"{', '.join(first.kernels)}.",
        advice="Fuse them, with torch.compile or a kernel of your own. The prediction is for three "
        "kernels becoming one.",
        alibi=figures,
        doubt=(0.5, 1.5),
    )


def _good_s(floors: Floors) -> Floats:
    return np.asarray(floors.seconds / REACHABLE + _START_S, float)


def _large_copies(study: Study, rank: Rank) -> Flags:
    """A small one costs only its wait, which is a synchronisation's. ROCm may give no size."""
    operations = rank.process.operations
    size = study.run.column(Kernel, "copied_bytes")[operations.row]
    large = (size >= _SMALL_COPY_BYTES) | (size == 0) & (operations.length_s > 20 * _START_S)
    return np.asarray(operations.of(Family.HOST_COPY) & large)


def _longest_name(rank: Rank, chosen: Flags) -> tuple[Flags, str]:
    operations = rank.process.operations
    code = np.argmax(np.bincount(operations.name[chosen], operations.length_s[chosen] + 1e-12))
    return chosen & (operations.name == code), operations.names[code]
