"""What the rounds after the load show: the cost of request fields, of the context and of the
chat template."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from stallscope.run.reader import Run
from stallscope.run.tables import TrialKind, TrialRound
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Floats, Intervals, groups

# What one, two and more pairs of rounds must gain on average. Each of them must gain something.
_LEAST_GAINS = (1.5, 1.2, 1.12)
# Fewer fields are named if leaving them out saves this share of what leaving out all does.
_OWN_SHARE, _AS_GOOD = 0.5, 0.8
# Another tokenizer cuts our words into at most about so many tokens each.
_TOKENS_PER_WORD = 1.3


@dataclass(frozen=True)
class Round:
    """`prefill_s` lasts until all have a first token. `step_s` is the pace of the last to start."""

    number: int
    kind: str
    without: tuple[str, ...]
    streams: int
    prompt_tokens: float
    prefill_s: float
    step_s: float
    start_s: float
    end_s: float

    def request_s(self, steps: float) -> float:
        return self.prefill_s + steps * self.step_s


@dataclass(frozen=True)
class FieldCost:
    """Means of the rounds with `fields` and without them. `gains` has one for each pair."""

    fields: tuple[str, ...]
    rounds: tuple[Sequence[Round], Sequence[Round]]
    gains: tuple[float, ...]

    def mean(self, name: str) -> tuple[float, float]:
        with_s, without_s = (fmean(getattr(one, name) for one in side) for side in self.rounds)
        return with_s, without_s

    def spans(self, side: int) -> Intervals:
        return Intervals(*np.array([(one.start_s, one.end_s) for one in self.rounds[side]]).T)

    @property
    def speedup(self) -> float:
        return math.exp(fmean(map(math.log, self.gains)))

    @property
    def is_costly(self) -> bool:
        least = _LEAST_GAINS[: len(self.gains)][-1]
        return self.speedup >= least and min(self.gains) > 1


def read_rounds(run: Run, sent: Requests) -> list[Round]:
    """Those in which every request succeeded."""
    members, rounds = groups(sent.trial), []
    for row in run.rows(TrialRound):
        own = sent.where(members.get(row.trial, np.zeros(0, np.int64)))
        if not len(own) or not own.ok.all():
            continue
        start_s, last = own.sent_s.min(), own.first_s.argmax()
        known_s = own.tpot_s[~np.isnan(own.tpot_s)]
        step_s = known_s.min() if np.isnan(own.tpot_s[last]) and len(known_s) else own.tpot_s[last]
        figures = np.nan_to_num(own.prompt_tokens).mean(), own.first_s[last] - start_s, step_s
        times_s = np.nan_to_num([*figures, start_s, own.last_s.max()]).tolist()
        rounds.append(Round(row.trial, row.kind, tuple(row.without.split()), len(own), *times_s))
    return rounds


def cost_fields(rounds: Sequence[Round], load: Requests) -> FieldCost | None:
    """Of the fields that account for what leaving out all of them saves. None if none was tried."""
    by_fields: dict[tuple[str, ...], list[Round]] = defaultdict(list)
    for one in (one for one in rounds if one.kind == TrialKind.FIELDS):
        by_fields[one.without].append(one)
    if not (as_sent := by_fields.pop((), [])) or not by_fields:
        return None
    steps = float(np.nan_to_num(load.later_tokens).mean())

    def cost(fields: tuple[str, ...]) -> FieldCost:
        own = by_fields[fields]
        beside = [min(as_sent, key=lambda near: abs(near.number - one.number)) for one in own]
        pairs = zip(beside, own, strict=True)
        gains = (max(a.request_s(steps), 1e-9) / max(b.request_s(steps), 1e-9) for a, b in pairs)
        return FieldCost(fields, (beside, own), tuple(gains))

    every, *fewer = map(cost, sorted(by_fields, key=len, reverse=True))

    def share(one: FieldCost) -> float:
        return (1 - 1 / one.speedup) / max(1 - 1 / every.speedup, 1e-9)

    enough = [one for one in fewer if one.is_costly and share(one) >= _OWN_SHARE]
    if not (every.is_costly and enough):
        return every
    if share(named := enough[-1]) < _AS_GOOD:
        return named
    # The other fields cost next to nothing, so rounds without all of them count too.
    sides = ([*own, *others] for own, others in zip(named.rounds, every.rounds, strict=True))
    return FieldCost(named.fields, (next(sides), next(sides)), named.gains + every.gains)


def short_step_s(rounds: Sequence[Round], sequences: float) -> float | None:
    """A decode step of that batch with next to no context."""
    kinds = TrialKind.ONE_STREAM, TrialKind.SHORT_PROMPTS
    timed = sorted((one.streams, one.step_s) for one in rounds if one.kind in kinds and one.step_s)
    if not timed or not 0.5 * timed[0][0] <= sequences <= 1.25 * timed[-1][0]:
        return None
    return float(np.interp(sequences, [n for n, _ in timed], [step_s for _, step_s in timed]))


def template_tokens(rounds: Sequence[Round], requests: Requests, *, has_media: bool) -> Floats:
    """For each request. Without a round for it, what the server counted beyond the words sent,
    unless that may be an image's."""
    counted = prompt_sizes(requests)
    timed = [one.prompt_tokens - 1 for one in rounds if one.kind == TrialKind.TEMPLATE]
    asked = np.nan_to_num(requests.asked_prompt_tokens, nan=0.0 if timed else np.inf)
    if timed:
        return np.asarray(np.minimum(timed[0], counted - asked).clip(min=0))
    return np.asarray((counted - _TOKENS_PER_WORD * asked).clip(min=0) * (not has_media))
