"""What a reader must know before trusting a trace's diagnosis."""

from collections.abc import Iterator

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_reader import TraceRun
from stallscope.run.trace_tables import KernelCounters
from stallscope.timeline.trace.floors import ranks_of
from stallscope.timeline.trace.names import Call, Family
from stallscope.units import counted, duration
from stallscope.whatif.graph.analysis import TraceAnalysis

_TRUSTED_REPLAY_ERROR = 0.02
_NOTICEABLE_SKEW_S = 20e-6
_SYNCS = (Call.SYNCHRONISE, Call.EVENT_WAIT)


def file_warnings(run: TraceRun) -> Iterator[str]:
    for file in run.manifest.files:
        if file.cut_short:
            yield f"{file.name} is cut off; it was analysed as far as it goes."
        if file.skipped_events:
            yield f"{file.name} has {counted(file.skipped_events, 'event')} that could not be read."
    yield from (f"Left out: {note}." for note in run.manifest.left_out)
    yield from (f"The run's {table} were damaged after it was written." for table in run.damaged)
    if len(run.tables[KernelCounters]) and not run.manifest.processes:
        yield "Counters have no timeline. Give a trace of the same program beside them."
    elif not len(run.tables[Kernel]):
        yield (
            "The trace has no GPU events. If the program used a GPU, profile with "
            "ProfilerActivity.CUDA, and give the worker's file rather than the API server's."
        )
    if model := run.manifest.question.model:
        yield from model.caveats


def analysis_warnings(trace: TraceAnalysis, unexplained_share: float) -> Iterator[str]:
    if (share := max(unexplained_share, trace.unexplained_idle_share)) >= NOTICEABLE_SHARE:
        yield (
            f"{share:.0%} of the time is unexplained: work was ready and did "
            "not start. Another process on the GPU, or work that was not traced, can do that."
        )
    if trace.replay_error >= _TRUSTED_REPLAY_ERROR:
        yield f"Some events contradict one another: the replay is {trace.replay_error:.0%} off."
    if any(rank.process.file.with_stacks for rank in trace.ranks) and trace.on_gpu:
        yield "Python stacks were recorded, which slows the host several times; its share is rough."
    if (skew_s := max(abs(rank.process.skew_s) for rank in trace.ranks)) > _NOTICEABLE_SKEW_S:
        yield f"The device's clock was {duration(skew_s)} off the host's, and was corrected."
    if trace.run.manifest.question.model and not trace.ranks[0].steps.batches:
        yield "--model was not used: no engine's annotations give the steps' tokens."
    matched = (trace.model.collectives.id >= 0) | (trace.model.collectives.peer >= 0)
    if len(trace.ranks) > 1 and not matched.any():
        yield (
            "The processes share no collective, so gains are their mean and the critical path is "
            "the first one's. To compare two traces, use --against."
        )


def not_seen(trace: TraceAnalysis) -> Iterator[str]:
    ranks, collectives = trace.ranks, trace.model.collectives
    if not ranks[0].steps.source:
        yield "steps (nothing marks them or repeats; call the profiler's step() after each)"
    if len(collectives.process) and len(ranks) < (world := max(ranks_of(trace.run), 2)):
        yield (
            f"the other ranks ({len(ranks)} of {world} were given, so waiting "
            "for the rest counts as transfer time; give the folder of all ranks)"
        )
    elif (trace.model.comm_column("size_bytes") < 0).any():
        yield "the size of some messages (profile with record_shapes=True)"
    if not trace.on_gpu:
        return
    if not any(len(rank.streams.launched) for rank in ranks):
        yield "the host (no launch was traced; profile with ProfilerActivity.CPU too)"
    elif not any(np.isin(rank.process.call_kind, _SYNCS).any() for rank in ranks):
        yield "synchronisations (none was traced; if the program has some, they count as host work)"
    if any(rank.process.operations.are(Family.WHOLE_GRAPH).any() for rank in ranks):
        yield "the kernels inside CUDA graphs (record with nsys --cuda-graph-trace=node)"
    length_s = ranks[0].streams.work_s * ranks[0].process.operations.is_kernel
    if not trace.peaks:
        yield (
            "the kernels' floors (the device's peaks are not known; give --device or "
            "--bandwidth-gbs)"
        )
    elif (unknown_s := length_s[trace.floors[0].basis == 0].sum()) > length_s.sum() / 2:
        yield (
            f"the floor of {unknown_s / length_s.sum():.0%} of the kernel time, so a slow one may "
            "be missed (give --model or an Nsight Compute CSV, or profile with record_shapes=True)"
        )
