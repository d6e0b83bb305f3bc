"""Decides which accounts are findings, and orders them by what their fixes would save."""

from collections.abc import Callable
from dataclasses import dataclass

from stallscope.diagnosis.findings import RuledOut
from stallscope.diagnosis.rank import NOTICEABLE_SHARE
from stallscope.diagnosis.results import Finding
from stallscope.diagnosis.watch.totals import Account, Ledger
from stallscope.timeline.sources.gauges import Basis

QUEUES = ("queueing", "kv-preemption")
CROWDINGS = (*QUEUES, "prefill-interference")
_MOST_SPEEDUP = 1000


@dataclass(frozen=True)
class Ranking:
    findings: tuple[Finding, ...] = ()
    ruled_out: tuple[RuledOut, ...] = ()
    joint_speedup: float = 1.0


def rank_accounts(ledger: Ledger, basis: Basis, date: Callable[[float], str]) -> Ranking:
    findings, ruled_out = [], []
    for cause, account in ledger.accounts.items():
        share = account.lost_s / ledger.total_s
        if share < NOTICEABLE_SHARE:
            if reason := _alibi(ledger, cause, f"it took {share:.0%} of {basis}"):
                ruled_out.append(RuledOut(cause, reason))
        elif cause in QUEUES and _is_symptom(ledger, account):
            reason = "a symptom of the slowed engine; the replay at full speed has next to none"
            ruled_out.append(RuledOut(cause, reason))
        else:
            when = f"At its worst, from {date(account.worst_at_s)}: " * (ledger.segments > 1)
            findings.append(_finding(ledger, cause, when))
    findings.sort(key=lambda finding: -finding.predicted_speedup)
    return Ranking(tuple(findings), tuple(ruled_out), _joint_speedup(ledger, findings))


def _alibi(ledger: Ledger, cause: str, cost: str) -> str | None:
    """Prompts that slow every step leave no stall to see, so they are never ruled out."""
    if cause == "prefill-interference":
        return None
    return (ledger.segments == 1 and ledger.accounts[cause].alibi) or cost


def _is_symptom(ledger: Ledger, account: Account) -> bool:
    left = account.left_s / max(ledger.undisturbed_s, 1e-9)
    return left < NOTICEABLE_SHARE and account.left_s < account.lost_s / 2


def _finding(ledger: Ledger, cause: str, when: str) -> Finding:
    account, total_s = ledger.accounts[cause], ledger.total_s
    speedup = _speedup(total_s, account.saved_s)
    # The undisturbed time still holds what the requests cost each other.
    others_fixed_s = ledger.undisturbed_s + account.last_saved_s * (cause not in CROWDINGS)
    return Finding(
        cause=cause,
        lost_share=account.lost_s / total_s,
        lost_seconds=account.lost_s,
        evidence=when + account.evidence,
        advice=account.advice,
        predicted_speedup=speedup,
        predicted_speedup_low=min(_speedup(total_s, account.least_saved_s), speedup),
        predicted_speedup_high=max(_speedup(total_s, account.most_saved_s), speedup),
        # First tokens are not seen, so nothing more is claimed for them.
        predicted_ttft_speedup=speedup,
        speedup_after_other_fixes=_speedup(others_fixed_s, account.last_saved_s),
        culprit=account.culprit,
    )


def _joint_speedup(ledger: Ledger, findings: list[Finding]) -> float:
    if len(findings) < 2:
        return findings[0].predicted_speedup if findings else 1.0
    crowding_s = sum(
        ledger.accounts[f.cause].last_saved_s for f in findings if f.cause in CROWDINGS
    )
    return _speedup(ledger.total_s, ledger.total_s - ledger.undisturbed_s + crowding_s)


def _speedup(total_s: float, saved_s: float) -> float:
    return max(total_s / max(total_s - saved_s, total_s / _MOST_SPEEDUP, 1e-9), 1.0)
