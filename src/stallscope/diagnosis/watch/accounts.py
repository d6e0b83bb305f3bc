"""Adds a segment's losses and savings to the account of each cause."""

from collections.abc import Collection, Mapping

from stallscope.causes.host.scene import Charge
from stallscope.diagnosis.watch.suspects import Crowding
from stallscope.diagnosis.watch.totals import Account, Ledger
from stallscope.timeline.sources.gauges import Stretch
from stallscope.timeline.state import Activity
from stallscope.whatif.gains import Gain
from stallscope.whatif.totals import Outcome, WhatIf

# Gauges are read twice a second, and it is not known how the clients would react.
_MODEL_ERROR = 1.2


def post_accounts(
    ledger: Ledger,
    stretch: Stretch,
    charges: list[Charge],
    crowded: list[Crowding],
    at_s: float,
    engine: str,
    backlogs: Mapping[str, int],
) -> None:
    """`backlogs` are those that the segment before left. `engine` is empty for the only one."""
    what_if = WhatIf(stretch)

    def without(name: str, activities: Collection[Activity]) -> Outcome:
        outcome = what_if.without(activities, backlogs.get(name + engine))
        if outcome.backlog is not None:
            ledger.backlogs[name + engine] = outcome.backlog
        return outcome

    total_s = float((stretch.held * stretch.busy_s).sum()) + stretch.asleep_s
    if not stretch.busy_s.sum() > 0:
        ledger.undisturbed_s += total_s
        return
    named = {charge.activity for charge in charges}
    undisturbed_s = without("named", named).total_s
    ledger.undisturbed_s += undisturbed_s
    for charge in charges:
        lost_s = float((stretch.held * stretch.lost.get(charge.activity, 0.0)).sum())
        account = _account(ledger, charge, lost_s, at_s)
        gain = _gain(charge, total_s, without(charge.cause, {charge.activity}).total_s)
        _add_savings(account, *(total_s * (1 - 1 / x) for x in (gain.speedup, gain.low, gain.high)))
        others = without(f"all but {charge.cause}", named - {charge.activity})
        account.last_saved_s += others.total_s - undisturbed_s
    # Stalls that have no name make a queue as well.
    queue_left = without("all", set(stretch.lost) - {Activity.LONG_PREFILL}).queue_left
    work_share = float(stretch.work_s.sum() / stretch.busy_s.sum())
    for crowding in crowded:
        account = _account(ledger, crowding, crowding.lost_s, at_s)
        left = min(queue_left / max(work_share, 1e-9), 1.0) if crowding.is_queue else 1.0
        account.left_s += crowding.lost_s * left
        _add_savings(account, *crowding.saved_s)
        account.last_saved_s += crowding.saved_s[0] * left


def _account(ledger: Ledger, suspect: Charge | Crowding, lost_s: float, at_s: float) -> Account:
    account = ledger.accounts.setdefault(suspect.cause, Account())
    account.lost_s += max(lost_s, 0.0)
    if lost_s > account.worst_s:
        account.worst_s, account.worst_at_s = lost_s, at_s
        account.evidence, account.advice = suspect.evidence, suspect.advice
        if isinstance(suspect, Charge):
            account.alibi, account.culprit = suspect.alibi, suspect.culprit
    return account


def _gain(charge: Charge, total_s: float, after_s: float) -> Gain:
    speedup = max(total_s, 1e-9) / max(after_s, 1e-3 * total_s, 1e-9)
    # The error is in the gain, or thousands of quiet segments would add up to one.
    gain = Gain(
        speedup, 1 + (speedup - 1) / _MODEL_ERROR, 1 + (speedup - 1) * _MODEL_ERROR, speedup
    )
    return charge.doubt(gain) if speedup > 1.01 else gain


def _add_savings(account: Account, *saved_s: float) -> None:
    likely_s, least_s, most_s = saved_s
    account.saved_s += float(likely_s)
    account.least_saved_s += float(least_s)
    account.most_saved_s += float(most_s)
