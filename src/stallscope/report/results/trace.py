"""The document of `trace`."""

from collections.abc import Sequence

from stallscope.diagnosis.overview.view import TimelineView
from stallscope.diagnosis.trace.results import Difference, Shift, TraceDiagnosis
from stallscope.report.bars import stacks
from stallscope.report.document import (
    Detail,
    Document,
    InteractiveTimeline,
    Section,
    Table,
    Text,
    detail_of,
)
from stallscope.report.results import verdict
from stallscope.timeline.trace.lines import KernelLine, Layer
from stallscope.timeline.trace.names import label_of
from stallscope.units import counted, duration

_BRIEF_ROWS, _BRIEF_LINES = range(8), 3
_MAX_LABEL_CHARACTERS = 64
_CHANGES = {
    "on-time": "the late rank on time",
    "prepare-first": "input prepared before the receive",
    "prefetch": "batches ready",
    "resident": "data kept on the GPU",
    "fast-link": "a fast link",
    "no-sync": "no synchronisation",
    "graph": "launches captured in a graph",
    "tune": "slow kernels near their floor",
    "fuse": "small kernels fused",
    "kernels-2x": "all kernels twice as fast",
}


def document(result: TraceDiagnosis, timeline: TimelineView | None = None) -> Document:
    body = [
        *([InteractiveTimeline(timeline)] if timeline else []),
        *(_difference(result.diff) if result.diff else []),
        _what_ifs(result),
        _steps(result),
        _idle(result),
        _ranks(result),
        _kernels(result.critical_kernels or result.top_kernels),
        *map(_layer, result.layers),
        _small_kernels(result),
    ]
    return verdict.document(result, _subject(result), "the time", body)


def _subject(result: TraceDiagnosis) -> str:
    more = f" and {len(result.files) - 1} more" * (len(result.files) > 1)
    device = f" on {result.device}" if result.device else ""
    work = f"{result.kernels:,} kernels, GPU busy for {duration(result.gpu_busy_us / 1e6)}"
    work = work if result.gpu_busy_us else "no work on a GPU"
    return f"{result.files[0] if result.files else 'No file'}{more}{device}: {work}"


def _label(name: str) -> str:
    label = label_of(name)
    return (
        label if len(label) <= _MAX_LABEL_CHARACTERS else f"{label[: _MAX_LABEL_CHARACTERS - 3]}..."
    )


def _us(microseconds: float) -> str:
    return duration(microseconds / 1e6)


def _what_ifs(result: TraceDiagnosis) -> Section:
    rows = [
        (" + ".join(_CHANGES.get(name, name) for name in each.changes), f"{each.speedup:.2f}x")
        for each in result.what_if
    ]
    return Section("What if", [Table(("Change", "Speedup"), rows)])


def _steps(result: TraceDiagnosis) -> Section:
    rows = [
        (
            p.phase,
            str(p.count),
            _us(p.step_ms * 1e3),
            _us(p.gpu_busy_ms * 1e3),
            f"{p.operations:,}",
            str(p.in_graphs),
        )
        for p in result.phases
    ]
    headings = ("Phase", "Steps", "Median", "GPU busy", "Operations", "As a graph")
    return Section(f"Steps as traced, from {result.steps_from}", [Table(headings, rows)])


def _idle(result: TraceDiagnosis) -> Section:
    total_s = sum(idle.seconds for idle in result.idle)
    rows = [
        (idle.reason, duration(idle.seconds), f"{idle.gaps:,}")
        for idle in result.idle
        if idle.seconds >= verdict.MIN_SHARE * total_s
    ]
    lines = [
        f"At {duration(gap.start_s)}{f' on rank {gap.rank}' * (len(result.ranks) > 1)}, "
        f"{duration(gap.seconds)} of {gap.reason} before {_label(gap.before)}"
        + (f"; the host was in {gap.host}." if gap.host else ".")
        for gap in result.longest_gaps
    ]
    table = Table(("Reason", "Time", "Gaps"), rows)
    return Section("Why the GPU was idle, as traced", [table, *_ranked(lines)])


