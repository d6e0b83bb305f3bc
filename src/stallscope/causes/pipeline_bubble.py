"""A later pipeline stage prepares its step only after its input has arrived, though it could have
done so while it waited.

The prediction is for that host work being done before the receive.
"""

import numpy as np

from stallscope.causes.base.candidate import Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.trace_facts import per_step
from stallscope.timeline.trace.comm_ops import Pattern
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    if not (trace.model.comm_column("pattern") == Pattern.RECEIVE).any():
        return None
    rank = max(trace.ranks, key=lambda rank: rank.preparations.hidden_s.sum())
    found, name = rank.preparations, f"rank {rank.process.rank}"
    if not len(found.start_s):
        ruled_out_reason = "no stage prepares its input after a receive on its host"
        return Candidate(ruled_out_reason=ruled_out_reason, graph_fix=GraphFix("prepare-first", 2))
    waited, prepared = (per_step(trace, s.sum()) for s in np.diff(found.moments_s, axis=0))
    return Candidate(
        f"{name.capitalize()} waits {waited} to receive from the stage before it, "
        f"and only then spends {prepared} on the host before it starts its model.",
        "Prepare the input first, and receive just before the forward pass. That holds as "
        "far as the preparation needs nothing of what is received, which a trace cannot show.",
        ruled_out_reason=f"{name} prepares for {prepared} after a receive",
        culprit=name,
        uncertainty=lambda gain: gain.within(0.5, 1.2),
        graph_fix=GraphFix(
            "prepare-first", 2, trace.everywhere(changes.prepared_first), hidden_by_kernels=True
        ),
    )


CAUSE = Cause(
    "pipeline-bubble",
    __doc__,
    Source.TRACE,
    tested_on="PyTorch programs on an H200",
    detectors=(detect_in_trace,),
)
