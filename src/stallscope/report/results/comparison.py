"""The document of `compare`, whose sections an experiment and a proof show too."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from stallscope.comparison.explanation.build import name_of
from stallscope.comparison.results import Comparison, Ratio, StageComparison, Verdict
from stallscope.comparison.sentences import percent
from stallscope.comparison.stacks import Stacks
from stallscope.report.bars import changes, intervals, spans
from stallscope.report.document import Detail, Document, FlameGraph, Section, Table, Text
from stallscope.report.flames import Flames
from stallscope.report.results import next_steps
from stallscope.report.results.latency import number
from stallscope.signals.spread import LEAST_SAMPLES
from stallscope.timeline.state import State

_NAMES = {
    "ttft_ms": "TTFT, ms",
    "tpot_ms": "TPOT, ms",
    "e2e_ms": "Request, ms",
    "output_tokens_per_s": "Tokens a second",
    "longest_gap_ms": "Longest gap, ms",
    "ttft_p99_ms": "TTFT p99, ms",
    "tpot_p99_ms": "TPOT p99, ms",
    "e2e_p99_ms": "Request p99, ms",
    "e2e_ms_per_token": "Request, ms a token",
    "running_ms_per_token": "Without the queue, ms a token",
    "step_ms": "Step, ms",
    "gpu_memory_bytes": "GPU memory, MiB",
    "host_memory_bytes": "Host memory, MiB",
    "kv_usage": "KV cache used, %",
}
_FACTORS = {"gpu_memory_bytes": 2**-20, "host_memory_bytes": 2**-20, "kv_usage": 100}
_VERDICTS = (Verdict.SLOWER, Verdict.FASTER, Verdict.INCONCLUSIVE, Verdict.SAME)
_MAX_MOVES = 6
_ENOUGH_FOR_P99 = math.ceil(LEAST_SAMPLES["p99"])


def document(comparison: Comparison) -> Document:
    sides = [
        f"{name}: {runs[0]}" + f" and {len(runs) - 1} more" * (len(runs) > 1)
        for name, runs in (("A", comparison.a), ("B", comparison.b))
    ]
    return Document(
        headline=comparison.summary,
        findings=[Text("; ".join(sides), "quiet")],
        body=sections(comparison, ("A", "B")),
        warnings=comparison.warnings,
        next_steps=next_steps.sections(comparison),
    )


def flame_graph(a: Sequence[Stacks], b: Sequence[Stacks]) -> Section | None:
    """If every run has stacks. They are no part of the result, so only the page shows them."""
    return Section("Python stacks", [FlameGraph(Flames(a, b))]) if all((*a, *b)) else None


def sections(comparison: Comparison, names: tuple[str, str], title: str = "") -> list[Section]:
    runs = len(comparison.a), len(comparison.b)
    every = [_stage(stage, names, title, runs, comparison.metric) for stage in comparison.stages]
    if len(every) > 1:
        every = [
            _stages(comparison, names, title),
            *(replace(one, detail=Detail.SUMMARY) for one in every),
        ]
    every += [_waterfall(comparison, names, title)] if comparison.explanation else []
    if moves := comparison.budget[:_MAX_MOVES]:
        rows = [
            (f"{m.phase} {m.state}", number(m.a_ms), number(m.b_ms), f"{m.b_ms - m.a_ms:+.1f}")
            for m in moves
        ]
        bars = changes([(move.state, move.b_ms - move.a_ms) for move in moves])
        unit = {"e2e_ms": "request", "step_ms": "step"}.get(comparison.explained_metric, "token")
        table = Table((f"Milliseconds of a {unit}", *names, "Change"), rows, bars)
        detail = Detail.FULL if comparison.explanation else Detail.BRIEF
        every.append(Section(f"{title}How the budget moved", [table], detail=detail))
    if comparison.differences:
        differing = [(d.name, d.a, d.b, "intended" * d.intended) for d in comparison.differences]
        table = Table(("Condition", *names, ""), sorted(differing, key=lambda row: row[-1]))
        every.append(Section(f"{title}What differs", [table]))
    return every


def _waterfall(comparison: Comparison, names: tuple[str, str], title: str) -> Section:
    """From A's mean request to B's."""
    terms = comparison.explanation
    change_ms = (terms[0].b_ms - terms[0].a_ms) / terms[0].share
    a_ms = sum(move.a_ms for move in comparison.budget)
    shares = [*(term.share for term in terms), comparison.unexplained_share]
    ends_ms = list(accumulate((share * change_ms for share in shares), initial=a_ms))
    labels = [
        *((name_of(t), t.difference or "", t.cause or "") for t in terms),
        ("the rest", "", ""),
    ]
    rows = [
        (names[0], "", "", number(a_ms), ""),
        *(
            (*label, f"{s * change_ms:+,.1f}", f"{s:.0%}")
            for label, s in zip(labels, shares, strict=True)
        ),
        (names[1], "", "", number(ends_ms[-1]), ""),
    ]
    whole, moved = State.COMPUTING.value, State.SLOW_STEPS.value
    steps = [(moved, *span) for span in pairwise(ends_ms)]
    table = Table(
        ("Term", "Difference", "Cause", "ms", "Share"),
        rows,
        spans([(whole, 0.0, a_ms), *steps, (whole, 0.0, ends_ms[-1])]),
        bar_legend=False,
        text_columns=3,
        brief_rows=[1, len(rows) - 2, *range(2, min(len(terms), _MAX_MOVES) + 1), 0, len(rows) - 1],
    )
    return Section(f"{title}Where the change is", [table])


def _stages(comparison: Comparison, names: tuple[str, str], title: str) -> Section:
    """A screen has a row for each stage, and drops those without a clear change first."""
    stages, metric = comparison.stages, comparison.metric
    failing = any(any(stage.failed) for stage in stages)
    rows = [
        (
            stage.load,
            stage.verdict,
            *(_row(metric, stage.metrics[metric])[1:] if metric in stage.metrics else ["-"] * 4),
            *[" / ".join(map(percent, stage.failed))] * failing,
        )
        for stage in stages
    ]
    order = sorted(
        range(len(stages)),
        key=lambda n: (not any(stages[n].failed), _VERDICTS.index(stages[n].verdict)),
    )
    headings = ("Load", "Verdict", *names, "Ratio", "Interval", *["Failed"] * failing)
    table = Table(headings, rows, text_columns=2, brief_rows=order)
    return Section(f"{title}{_NAMES[metric]}", [table], until=Detail.BRIEF)


def _stage(
    stage: StageComparison, names: tuple[str, str], title: str, runs: tuple[int, int], metric: str
) -> Section:
    failed = [("Failed", *map(percent, stage.failed), "", "")] * any(stage.failed)
    rows = [*failed, *(_row(name, ratio) for name, ratio in stage.metrics.items())]
    if shares := stage.within_slo:
        rows.append(("Within the SLO", f"{shares[0]:.0%}", f"{shares[1]:.0%}", "", ""))
    note = f"{stage.requests[0]:,} and {stage.requests[1]:,} requests"
    note = f"The figures are only of those that succeeded: {note}" if failed else note
    note += f", in {runs[0]} and {runs[1]} runs." if max(runs) > 1 else "."
    per_run = min(count / each for count, each in zip(stage.requests, runs, strict=True))
    if per_run < _ENOUGH_FOR_P99 and any("p99" in name for name in stage.metrics):
        note += " With so few, a p99 is little more than a run's largest value."
    ratios = [(each.ratio, each.low, each.high) for each in stage.metrics.values()]
    bars = intervals([*[None] * len(failed), *ratios])
    first = ("Failed", _NAMES[metric], "Within the SLO")
    order = sorted(range(len(rows)), key=lambda n: rows[n][0] not in first)
    headings = ("", *names, "Ratio", "Interval")
    table = Table(headings, rows, bars, "Lower, the same, higher", brief_rows=order)
    verdict = (
        f"{stage.verdict}, since not all requests succeeded" if stage.withheld else stage.verdict
    )
    return Section(f"{title}At {stage.load}: {verdict}", [table, Text(note * any(stage.requests))])


def _row(name: str, ratio: Ratio) -> tuple[str, ...]:
    factor = _FACTORS.get(name, 1)
    bounds = f"{ratio.low:.3f} to {ratio.high:.3f}" if ratio.low and ratio.high else "-"
    values = number(ratio.a * factor), number(ratio.b * factor)
    return (_NAMES[name], *values, f"{ratio.ratio:.3f}", bounds)
