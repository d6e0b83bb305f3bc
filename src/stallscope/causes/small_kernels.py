"""Several tiny kernels run in a row, and each pays for its own start and its own pass over memory.
One fused kernel would pay once.

Three or more elementwise, gather or reduction kernels in a row count, each under 25 µs.
`torch.compile` fuses most such runs.
"""

from stallscope.causes.base.candidate import Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.trace_facts import how_often, per_step
from stallscope.timeline.assumptions import KERNELS_FUSED
from stallscope.units import duration
from stallscope.whatif.graph import fusion
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.fusion import fusable_runs


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    if not trace.on_gpu:
        return None
    change = trace.everywhere(lambda rank: fusion.fused(rank, fusion.small_runs(rank)))
    rank = max(trace.ranks, key=lambda rank: len(rank.process.operations))
    if not (runs := fusable_runs(rank)):
        return Candidate(
            ruled_out_reason="no three small kernels in a row",
            graph_fix=GraphFix("fuse", 9, change),
        )
    small, first = fusion.small_runs(rank).operations, runs[0]
    seconds = rank.process.operations.length_s[small].sum()
    figures = f"runs of small kernels take {per_step(trace, seconds)}"
    return Candidate(
        f"{figures.capitalize()}, {duration(seconds / len(small))} a kernel. "
        f"The costliest has {first.length} and comes {how_often(trace, first.count)}: "
        f"{', '.join(first.kernels)}.",
        "Fuse them, with torch.compile or a kernel of your own. The prediction is for three "
        "kernels becoming one.",
        ruled_out_reason=figures,
        uncertainty=lambda gain: gain.within(0.5, 1.5),
        assumed=(KERNELS_FUSED,),
        graph_fix=GraphFix("fuse", 9, change, alternative_to="graph"),
    )


CAUSE = Cause(
    "small-kernels",
    __doc__,
    Source.TRACE,
    tested_on="PyTorch programs on an H200",
    detectors=(detect_in_trace,),
    trace_terms=("kernel-gaps",),
)
