"""Replays the changes of `--what-if`, such as `faster:attention=2`."""

import numpy as np

from stallscope.diagnosis.trace.results import WhatIf
from stallscope.run.trace_options import WhatIfSpec, parse_what_if
from stallscope.signals.series import Flags
from stallscope.timeline.trace.assembly import Rank
from stallscope.whatif.graph import changes, fusion
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.replay import Change


def replay_what_ifs(trace: TraceAnalysis) -> tuple[tuple[WhatIf, ...], list[str]]:
    """Each alone and all together, with a warning for each that names nothing in the trace."""
    every = {
        text: _change(trace, parse_what_if(text)) for text in trace.run.manifest.question.what_ifs
    }
    known = {text: change for text, change in every.items() if change}
    what_ifs = [WhatIf((text,), trace.speedup(change)) for text, change in known.items()]
    if len(known) > 1:
        together = sum(known.values(), Change())
        if len(set(together.left_out)) < len(trace.ranks):
            what_ifs.append(WhatIf(tuple(known), trace.speedup(together)))
    warnings = [
        f"--what-if {text} matches nothing in this trace." for text in every if text not in known
    ]
    return tuple(what_ifs), warnings


def _change(trace: TraceAnalysis, spec: WhatIfSpec) -> Change:
    if spec.kind == "on-time":
        late = [n for n, rank in enumerate(trace.ranks) if str(rank.process.rank) == spec.text]
        return changes.on_time(trace.model, late[0]) if late else Change()
    return trace.everywhere(lambda rank: _in_rank(rank, spec))


def _in_rank(rank: Rank, spec: WhatIfSpec) -> Change:
    if spec.kind == "graph":
        return changes.captured(rank)
    if spec.kind == "prepare-first":
        return changes.prepared_first(rank)
    if spec.kind == "no-sync":
        return changes.without_waits(rank, changes.avoidable_waits(rank) & _waits_in(rank, spec))
    operations = rank.process.operations
    named = np.array(spec.matches(operations.names), bool)[operations.name]
    if spec.kind == "faster":
        return changes.faster(rank, named & (operations.is_kernel | bool(spec.text)), spec.factor)
    if not spec.text:
        return fusion.fused(rank, fusion.small_runs(rank))
    return fusion.fused(rank, fusion.runs_of(rank, named, 2), into_one=len(operations) + 1)


def _waits_in(rank: Rank, spec: WhatIfSpec) -> Flags:
    """Those whose call, or any operator, annotation or function around it, has that name."""
    process, waits = rank.process, rank.waits
    named, inside = np.array(spec.matches(process.calls.names), bool), np.zeros(len(waits), bool)
    span_s = process.calls.start_s[waits.call], waits.end_s
    for spans in (process.calls, process.operators, process.annotations, process.python):
        inside |= spans.where(named[spans.name]).covered().between(*span_s) > 0
    return inside
