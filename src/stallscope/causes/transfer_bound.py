"""A step waits for data to cross the link between the host and the GPU, which is far slower than
the GPU's own memory.

Copies of 64 KiB or more count, and kernels that move their bytes at the link's speed, as one does
that reads pinned memory. Without Nsight Compute's counters, those are seen only among matrix
products, gathers and elementwise kernels. The prediction is for the data being on the GPU.
"""

from dataclasses import replace

import numpy as np

from stallscope.causes.base.candidate import Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.trace_facts import FLOOR_SOURCES, longest_name, per_step
from stallscope.run.probe_tables import Kernel
from stallscope.signals.series import Flags
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.floors import Basis
from stallscope.timeline.trace.names import Family, label_of
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.replay import Change

_SMALL_COPY_BYTES, _LONG_COPY_S = 64 * 2**10, 80e-6


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    if not trace.on_gpu:
        return None
    change, options = Change(), []
    for rank, floors in zip(trace.ranks, trace.floors, strict=True):
        large, reads = _large_copies(trace, rank), floors.reads_host
        change += changes.without_copies(rank, large)
        change += changes.shortened(rank, reads, floors.tuned_s[reads])
        options += [(rank, floors, chosen) for chosen in (large, reads) if chosen.any()]
    found = Candidate(
        uncertainty=lambda gain: gain.within(0.6, 1.1), graph_fix=GraphFix("resident", 4, change)
    )
    if not options:
        return replace(found, ruled_out_reason="no large copy to or from the host")
    rank, floors, chosen = max(options, key=lambda o: o[0].streams.work_s[o[2]].sum())
    chosen, name = longest_name(rank, chosen)
    operations = rank.process.operations
    seconds = max(operations.length_s[chosen].sum(), 1e-9)
    size = np.maximum(
        trace.run.column(Kernel, "copied_bytes")[operations.row[chosen]], floors.moved_bytes[chosen]
    ).sum()
    figures = (
        f"{label_of(name)} takes {per_step(trace, seconds)}, at {size / seconds / 1e9:.3g} GB/s"
    )
    advice = "Keep that data in GPU memory, or copy it ahead on another stream, beside the kernels."
    if "Pageable" in name:
        advice += " Pin the host's buffer first: a copy of pageable memory is slower, and blocks."
    evidence = figures + _transfer_evidence(Basis(floors.basis[chosen].min()))
    return replace(found, evidence=evidence, advice=advice, ruled_out_reason=figures, culprit=name)


def _transfer_evidence(basis: Basis) -> str:
    if basis is Basis.NONE:
        return ", and the kernels wait for it."
    if basis is Basis.COUNTERS:
        return f", {FLOOR_SOURCES[basis]}. It reads the host's memory."
    return (
        f", {FLOOR_SOURCES[basis]}. That is the speed of the link to the host, so it most "
        "likely reads pinned host memory. The counter pcie__read_bytes of Nsight Compute would "
        "settle it."
    )


def _large_copies(trace: TraceAnalysis, rank: Rank) -> Flags:
    """A small one costs only its wait, which is a synchronisation's. ROCm may give no size."""
    operations = rank.process.operations
    size = trace.run.column(Kernel, "copied_bytes")[operations.row]
    large = (size >= _SMALL_COPY_BYTES) | (size == 0) & (operations.length_s > _LONG_COPY_S)
    return np.asarray(operations.are(Family.HOST_COPY) & large)


CAUSE = Cause(
    "transfer-bound",
    __doc__,
    Source.TRACE,
    tested_on="PyTorch programs on an H200",
    detectors=(detect_in_trace,),
    trace_terms=("copies",),
)
