"""The moved terms, largest first, and the sentence about the largest."""

from collections.abc import Callable, Iterable, Sequence

from stallscope.causes.base.overheads import in_a_list
from stallscope.comparison.conditions import UNSET, Difference
from stallscope.comparison.explanation import moves
from stallscope.comparison.explanation.blame import Blame
from stallscope.comparison.parts import mean_parts
from stallscope.comparison.results import Explained
from stallscope.comparison.samples import RunSample
from stallscope.timeline.state import UNATTRIBUTED, State

Side = Sequence[RunSample]

# Shares of the change: below the first a term is left in the rest, and below the second unblamed.
_LISTED, _BLAMED = 0.02, 0.05
_TRAFFIC = ("load.", "real.")
_WORDS = {
    moves.FIRST_TOKEN: "the wait for the first token",
    moves.QUEUE: "waiting for other requests",
    moves.OUTPUT_TOKENS: "the number of decode steps",
    moves.PROMPT_TOKENS: "the prompts' length",
    moves.BATCH: "the batch's size",
    moves.PREFILLS: "waiting for other requests' prefills",
}
_MOST_SAID = 3


def blame_for(a: Side, b: Side, differences: Sequence[Difference]) -> Blame:
    sides = [(mean_parts([run.parts for run in side]), side[0].diagnosis) for side in (a, b)]
    (fast, _), (slow, found) = sorted(sides, key=lambda side: side[0].request_ms)
    return Blame(fast, slow, found, differences)


def explain(a: Side, b: Side, differences: Sequence[Difference]) -> tuple[Explained, ...]:
    one, other = (mean_parts([run.parts for run in side]) for side in (a, b))
    change_ms, blame = other.request_ms - one.request_ms, blame_for(a, b, differences)
    if not (one.request_ms and other.request_ms):
        return ()
    return listed(moves.subtract(one, other), change_ms, blame.of)


def listed(
    moved: Iterable[moves.Move],
    change_ms: float,
    blame: Callable[[moves.Move], tuple[str | None, str | None]],
) -> tuple[Explained, ...]:
    found = []
    for move in moved if change_ms else ():
        unknown = move.term == State.UNEXPLAINED
        if abs(share := move.change_ms / change_ms) < _LISTED or unknown:
            continue
        cause, difference = blame(move) if share >= _BLAMED else (None, None)
        cause = None if move.state in UNATTRIBUTED else cause
        is_work = move.term in moves.MORE_WORK
        figures = move.a_ms, move.b_ms, share
        found.append(Explained(move.term, move.phase, is_work, *figures, cause, difference))
    return tuple(sorted(found, key=lambda term: -abs(term.share)))


def is_traffic(term: Explained) -> bool:
    return term.is_more_work and (term.difference or "").startswith(_TRAFFIC)


def name_of(term: Explained) -> str:
    if term.phase and term.term != moves.FIRST_TOKEN:
        whole = "decode steps" if term.phase == "decode" else "prefill"
        return whole if term.term == moves.WHOLE else f"`{term.term}` in {whole}"
    return _WORDS.get(term.term, f"`{term.term}`")


def sentence(terms: Sequence[Explained], differences: Sequence[Difference], where: str = "") -> str:
    """Terms that one difference moves are told together."""
    if not (first := next((term for term in terms if term.share > 0), None)):
        return ""
    alike = [term for term in terms if term.difference == first.difference and term.share > 0]
    told = alike[:_MOST_SAID] if first.difference else [first]
    share, names = sum(term.share for term in told), list(map(name_of, told))
    opening = (
        f"{'All' if share >= 1 else f'{share:.0%}'} of the change{where} is in {in_a_list(names)}"
    )
    if not (why := next((d for d in differences if d.name == first.difference), None)):
        found = f", which is {first.cause}" if first.cause else ""
        return f"{opening}{found}; no one difference accounts for that."
    a, b = ("unset" if value == UNSET else value for value in (why.a, why.b))
    closing = " That is other work, not another speed." * is_traffic(first)
    return f"{opening}, where {why.name} went from {a} to {b}.{closing}"
