"""Checks a variant's logprobs against the baseline's, relative to the baseline's own noise."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import msgspec

from stallscope.run.experiment import Answer, Position

PARTS = ("prefill", "decode", "batch")
PASSED, WRONG, UNCHECKED = "passed", "wrong", "unchecked"

_MAX_TIMES_NOISE, _STANDARD_ERRORS = 3.0, 4.0
# An engine may be bit-exact between runs, while another reduction order moves logprobs this far.
_MIN_LIMIT = 0.15
_MAX_DISTANCE = 10.0
_MIN_DIFFERING = 8

Answers = Sequence[Answer]


class Distance(msgspec.Struct, frozen=True):
    """Mean absolute differences of logprobs: B from A, A from itself, and the most allowed."""

    positions: int
    difference: float
    noise: float
    limit: float


class Agreement(msgspec.Struct, frozen=True):
    status: str
    reason: str
    parts: dict[str, Distance] = {}


def agreement(baseline: Sequence[Answers], variant: Answers) -> Agreement:
    """`baseline` has the answers of one or more of A's starts."""
    first = baseline[0] if baseline else ()
    if not any(_is_valid(answer) for answer in first):
        return Agreement(UNCHECKED, "the baseline gave no logprobs")
    valid = {(answer.prompt, answer.batched) for answer in first if _is_valid(answer)}
    if any(_is_broken(a) and (a.prompt, a.batched) in valid for a in variant):
        return Agreement(WRONG, "it gave an error or no number where the baseline gave logprobs")
    # Batching changes the reduction order, as a changed setting may.
    unbatched = [msgspec.structs.replace(a, batched=True) for a in first if not a.batched]
    in_batch = _distances(unbatched, first)["batch"]
    again = [_distances(first, answers) for answers in baseline[1:]]
    parts = {}
    for part, found in _distances(first, variant).items():
        if found:
            own = (in_batch, *(each[part] for each in again))
            limit = max(_MIN_LIMIT, *(_limit(each, len(found)) for each in own))
            parts[part] = Distance(len(found), fmean(found), max(map(_noise, own)), limit)
    if not parts:
        return Agreement(UNCHECKED, "it gave no logprobs")
    name, worst = max(parts.items(), key=lambda item: item[1].difference / item[1].limit)
    reason = (
        f"in {name}, its logprobs are {worst.difference:.3f} from the baseline's, which are "
        f"{worst.noise:.3f} from its own; the limit is {worst.limit:.3f}"
    )
    if missing := [part for part in PARTS if part not in parts]:
        reason += f"; {' and '.join(missing)} could not be compared"
    return Agreement(WRONG if worst.difference > worst.limit else PASSED, reason, parts)


def _limit(own: Sequence[float], positions: int) -> float:
    """Both means are uncertain. In real engines, distances scatter by about their own mean."""
    error = math.sqrt(1 / positions + 1 / max(sum(map(bool, own)), 1))
    return _noise(own) * min(1 + _STANDARD_ERRORS * error, _MAX_TIMES_NOISE)


def _noise(distances: Sequence[float]) -> float:
    """The mean over positions that differ: a bit-exact one is no sample of reordering noise."""
    differing = sum(map(bool, distances))
    return sum(distances) / max(differing, min(len(distances), _MIN_DIFFERING), 1)


def _is_broken(answer: Answer) -> bool:
    return answer.broke or any(
        position.likeliest and not _known(position) for position in answer.positions
    )


def _is_valid(answer: Answer) -> bool:
    return not _is_broken(answer) and any(map(_known, answer.positions))


def _known(position: Position) -> dict[int, float]:
    return {token: value for token, value in position.likeliest.items() if value is not None}


def _distances(a: Answers, b: Answers) -> dict[str, list[float]]:
    theirs = {(answer.prompt, answer.batched): answer for answer in b}
    found: dict[str, list[float]] = {part: [] for part in PARTS}
    for answer in a:
        if other := theirs.get((answer.prompt, answer.batched)):
            for place, distance in _position_distances(answer, other):
                found["batch" if answer.batched else "decode" if place else "prefill"].append(
                    distance
                )
    return found


def _position_distances(a: Answer, b: Answer) -> Iterator[tuple[int, float]]:
    """Up to the first token in which they differ, after which their contexts do."""
    for place, (one, other) in enumerate(zip(a.positions, b.positions, strict=False)):
        ours, theirs = _known(one), _known(other)
        if ours and theirs:
            yield place, max(_one_way_distance(ours, theirs), _one_way_distance(theirs, ours))
        if one.token != other.token:
            return


def _one_way_distance(ours: dict[int, float], theirs: dict[int, float]) -> float:
    """A token outside their top logprobs is at most as likely as the last one inside."""
    least = min(theirs.values())
    return fmean(
        min(abs(value - theirs.get(token, min(least, value))), _MAX_DISTANCE)
        for token, value in ours.items()
    )
