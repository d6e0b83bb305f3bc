"""What any diagnosis of several replicas says of how they differ, and of those that were lost."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from stallscope.causes import slow_replica
from stallscope.causes.base.registry import CAUSES, detect_all
from stallscope.diagnosis.replicas import ReplicaResult
from stallscope.diagnosis.results import Diagnosis, Finding
from stallscope.diagnosis.verdict import Assessment
from stallscope.timeline.replicas.differences import Difference
from stallscope.timeline.state import OF_A_RANK
from stallscope.units import duration

_Result = TypeVar("_Result", bound=Diagnosis)
_SLOW = slow_replica.CAUSE.id
_MOST_NAMED = 5


def with_remarks(result: _Result, differences: Mapping[str, Difference]) -> _Result:
    """`differences` is empty for the engines of one server."""
    rows = result.replicas
    findings = [_with_difference(one, rows, differences) for one in result.findings]
    said = {new.replica for new, old in zip(findings, result.findings, strict=True) if new != old}
    odd = [name for name, own in differences.items() if own.model]
    other_model = [_without_loss(odd, differences[odd[0]])] if odd else []
    slow = [row.name for row in rows if differences and _slowed_alone(row, rows)]

    def described(row: ReplicaResult) -> ReplicaResult:
        causes = [*row.causes, *[_SLOW] * (row.name in slow)]
        causes += [one.cause for one in other_model if row.name in odd]
        settings = differences.get(row.name, Difference()).settings
        return replace(row, causes=tuple(dict.fromkeys(causes)), differences=settings)

    lost = [row.name for row in rows if row.lost]
    verdict = [f"{listed(odd)} serves a different model than the rest."] * bool(odd)
    verdict += [
        result.verdict,
        *[f"Found on {listed(slow)}: {_SLOW}, with its own cause."] * bool(slow),
    ]
    verdict += [*[f"Not read: {listed(lost)}."] * bool(lost), *_roles(rows)]
    doubtful = result.assessment is Assessment.HEALTHY and (odd or lost)
    return replace(
        result,
        verdict=" ".join(verdict),
        assessment=Assessment.UNKNOWN if doubtful else result.assessment,
        findings=(*findings, *other_model),
        replicas=tuple(map(described, rows)),
        warnings=(*result.warnings, *_warnings(rows, differences, said)),
    )


def listed(names: list[str] | tuple[str, ...]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def _is_rare(cause: str, rows: tuple[ReplicaResult, ...]) -> bool:
    return 2 * sum(cause in row.causes for row in rows) <= sum(not row.lost for row in rows)


def _slowed_alone(row: ReplicaResult, rows: tuple[ReplicaResult, ...]) -> bool:
    own = (c for c in row.causes if c in CAUSES and OF_A_RANK.intersection(CAUSES[c].states))
    return _SLOW not in row.causes and any(_is_rare(cause, rows) for cause in own)


def _with_difference(
    finding: Finding, rows: tuple[ReplicaResult, ...], differences: Mapping[str, Difference]
) -> Finding:
    """Of two replicas either may be the one that was changed, so both sides are said."""
    own = differences.get(finding.replica or "", Difference())
    if finding.culprit or not (finding.replica and _is_rare(finding.cause, rows)):
        return finding
    if own.model and finding.cause == _SLOW:
        return replace(
            finding, evidence=f"{finding.evidence} It serves another model.", culprit="its model"
        )
    if own.settings:
        evidence = f"{finding.evidence} It differs from the others in {listed(own.settings)}."
        culprit = listed(own.settings) if finding.cause == _SLOW else None
        return replace(finding, evidence=evidence, culprit=culprit)
    others = [(name, one) for name, one in differences.items() if one.settings]
    if len(differences) == 2 and others:
        name, other = others[0]
        return replace(finding, evidence=f"{finding.evidence} {name} has {listed(other.settings)}.")
    return finding


def _without_loss(odd: list[str], first: Difference) -> Finding:
    (found,) = detect_all(first)
    gains = ("predicted_speedup", "predicted_speedup_low", "predicted_speedup_high")
    return Finding(
        cause=found.cause,
        evidence=found.evidence + f" These differ too: {listed(odd[1:])}." * (len(odd) > 1),
        advice=found.advice,
        replica=odd[0],
        lost_share=0.0,
        lost_seconds=0.0,
        predicted_ttft_speedup=1.0,
        speedup_after_other_fixes=1.0,
        **dict.fromkeys(gains, 1.0),  # type: ignore[arg-type]
    )


def _roles(rows: tuple[ReplicaResult, ...]) -> Iterator[str]:
    prefill, decode = ([r.name for r in rows if r.role == role] for role in ("prefill", "decode"))
    if prefill and decode:
        yield f"Prefill runs on {listed(prefill)}, and decode on {listed(decode)}."
        if times_ms := [row.kv_transfer_ms for row in rows if row.kv_transfer_ms is not None]:
            yield f"A request takes up to {duration(max(times_ms) / 1000)} between them on average."


def _warnings(
    rows: tuple[ReplicaResult, ...], differences: Mapping[str, Difference], said: set[str | None]
) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for name, own in differences.items():
        if own.kind:
            alike.setdefault(f"serves {own.kind}, which the URL lists too", []).append(name)
        if own.settings and name not in said:
            alike.setdefault(f"differs from the others in {listed(own.settings)}", []).append(name)
    for row in rows:
        if row.lost:
            alike.setdefault(f"could not be read: {row.lost}", []).append(row.name)
    yield from (f"{listed(names)} {what}." for what, names in alike.items())