def _ranks(result: TraceDiagnosis) -> Section:
    rows = [
        (
            str(r.rank),
            f"{r.exchanges:,}",
            *map(duration, (r.waiting_s, r.moving_s, r.unsplit_s)),
            f"{r.came_last:,}",
        )
        for r in sorted(result.ranks, key=lambda rank: -rank.came_last)
    ]
    headings = ("Rank", "Count", "Waiting", "Transfer", "Not split", "Arrived last")
    return Section("Collectives and messages", [Table(headings, rows, brief_rows=_BRIEF_ROWS)])


def _kernels(kernels: Sequence[KernelLine]) -> Section:
    def distance(kernel: KernelLine) -> str:
        if not kernel.floor_us:
            return "-"
        mark = "" if kernel.floor_from == "counters" else "~"
        return f"{mark}{kernel.total_us / kernel.floor_us:.1f}x"

    rows = [
        (
            _label(k.name),
            _us(k.critical_us),
            _us(k.total_us),
            f"{k.count:,}",
            "x".join(map(str, k.tile)) or "-",
            " ".join(k.types) or "-",
            distance(k),
        )
        for k in kernels
    ]
    sources = {k.floor_from: None for k in kernels if k.floor_from not in (None, "counters")}
    note = (
        f"~ The floor is an estimate from the {' or '.join(map(str, sources))}, not from counters."
    )
    headings = ("Kernel", "Critical", "Total", "Count", "Tile", "Types", "Over floor")
    bars = stacks([{"kernel time": kernel.total_us} for kernel in kernels])
    table = Table(headings, rows, bars, "Total time", brief_rows=_BRIEF_ROWS)
    return Section("Kernels, by time on the critical path", [table, Text(note if sources else "")])


def _layer(layer: Layer) -> Section:
    title = f"The layers of a {layer.phase.removesuffix('step') or 'usual'} step"
    line = (
        f"{layer.count} layers of {sum(k.per_layer for k in layer.kernels)} operations and "
        f"{_us(layer.layer_us)} each, and {_us(layer.other_us)} outside them."
    )
    rows = [(_label(k.name), str(k.per_layer), _us(k.mean_us)) for k in layer.kernels]
    table = Table(("Kernel", "In a layer", "Mean"), rows, detail=Detail.FULL)
    return Section(title, [table, Text(line)])


def _small_kernels(result: TraceDiagnosis) -> Section:
    lines = [
        f"{run.length} kernels in {_us(run.mean_us)}, {counted(run.count, 'time')}: "
        + ", ".join(name[:_MAX_LABEL_CHARACTERS] for name in run.kernels)
        for run in result.fusable_runs
    ]
    return Section("Runs of small kernels", _ranked(lines))


def _ranked(lines: Sequence[str]) -> list[Text]:
    return [Text(line, detail=detail_of(index, _BRIEF_LINES)) for index, line in enumerate(lines)]


def _difference(difference: Difference) -> list[Section]:
    def table(first: str, shifts: Sequence[Shift]) -> Table:
        rows = [(_label(s.name), _us(s.before_us), _us(s.after_us)) for s in shifts]
        return Table((first, "Before", "Now"), rows, brief_rows=_BRIEF_ROWS)

    lines = [
        f"{word}: {', '.join(causes)}."
        for word, causes in (("Gone", difference.causes_gone), ("New", difference.causes_new))
        if causes
    ]
    if difference.speedup:
        traced = f"{difference.traced_speedup:.2f}x as traced"
        lines.insert(0, f"A step is now {difference.speedup:.2f}x as fast ({traced}).")
    title = f"Against {', '.join(difference.files[:2])}: a step's critical path"
    return [
        Section(title, [table("State", difference.states), *map(Text, lines)]),
        Section(
            "The kernels that changed most, for each step", [table("Kernel", difference.kernels)]
        ),
    ]
