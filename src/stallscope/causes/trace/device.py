"""The device works, but on copies, on kernels far from their floor, or on many small ones."""

import numpy as np

from stallscope.analysis.series import Flags, Floats
from stallscope.analysis.trace import changes, fusion
from stallscope.analysis.trace.assembly import Rank
from stallscope.analysis.trace.floors import Basis, Floors
from stallscope.analysis.trace.kernels import fusable_runs
from stallscope.analysis.trace.names import Family, label_of, tile_of, types_of
from stallscope.analysis.trace.replay import Change
from stallscope.analysis.trace.study import Study
from stallscope.causes.findings import duration
from stallscope.causes.trace.suspect import Suspect, how_often, per_step
from stallscope.run.probe_tables import Kernel

# A good kernel reaches this share of the peak, after this long a start.
_REACHABLE, _START_S = 0.7, 4e-6
# A kernel is slow if it takes this many times as long as a good one.
_SLOW = 2.0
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
    copies, reads = Change(), Change()
    for rank, floors in zip(study.ranks, study.floors, strict=True):
        copies += changes.without_copies(rank, _large_copies(study, rank))
        reads += changes.shortened(rank, floors.reads_host, _good_s(floors)[floors.reads_host])
    rank, floors = study.ranks[0], study.floors[0]
    operations, large = rank.process.operations, _large_copies(study, rank)
    if (
        floors.reads_host.any()
        and operations.length_s[floors.reads_host].sum() > operations.length_s[large].sum()
    ):
        chosen, name = _longest_name(rank, floors.reads_host)
        seconds, basis = operations.length_s[chosen].sum(), Basis(floors.basis[chosen].min())
        evidence = (
            f"{label_of(name)} takes {per_step(study, seconds)} and moves "
            f"{floors.moved_bytes[chosen].sum() / seconds / 1e9:.3g} GB/s, {_SOURCES[basis]}. "
        )
        evidence += (
            "It reads them from the host's memory."
            if basis is Basis.COUNTERS
            else "That is the speed of the link to the host, so it most likely reads pinned host "
            "memory. The counter pcie__read_bytes of Nsight Compute would settle it."
        )
        advice = (
            "Keep that data in GPU memory, or copy what a step needs ahead of it on another stream."
        )
        return Suspect(
            "transfer-bound", "resident", copies + reads, evidence, advice, "", (0.7, 1.1), name
        )
    if not large.any():
        return Suspect(
            "transfer-bound", "resident", copies + reads, alibi="no large copy to or from the host"
        )
    chosen, name = _longest_name(rank, large)
    size = study.run.column(Kernel, "copied_bytes")[operations.row[chosen]].sum()
    seconds = max(operations.length_s[chosen].sum(), 1e-9)
    figures = f"{name} takes {per_step(study, seconds)}, at {size / seconds / 1e9:.3g} GB/s"
    advice = "Keep that data in GPU memory, or copy it ahead on another stream, beside the kernels."
    if "Pageable" in name:
        advice += " Pin the host's buffer first: a copy of pageable memory is slower, and blocks."
    evidence = f"{figures}, and the kernels wait for it."
    return Suspect(
        "transfer-bound", "resident", copies + reads, evidence, advice, figures, (0.6, 1.1), name
    )


def slow_kernel(study: Study) -> Suspect | None:
    if not any(floors.basis.any() for floors in study.floors):
        return None
    change, worst = Change(), (0.0, study.ranks[0], study.floors[0], np.zeros(0, bool))
    for rank, floors in zip(study.ranks, study.floors, strict=True):
        operations, known = rank.process.operations, (floors.basis > 0) & ~floors.reads_host
        good_s = _good_s(floors)
        slow = known & (operations.length_s > _SLOW * good_s)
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
        f"{label_of(name)} takes {duration(mean_s)}, "
        f"{how_often(study, chosen.sum())}. Its floor is "
        f"{duration(floor_s)}, {_SOURCES[basis]}."
    )
    advice = (
        f"Tune its tiles{f', now {tile},' if tile else ''} for these shapes, or use "
        "another backend."
    )
    if types_of(name) == ("fp32",):
        advice = "Let it use the tensor cores: run in bfloat16, or allow TF32."
    advice += (
        f" The prediction is for {_REACHABLE:.0%} of the device's peak, which tuning may not reach."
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
    return np.asarray(floors.seconds / _REACHABLE + _START_S, float)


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
