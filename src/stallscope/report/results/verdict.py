"""What every diagnosis has: its findings, its time budget, and what was ruled out or not seen."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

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
    off_screen,
)
from stallscope.report.results import next_steps
from stallscope.report.results.latency import slo_sentence
from stallscope.run.experiment import Change
from stallscope.units import duration

# A smaller share gets no row, column or layer of its own.
MIN_SHARE = 0.005
# A second speedup is named if it is so many times the first.
_DIFFERENT = 1.15
_BAR_CHARACTERS = 30
_BRIEF_STATES = 4
# In a shorter budget, hundredths of a second would hide the small rows.
_SHORT_S = 2.0


def document(
    result: Diagnosis | TraceDiagnosis, subject: str, basis: str, body: Sequence[Block]
) -> Document:
    """`basis` names the time that shares are of."""
    reasons = Items([(one.cause, one.reason) for one in result.ruled_out])
    ruled_out = Section("Ruled out", [reasons], detail=Detail.SUMMARY)
    # With no finding, what was not seen is where the cause may be.
    unseen = [not_seen(result.not_seen)]
    above = notices(result) if isinstance(result, Diagnosis) else []
    budget = Section("Where the time went", _budget(result, basis), Detail.SUMMARY)
    if isinstance(result, TraceDiagnosis):
        budget = replace(budget, title="The critical path")
    return Document(
        subject=subject,
        headline=result.verdict,
        findings=[*above, _what_to_fix(result, basis)],
        budget=[budget],
        body=[*body, ruled_out, *(off_screen(unseen) if result.findings else unseen)],
        warnings=result.warnings,
        next_steps=next_steps.sections(result),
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
    changes = {one.cause: one.changes for one in getattr(result, "remedies", ())}
    blocks: list[Block] = [
        _card(rank, one, basis, changes.get(one.cause, ())) for rank, one in enumerate(findings, 1)
    ]
    if not findings:
        blocks.append(Text("No known cause was found.", detail=Detail.SUMMARY))
        blocks += [_floor(result)] if isinstance(result, Diagnosis) and result.budget else []
    if result.limit:
        # The estimate repeats the floor, and adds how it was worked out.
        seen, lead, estimate = f"{result.limit.evidence}.".partition(" Estimated from")
        blocks.append(Text(f"Limit: {result.limit.kind}; {seen}", rest=lead + estimate))
    return Section("What to fix", blocks, Detail.SUMMARY)


def _floor(result: Diagnosis) -> Text:
    if floor := result.floor:
        whose = f" on {result.detailed_replica}" * (len(result.replicas) > 1)
        return Text(
            f"Floor: a decode step{whose} takes {duration(floor.step_ms / 1000)}, "
            f"{floor.step_ms / floor.floor_ms:.1f}x the {duration(floor.floor_ms / 1000)} that "
            "it would take at the device's peak."
        )
    is_watched = isinstance(result, WatchDiagnosis)
    # Neither a job nor a load of embeddings has a decode step.
    if (is_watched or result.url) and not any(stage.output_tokens for stage in result.stages):
        return Text("")
    if not (is_watched or result.url):
        how = "it needs a GPU server's log from its start, and the device's name (--device)"
    elif is_watched or not (result.host_memory or result.limit):
        how = "`stallscope diagnose` on the engine's host measures the distance from it"
    elif not any(stage.tpot_ms.count for stage in result.stages):
        how = "steps are timed only in streamed answers of several tokens"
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
        detail=Detail.SUMMARY,
    )
    errors = []
    if result.unexplained_share is not None:
        errors.append(f"Unexplained: {result.unexplained_share:.0%}.")
    if result.replay_error is not None:
        errors.append(f"Replay error: {result.replay_error:.1%}.")
    phases, states = defaultdict[str, float](float), defaultdict[str, float](float)
    for line in result.budget:
        phases[line.phase] += line.seconds / total_s
        # The engine computes for others then, which is no work on this request.
        is_queued = (line.phase, line.state) == ("queue", "computing")
        states["queued" if is_queued else line.state] += line.seconds / total_s
    by_phase = ", ".join(f"{name} {s:.0%}" for name, s in phases.items() if s >= MIN_SHARE)
    in_short = " ".join([f"Where the time went: {by_phase}.", *errors[:1]])
    is_unexplained = (result.unexplained_share or 0) >= MIN_SHARE
    return [
        Text(in_short, essential=is_unexplained, until=Detail.BRIEF),
        _largest_states(states),
        StackedBar(stacks([shares])[0]),
        table,
        Text(f"Of {basis}, without rows under {MIN_SHARE:.1%}.", "quiet", detail=Detail.SUMMARY),
        Text("   ".join(errors), detail=Detail.SUMMARY),
    ]


def _largest_states(shares: dict[str, float]) -> Table:
    ranked = sorted(shares.items(), key=lambda state: -state[1])
    shown = [state for state in ranked if state[1] >= MIN_SHARE]
    if len(shown) > _BRIEF_STATES:
        rest = sum(share for _, share in ranked[_BRIEF_STATES - 1 :])
        shown[_BRIEF_STATES - 1 :] = [("the rest", rest)]
    return Table(
        ("State", "Share"),
        [(name, f"{share:.0%}") for name, share in shown],
        stacks([{name: share} for name, share in shown]),
        bar_characters=_BAR_CHARACTERS * max(share for _, share in shown),
        until=Detail.BRIEF,
    )


def _card(
    rank: int, finding: Finding | TraceFinding, basis: str, changes: Sequence[Change]
) -> FindingCard:
    evidence = [finding.evidence]
    named = finding.culprit is None or finding.culprit in finding.evidence + finding.advice
    if isinstance(finding, Finding) and not named:
        evidence.append(f"Culprit: {finding.culprit}.")
    return FindingCard(
        rank=rank,
        cause=finding.cause,
        cost=_cost(finding, basis),
        evidence=evidence,
        advice=finding.advice + _to_try(changes, finding.advice),
        gain=_gain(finding),
        assumptions=finding.assumptions,
        about=about(finding.cause),
    )


def _to_try(changes: Sequence[Change], advice: str) -> str:
    """The values that the advice does not name."""
    each = [shlex.join([*map("=".join, one.env.items()), *one.flags]) for one in changes]
    new = [f"`{words}`" for words in each if words not in advice]
    return f" Try {' or '.join(new)}." if new else ""


def _cost(finding: Finding | TraceFinding, basis: str) -> str:
    cost = f"{finding.lost_share:.0%} of {basis}"
    if isinstance(finding, Finding):
        return ", ".join(filter(None, (cost, finding.where)))
    if finding.lost_share < (1 - 1 / finding.predicted_speedup) / 4:
        return "its time is counted under another finding"
    return cost


def _gain(finding: Finding | TraceFinding) -> str:
    speedup = finding.predicted_speedup
    if (
        isinstance(finding, Finding)
        and finding.predicted_speedup_high == 1 == finding.predicted_ttft_speedup
    ):
        return "The requests that succeeded would be no faster."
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
