"""The document of `diagnose --prove`: its result and its command, and then how it came to them."""

from dataclasses import replace

from stallscope.comparison.experiment_results import Proof, ProvedDiagnosis
from stallscope.comparison.results import Comparison, Verdict
from stallscope.comparison.sentences import times
from stallscope.diagnosis.overview.build import Overview
from stallscope.report.document import (
    Block,
    Detail,
    Document,
    FindingCard,
    Items,
    Section,
    Table,
    Text,
    off_screen,
    walk,
)
from stallscope.report.results import comparison, load
from stallscope.units import counted, duration

_ENDINGS = {
    "nothing-left": "Nothing is left that a setting would fix.",
    "out-of-time": "The time budget ended before all was tried; see --time-budget.",
    "interrupted": "It was interrupted before all was tried.",
    "unfinished": "It has not finished: it is still running, or was killed.",
    "not-stored": "proof.json is missing: this is judged from the trials, and may not be all.",
}


def document(result: ProvedDiagnosis, overview: Overview | None) -> Document:
    proof, before = result.proof, load.document(result, overview)
    if not proof.comparison:
        opening = "No change was kept." if proof.steps else "No change was tried."
        findings = [*before.findings, _tried(proof), _command(proof)]
        return replace(before, headline=f"{opening} {before.headline}", findings=findings)
    after = load.document(proof.after)
    later = [f"After the changes: {one}" for one in after.warnings if one not in before.warnings]
    earlier = replace(before, subject="", warnings=(), next_steps=(), run=None)
    return replace(
        before,
        headline=_headline(proof, proof.comparison),
        findings=[_command(proof), _tried(proof), _now(after)],
        budget=[
            replace(one, title="Where the time goes now", detail=Detail.SUMMARY)
            for one in after.budget
            if isinstance(one, Section)
        ],
        body=[
            *comparison.sections(proof.comparison, ("Before", "After")),
            *off_screen([Section("Before the changes", [earlier])]),
        ],
        warnings=[*before.warnings, *later],
    )


def _headline(proof: Proof, found: Comparison) -> str:
    changes = counted(sum(step.kept for step in proof.steps), "change")
    ratio = found.metrics.get("e2e_ms")
    if not ratio or any(side.any for side in found.failures):
        return f"Before (A) and after {changes} (B): {found.summary}"
    bounds = f" ({1 / ratio.high:.2f} to {1 / ratio.low:.2f})" if ratio.low and ratio.high else ""
    now, then = duration(ratio.b / 1000), duration(ratio.a / 1000)
    means = f", over {len(found.stages)} loads" * (len(found.stages) > 1)
    doubt = "" if found.verdict is Verdict.FASTER else " A gain in request time is not proved."
    gain = f"{1 / ratio.ratio:.2f}x as fast{bounds}"
    return f"After {changes}, requests take {now} instead of {then}{means}: {gain}.{doubt}"


def _command(proof: Proof) -> Section:
    if proof.command:
        title = "The command to use" if proof.comparison else "The command stays"
        return Section(title, [Text(proof.command, "command", private=True)])
    kept = [Text(step.change, "command", private=True) for step in proof.steps if step.kept]
    lead = Text("Only proof.json held the whole command. Change yours so:", essential=True)
    return Section("The command to use", [lead, *kept] if kept else [])


def _tried(proof: Proof) -> Section:
    rows = [
        (
            step.change,
            step.cause,
            f"{step.predicted_speedup:.2f}x" + f" in {step.metric}" * (step.metric != "e2e_ms"),
            times(step.measured) if step.measured else "-",
            "yes" if step.kept else "no",
        )
        for step in proof.steps
    ]
    kept_first = sorted(range(len(rows)), key=lambda row: not proof.steps[row].kept)
    headings = ("Change", "For", "Predicted", "Measured", "Kept")
    table = Table(headings, rows, text_columns=2, brief_rows=kept_first)
    reasons = [(step.change, f"{step.reason}.") for step in proof.steps if step.reason != "faster"]
    ending = Text(
        _ENDINGS.get(proof.ending, proof.ending), essential=proof.ending != "nothing-left"
    )
    return Section("What was tried", [table, Items(reasons), ending])


def _now(after: Document) -> Section:
    """Without cards, whose worst moments would be those of the timeline before the changes."""
    blocks: list[Block] = [Text(after.headline)]
    for block in (block for part in after.findings for block in walk(part)):
        if isinstance(block, FindingCard):
            blocks.append(Text(f"{block.name}, {block.cost}. {block.advice}"))
        elif isinstance(block, Text) and block.detail is Detail.BRIEF:
            blocks.append(block)
    return Section("The diagnosis now", blocks)
