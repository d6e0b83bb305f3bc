"""What every diagnosis has: its findings, its time budget, and what was ruled out or not seen."""

from collections.abc import Sequence

from stallscope.diagnosis.findings import about
from stallscope.diagnosis.results import Diagnosis, Finding, Measurement
from stallscope.diagnosis.trace.results import TraceDiagnosis, TraceFinding
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.report.bars import stacks
from stallscope.report.document import (
    Block,
    Detail,
    Document,
    FindingCard,
    Items,
    Section,
    StackedBar,
    Table,
    Text,
)
from stallscope.report.results.latency import slo_sentence
from stallscope.units import duration

# A smaller share gets no row, column or layer of its own.
MIN_SHARE = 0.005
# A second speedup is named if it is so many times the first.
_DIFFERENT = 1.15
_BAR_CHARACTERS = 30
# In a shorter budget, hundredths of a second would hide the small rows.
_SHORT_S = 2.0


def document(
    result: Diagnosis | TraceDiagnosis, subject: str, basis: str, body: Sequence[Block]
) -> Document:
    """`basis` names the time that shares are of."""
    ruled_out = Section("Ruled out", [Items([(one.cause, one.reason) for one in result.ruled_out])])
    above = notices(result) if isinstance(result, Diagnosis) else []
    budget = Section("Where the time went", _budget(result, basis), Detail.SUMMARY)
    if isinstance(result, TraceDiagnosis):
        budget = Section("The critical path", budget.blocks)
    return Document(
        subject=subject,
        headline=result.verdict,
        findings=[*above, _what_to_fix(result, basis)],
        budget=[budget],
        body=[*body, ruled_out, not_seen(result.not_seen)],
        warnings=result.warnings,
        run=result.run,
    )


def not_seen(signals: Sequence[str]) -> Section:
    return Section("Not seen", [Items([("", signal) for signal in signals])])


def notices(result: Measurement) -> list[Block]:
    return [
        Text(f"Error: {result.error}." if result.error else "", "warning"),
        Text(slo_sentence(result.slo) if result.slo else "", "strong"),
    ]


def _what_to_fix(result: Diagnosis | TraceDiagnosis, basis: str) -> Section:
    findings: Sequence[Finding | TraceFinding] = result.findings
    blocks: list[Block] = [_card(rank, one, basis) for rank, one in enumerate(findings, 1)]
    if not findings:
        blocks.append(Text("No known cause was found.", detail=Detail.SUMMARY))
        blocks += [_floor(result)] if isinstance(result, Diagnosis) and result.budget else []
    if result.limit:
        blocks.append(Text(f"Limit: {result.limit.kind}; {result.limit.evidence}."))
    return Section("What to fix", blocks, Detail.SUMMARY)


def _floor(result: Diagnosis) -> Text:
    if floor := result.floor:
        whose = f" on {result.detailed_replica}" * (len(result.replicas) > 1)
        return Text(
            f"Floor: a decode step{whose} takes {duration(floor.step_ms / 1000)}, "
            f"{floor.step_ms / floor.floor_ms:.1f}x the {duration(floor.floor_ms / 1000)} that "
            "this model needs at the device's peak rates."
        )
    is_watched = isinstance(result, WatchDiagnosis)
    if is_watched and not result.stages:  # A job, which has no decode step.
        return Text("")
    if not (is_watched or result.url):
        how = "it needs a GPU server's log from its start, and the device's name (--device)"
    elif is_watched or not (result.host_memory or result.limit):
        how = "`stallscope diagnose` on the engine's host measures the distance from it"
    else:
        how = "`stallscope roofline MODEL` gives it from the model's files, to set beside TPOT"
    return Text(f"Floor: not known; {how}.")


def _budget(result: Diagnosis | TraceDiagnosis, basis: str) -> list[Block]:
    if not (total_s := sum(line.seconds for line in result.budget)):
        return []
    lines = [line for line in result.budget if line.seconds >= MIN_SHARE * total_s]
    shares = {f"{line.phase}: {line.state}": line.seconds / total_s for line in lines}
    is_short = isinstance(result, TraceDiagnosis) or total_s < _SHORT_S
    time_heading, format_time = ("Time", duration) if is_short else ("Seconds", "{:,.2f}".format)
    table = Table(
        ("Phase", "State", time_heading, "Share"),
        [(n.phase, n.state, format_time(n.seconds), f"{n.seconds / total_s:.0%}") for n in lines],
        stacks([{f"{line.phase}: {line.state}": line.seconds} for line in lines]),
        bar_legend=False,
        bar_characters=_BAR_CHARACTERS * max(shares.values(), default=0),
        text_columns=2,
    )
    errors = []
    if result.unexplained_share is not None:
        errors.append(f"Unexplained: {result.unexplained_share:.0%}.")
    if result.replay_error is not None:
        errors.append(f"Replay error: {result.replay_error:.1%}.")
    return [
        StackedBar(stacks([shares])[0]),
        table,
        Text(f"Of {basis}, without rows under {MIN_SHARE:.1%}.", "quiet", detail=Detail.SUMMARY),
        Text("   ".join(errors)),
    ]


def _card(rank: int, finding: Finding | TraceFinding, basis: str) -> FindingCard:
    evidence = [finding.evidence]
    named = finding.culprit is None or finding.culprit in finding.evidence + finding.advice
    if isinstance(finding, Finding) and not named:
        evidence.append(f"Culprit: {finding.culprit}.")
    return FindingCard(
        rank=rank,
        cause=finding.cause,
        cost=_cost(finding, basis),
        evidence=evidence,
        advice=finding.advice,
        gain=_gain(finding),
        assumptions=finding.assumptions,
        about=about(finding.cause),
    )


def _cost(finding: Finding | TraceFinding, basis: str) -> str:
    cost = f"{finding.lost_share:.0%} of {basis}"
    if isinstance(finding, Finding):
        return ", ".join(filter(None, (cost, finding.where)))
    if finding.lost_share < (1 - 1 / finding.predicted_speedup) / 4:
        return "its time is counted under another finding"
    return cost


def _gain(finding: Finding | TraceFinding) -> str:
    speedup = finding.predicted_speedup
    bounds = f"{finding.predicted_speedup_low:.2f} to {finding.predicted_speedup_high:.2f}"
    source = finding.gain_source.value
    if isinstance(finding, Finding) and finding.measured_speedup:
        source += f" {finding.measured_speedup:.2f}x"
    text = f"Predicted: {speedup:.2f}x as fast ({bounds}; {source})"
    if isinstance(finding, Finding) and finding.predicted_ttft_speedup > _DIFFERENT * speedup:
        text += f", the first token {finding.predicted_ttft_speedup:.1f}x"
    if finding.speedup_after_other_fixes > _DIFFERENT * max(speedup, 1):
        text += f"; {finding.speedup_after_other_fixes:.2f}x once the other findings are fixed"
    return text + "."
