"""Each cause's seconds, summed over segments and engines, and the gains that follow from sums."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.rank import Model
from stallscope.signals.series import NOTHING, Range
from stallscope.timeline.assumptions import Assumption
from stallscope.whatif.gains import Gain, Savings, speedup_from
from stallscope.whatif.scenario import Scenario

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_NOT_RECORDED = Assumption(0, "The gain may rest on constants", "the summary does not list them")


class Account(msgspec.Struct):
    """Of one cause, in request-seconds. The words are from where it cost most, `worst_s`.

    The savings are the sums of `Savings`, and `stalled_s` is the part of the loss in incidents.
    """

    lost_s: Amount = 0.0
    stalled_s: Amount = 0.0
    # In a watch: the requests' time while the cause was active, and its loss then.
    active_s: Amount = 0.0
    active_lost_s: Amount = 0.0
    saved_s: float = 0.0
    least_saved_s: float = 0.0
    most_saved_s: float = 0.0
    last_saved_s: float = 0.0
    queue_left_s: Amount = msgspec.field(default=0.0, name="left_s")
    first_token_s: Amount = 0.0
    moved_s: Amount = 0.0
    worst_s: float = -1.0
    worst_at_s: Amount = 0.0
    evidence: str = ""
    advice: str = ""
    ruled_out_reason: str | None = msgspec.field(default=None, name="alibi")
    culprit: str | None = None
    assumed: tuple[Assumption, ...] = (_NOT_RECORDED,)

    def add(self, found: Candidate, savings: Savings, at_s: float = 0.0) -> None:
        self.lost_s += max(found.lost_s, 0.0)
        self.least_saved_s += savings.alone_s.low
        self.saved_s += savings.alone_s.likely
        self.most_saved_s += savings.alone_s.high
        self.last_saved_s += savings.last_s
        self.queue_left_s += max(savings.queue_left_s, 0.0)
        self.first_token_s += max(savings.first_token_s, 0.0)
        self.moved_s += max(savings.moved_s, 0.0)
        if found.lost_s > self.worst_s:
            self.worst_s, self.worst_at_s = found.lost_s, at_s
            self.evidence, self.advice, self.culprit = found.evidence, found.advice, found.culprit
            self.ruled_out_reason = found.ruled_out_reason
            self.assumed = (*found.assumed, *savings.assumed)

    def candidate(self, cause: str) -> Candidate:
        alone_s = Range(self.least_saved_s, self.saved_s, self.most_saved_s)
        return Candidate(
            self.evidence,
            self.advice,
            self.ruled_out_reason,
            self.culprit,
            assumed=self.assumed,
            cause=cause,
            lost_s=self.lost_s,
            scenario=Scenario(frozenset(CAUSES[cause].states if cause in CAUSES else ())),
            savings=Savings(
                alone_s, self.last_saved_s, self.queue_left_s, self.first_token_s, self.moved_s
            ),
        )


class SumsModel(Model):
    """For candidates that come with their savings.

    Several fixes together save what each does last, from `base_s`. That is `total_s`, unless the
    losses overlap. Without a `first_token_s`, TTFT gains as whole requests do, and loses nothing.
    """

    def __init__(
        self, total_s: float, base_s: float | None = None, first_token_s: float | None = None
    ) -> None:
        self.total_s, self._first_token_s = total_s, first_token_s
        self._base_s = total_s if base_s is None else base_s

    def speedup(self, fixed: Sequence[Candidate]) -> float:
        every = [one.savings for one in fixed if one.savings]
        if len(every) < 2:
            return self._alone(every[0]).likely if every else 1.0
        # The gain is of the requests that stay, which have their share of each other saving.
        staying = 1 - sum(one.moved_s for one in every) / self.total_s
        saving_s = sum(one.last_s * (1 if one.moved_s else staying) for one in every)
        overlap_s = (self.total_s - self._base_s) * staying
        return speedup_from(self.total_s * staying, saving_s + overlap_s)

    def gain(self, candidate: Candidate, confirmed: Sequence[Candidate]) -> Gain:
        savings = candidate.savings or Savings(NOTHING)
        low, speedup, high = self._alone(savings)
        if self._first_token_s is None:
            return Gain(speedup, low, high, max(speedup, 1.0))
        return Gain(speedup, low, high, speedup_from(self._first_token_s, savings.first_token_s))

    def _alone(self, savings: Savings) -> Range:
        return Range(*(speedup_from(self.total_s - savings.moved_s, s) for s in savings.alone_s))
