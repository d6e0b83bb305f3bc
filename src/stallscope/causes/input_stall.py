"""The program waits for its next batch of input, because loading the data is slower than computing
on it.

The signal is time in a DataLoader, or in an annotation such as `data_load`. The prediction is for
batches that are ready.
"""

import numpy as np

from stallscope.causes.base.candidate import Candidate, GraphFix
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.trace_facts import per_step
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis


def detect_in_trace(trace: TraceAnalysis) -> Candidate | None:
    rank = max(trace.ranks, key=lambda rank: rank.host.other_s[rank.host.loading].sum())
    if not (loaders := next((spans for spans in rank.host.loaders if len(spans)), None)):
        return None
    name = loaders.names[loaders.name[np.argmax(loaders.end_s - loaders.start_s)]]
    waited = per_step(trace, rank.host.other_s[rank.host.loading].sum())
    alone = "SingleProcess" in name
    return Candidate(
        f"The host spent {waited} getting its next batch, in {name}, and had no work "
        "queued to cover that.",
        "Set the DataLoader's num_workers above 0, with pin_memory=True."
        if alone
        else "Raise the loader's workers and prefetch, or make each sample cheaper to read.",
        ruled_out_reason=f"loading took {waited}",
        culprit=name,
        uncertainty=lambda gain: gain.within(0.6, 1.1),
        graph_fix=GraphFix("prefetch", 3, trace.everywhere(changes.prefetched)),
    )


CAUSE = Cause(
    "input-stall",
    __doc__,
    Source.TRACE,
    tested_on="PyTorch programs on an H200",
    detectors=(detect_in_trace,),
    trace_terms=("input",),
)
