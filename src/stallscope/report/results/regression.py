"""The documents of `bisect` and `gate`."""

from stallscope.comparison.explanation.build import name_of
from stallscope.comparison.regression_results import Bisection, Gate
from stallscope.report.bars import intervals
from stallscope.report.document import Detail, Document, Section, Table, Text
from stallscope.report.results import next_steps
from stallscope.report.results.latency import number
from stallscope.units import counted


def bisect_document(result: Bisection) -> Document:
    rows = [
        (
            ", ".join(one.changes) or "nothing",
            str(one.starts),
            f"{one.ratio:.2f}" if one.ratio else "failed",
        )
        for one in result.tried
    ]
    bars = intervals([(one.ratio, None, None) if one.ratio else None for one in result.tried])
    errors = [Text(one.error, "quiet", detail=Detail.FULL) for one in result.tried if one.error]
    terms = [(name_of(term), f"{term.share:.0%}") for term in result.explanation]
    body = [
        Section(
            f"{counted(result.starts, 'start')}",
            [Table(("Changed", "Starts", f"{result.metric} over the good"), rows, bars), *errors],
        ),
        Section("Where the change is", [Table(("Term", "Share"), terms, brief_rows=range(3))]),
    ]
    mended = (
        [Section("Next, start the server with this command:", [Text(result.mended, "command")])]
        if result.mended
        else []
    )
    return Document(
        headline=result.summary,
        body=body,
        warnings=result.warnings,
        next_steps=mended,
        run=result.run,
    )


def gate_document(result: Gate) -> Document:
    taken = f"{counted(result.pairs, 'pair')} of blocks in {result.seconds:.0f} s"
    if ratio := result.ratio:
        taken += f"; {result.metric} {number(ratio.a)} on A, and {number(ratio.b)} on B"
    return Document(
        headline=result.summary,
        body=[Text(f"{taken}.")],
        warnings=result.warnings,
        next_steps=next_steps.sections(result),
    )
