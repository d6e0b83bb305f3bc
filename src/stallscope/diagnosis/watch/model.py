"""Ranks a watch's accounts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stallscope.causes.base.candidate import LEAST_SHARE, Candidate
from stallscope.diagnosis.accounts import Account, SumsModel
from stallscope.diagnosis.watch.replicas import slows_a_replica
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.timeline.gauges.timeline import Basis
from stallscope.whatif.gains import speedup_from
from stallscope.whatif.gauges import AMONG_REQUESTS

_ALWAYS_ACTIVE = 0.8


class WatchModel(SumsModel):
    def __init__(self, totals: WatchTotals, basis: Basis, date: Callable[[float], str]) -> None:
        self._totals, self._basis, self._date = totals, basis, date
        self.candidates = [self._candidate(*account) for account in totals.accounts.items()]
        of_engine = (one for one in self.candidates if not one.scenario.removed & AMONG_REQUESTS)
        last_s = sum(totals.accounts[one.cause].last_saved_s for one in of_engine)
        super().__init__(totals.total_s, totals.undisturbed_s + last_s)

    def matters_anyway(self, candidate: Candidate, earlier: Sequence[Candidate]) -> bool:
        """It is why one replica is slow, or most of it was lost in stalls."""
        if slows_a_replica(self._totals, candidate.cause):
            return True
        stalled_s = self._totals.accounts[candidate.cause].stalled_s
        return self.share(candidate, earlier) >= LEAST_SHARE and stalled_s > candidate.lost_s / 2

    def _candidate(self, cause: str, account: Account) -> Candidate:
        totals, found = self._totals, account.candidate(cause)
        reason, when = found.ruled_out_reason, ""
        if totals.segments > 1:
            reason = reason and f"it took {account.lost_s / totals.total_s:.0%} of {self._basis}"
            when = f"At its worst, from {self._date(account.worst_at_s)}: "
        # What caused a stall is not ruled out, however little that adds up to.
        stalled = account.stalled_s or any(one.cause == cause for one in totals.incidents)
        left = account.queue_left_s / max(totals.undisturbed_s, 1e-9)
        return replace(
            found,
            evidence=when + found.evidence + self._while_active(account) * (not found.is_queue),
            ruled_out_reason=None if stalled else reason,
            share_left=(lambda others: left) if found.is_queue else None,
        )

    def _while_active(self, account: Account) -> str:
        """The gain is over the whole watch, which understates a cause that comes and goes."""
        share = account.active_s / self._totals.total_s
        if not 0 < share < _ALWAYS_ACTIVE:
            return ""
        slower = speedup_from(account.active_s - account.moved_s, account.active_lost_s)
        return (
            f" It was active for {share:.0%} of {self._basis}, and then cost a factor of "
            f"{slower:.1f}." * (slower > 1.05)
        )
