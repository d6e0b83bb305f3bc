"""The one ranking: which candidates are findings, and in which order."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.diagnosis.findings import GainSource, RuledOut
from stallscope.whatif.gains import Gain

_SYMPTOM = "a symptom; the replay without the other losses has next to none"


class Model(ABC):
    """Says what fixes would gain. `total_s` is the time that shares are of."""

    total_s: float
    # A later candidate goes before an earlier one only if it gains this many times as much.
    resolution = 1.0

    @abstractmethod
    def speedup(self, fixed: Sequence[Candidate]) -> float: ...

    @abstractmethod
    def gain(self, candidate: Candidate, confirmed: Sequence[Candidate]) -> Gain:
        """Of that fix alone."""

    def share(self, candidate: Candidate, earlier: Sequence[Candidate]) -> float:
        """Where losses overlap, the `earlier` candidates have the common part."""
        return candidate.lost_s / self.total_s

    def matters_anyway(self, candidate: Candidate, earlier: Sequence[Candidate]) -> bool:
        """Although its share of the whole is small."""
        return False


@dataclass(frozen=True)
class Ranked:
    candidate: Candidate
    share: float
    gain: Gain
    speedup_after_others: float

    def fields(self) -> dict[str, Any]:
        """Those that every kind of finding has."""
        assumed = dict.fromkeys((*self.candidate.assumed, *self.gain.assumed))
        source = GainSource.ASSUMED if assumed else GainSource.MODELLED
        return {
            "cause": self.candidate.cause,
            "lost_share": self.share,
            "evidence": self.candidate.evidence,
            "advice": self.candidate.advice,
            "gain_source": GainSource.MEASURED if self.candidate.measured_speedup else source,
            "assumptions": tuple(map(str, assumed)),
        }

    def speedups(self) -> dict[str, Any]:
        return {
            "predicted_speedup": self.gain.speedup,
            "predicted_speedup_low": min(self.gain.low, self.gain.speedup),
            "predicted_speedup_high": max(self.gain.high, self.gain.speedup),
            "speedup_after_other_fixes": self.speedup_after_others,
            "culprit": self.candidate.culprit,
        }


@dataclass(frozen=True)
class Ranking:
    """`warnings` are those of the candidates that are no findings."""

    ranked: tuple[Ranked, ...] = ()
    ruled_out: tuple[RuledOut, ...] = ()
    undecided: tuple[Candidate, ...] = ()
    warnings: tuple[str, ...] = ()
    # With every finding fixed whose fix helps.
    joint_speedup: float = 1.0

    @property
    def confirmed(self) -> list[Candidate]:
        return [one.candidate for one in self.ranked]


def rank(candidates: Sequence[Candidate], model: Model) -> Ranking:
    costly: list[Candidate] = []
    ruled_out = []
    for one in (one for one in candidates if not one.undecided):
        share = model.share(one, costly)
        if (share > 0 and share >= one.least_share) or model.matters_anyway(one, costly):
            costly.append(one)
        elif one.ruled_out_reason:
            ruled_out.append(RuledOut(one.cause, one.ruled_out_reason))
    symptoms = [one for one in costly if _is_symptom(one, _others(costly, one), model)]
    confirmed = _others(costly, *symptoms)
    ranked: list[Ranked] = []
    for place, one in enumerate(confirmed):
        gain = model.gain(one, confirmed)
        last = model.speedup(confirmed) / model.speedup(_others(confirmed, one))
        lesser = (
            n for n, r in enumerate(ranked) if gain.speedup > model.resolution * r.gain.speedup
        )
        ranked.insert(
            next(lesser, place), Ranked(one, model.share(one, confirmed[:place]), gain, last)
        )
    helpful = (confirmed, *(_others(confirmed, one) for one in confirmed))
    return Ranking(
        tuple(ranked),
        (*ruled_out, *(RuledOut(one.cause, _SYMPTOM) for one in symptoms)),
        tuple(one for one in candidates if one.undecided),
        tuple(one.warning for one in _others(candidates, *confirmed) if one.warning),
        max(1.0, *map(model.speedup, helpful)),
    )


def ruled_out_by_all(rankings: Sequence[Ranking], worded_by: Ranking) -> list[RuledOut]:
    """Of several engines."""
    cleared = Counter(one.cause for ranking in rankings for one in ranking.ruled_out)
    return [one for one in worded_by.ruled_out if cleared[one.cause] == len(rankings)]


def _is_symptom(one: Candidate, others: Sequence[Candidate], model: Model) -> bool:
    if one.share_left is None:
        return False
    return one.share_left(others) < min(NOTICEABLE_SHARE, model.share(one, ()) / 2)


def _others(candidates: Sequence[Candidate], *left_out: Candidate) -> list[Candidate]:
    return [one for one in candidates if not any(one is other for other in left_out)]
