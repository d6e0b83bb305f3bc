"""Subtracts one side's parts from the other's.

A step's terms are priced at A's number of steps, and further steps at B's price, so that the moves
add up to the whole change.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from stallscope.comparison.parts import Parts, Work, add
from stallscope.timeline.budget import Phase
from stallscope.timeline.state import State

WHOLE, DEVICE = "step", "device"
# A queue and a prefill that nothing tells apart.
FIRST_TOKEN = "first-token"
# There is more work, which costs what it did.
QUEUE, OUTPUT_TOKENS, PROMPT_TOKENS, BATCH, PREFILLS = MORE_WORK = (
    "queue",
    "output-tokens",
    "prompt-tokens",
    "batch-size",
    "prefills-waited-for",
)
ON_DEVICE = (DEVICE, "matmul", "attention", "experts", "elementwise", "communication", "copies")

_SAME_SIZE = 1.05


@dataclass(frozen=True)
class Move:
    """Of a term of a `phase`'s steps, of a loss's `state`, or else of the amount of work."""

    term: str
    a_ms: float
    b_ms: float
    phase: Phase | None = None
    state: State | None = None

    @property
    def change_ms(self) -> float:
        return self.b_ms - self.a_ms


def subtract(a: Parts, b: Parts) -> list[Move]:
    if not (a.work and b.work):
        a, b = _without_work(a), _without_work(b)
    moves = [
        Move(state.value, a.states_ms.get(state, 0.0), b.states_ms.get(state, 0.0), state=state)
        for state in a.states_ms | b.states_ms
    ]
    queue_ms = 0.0
    for phase, one, other in zip((Phase.DECODE, Phase.PREFILL), a.work, b.work, strict=False):
        moves += _of_phase(phase, one, other)
        queue_ms += (other.queued - one.queued) * other.each_ms
    return [*moves, Move(QUEUE, 0.0, queue_ms)]


def for_size(a: Work, b: Work) -> float:
    """The factor by which B's cost follows from its size: from not at all to in proportion."""
    grown = b.size / a.size if a.size and b.size else 1.0
    if max(grown, 1 / grown) < _SAME_SIZE or not (a.each_ms and b.each_ms):
        return 1.0
    return sorted((1.0, b.each_ms / a.each_ms, grown))[1]


def _of_phase(phase: Phase, a: Work, b: Work) -> Iterator[Move]:
    count, factor = a.queued + a.running, for_size(a, b)
    one, other = _alike(a.terms_ms, b.terms_ms), _alike(b.terms_ms, a.terms_ms)
    for term in one | other:
        yield Move(term, count * one.get(term, 0.0), count * other.get(term, 0.0) / factor, phase)
    larger, more = (BATCH, OUTPUT_TOKENS) if phase is Phase.DECODE else (PROMPT_TOKENS, PREFILLS)
    yield Move(larger, 0.0, count * b.each_ms * (1 - 1 / factor))
    yield Move(more, 0.0, (b.running - a.running) * b.each_ms)


def _alike(own: dict[str, float], other: dict[str, float]) -> dict[str, float]:
    """Split no further than the other side's are."""
    if (WHOLE in own) != (WHOLE in other) or list(other) == [WHOLE]:
        return {WHOLE: sum(own.values())}
    if DEVICE in other:
        return add([{DEVICE if term in ON_DEVICE else term: ms} for term, ms in own.items()])
    return own


def _without_work(parts: Parts) -> Parts:
    work_ms = sum((one.queued + one.running) * one.each_ms for one in parts.work)
    states_ms = add([parts.states_ms, {State.COMPUTING: work_ms}])
    return Parts(parts.request_ms, states_ms, (), parts.setup)
