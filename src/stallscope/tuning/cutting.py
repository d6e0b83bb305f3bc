"""Gives back to the default what lost in a server."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stallscope.comparison.results import Verdict
from stallscope.run.tuning import Range, Table, range_at
from stallscope.tuning.families import family_named
from stallscope.tuning.results import Cut, ServerLoad

# Of a load's time, and of the KV cache.
MARGIN = 0.02


def cuts_for(table: Sequence[Range], loads: Sequence[ServerLoad]) -> tuple[Cut, ...]:
    """Of a range that lost anywhere, only what was shown to be faster is left."""
    tuned, losses = [one for one in table if one.config], list(filter(_lost, loads))
    for load in losses:
        if load.verdict is Verdict.SLOWER and not range_at(tuned, load.tokens):
            return withdrawn(table, f"{_loss(load)}, though it has no range for that load")
    return tuple(
        Cut(low, high, _loss(lost))
        for span in tuned
        if (lost := next((load for load in losses if span.holds(load.tokens)), None))
        for low, high in _unproved(span, loads)
    )


def cuts_for_memory(table: Table, kv_tokens: tuple[int, int] | None) -> tuple[Cut, ...]:
    """If the KV cache shrank too much, the ranges that take memory go, or else all."""
    if not kv_tokens or (lost := 1 - kv_tokens[1] / kv_tokens[0]) <= MARGIN:
        return ()
    family = family_named(table.target.kernel)
    costly = [one for one in table.tuned if family.extra_bytes(replace(table, table=(one,)))]
    advice = "; --keep-layout searches for tiles that take less" * bool(costly)
    return withdrawn(costly or table.table, f"with it the KV cache was {lost:.1%} smaller{advice}")


def withdrawn(table: Sequence[Range], reason: str) -> tuple[Cut, ...]:
    return tuple(Cut(one.min_tokens, one.max_tokens, reason) for one in table if one.config)


def cut_back(table: Sequence[Range], cuts: Sequence[Cut]) -> tuple[Range, ...]:
    """Each cut lies within one range. Neighbours that become alike are joined."""
    spans = [Range(cut.min_tokens, cut.max_tokens, None) for cut in cuts]
    pieces: list[Range] = []
    for one in table:
        starts = {one.min_tokens, *(span.min_tokens for span in spans)}
        starts |= {span.max_tokens + 1 for span in spans if span.max_tokens}
        inside = sorted(filter(one.holds, starts))
        for start, end in zip(inside, [*(n - 1 for n in inside[1:]), one.max_tokens], strict=True):
            config = None if any(span.holds(start) for span in spans) else one.config
            if pieces and (pieces[-1].config, pieces[-1].max_tokens) == (config, start - 1):
                start = pieces.pop().min_tokens
            pieces.append(Range(start, end, config))
    return tuple(pieces)


def _lost(load: ServerLoad) -> bool:
    """The default is safe, so a loss that is only likely counts too."""
    return bool(load.ratio and load.ratio.ratio > 1 + MARGIN)


def _loss(load: ServerLoad) -> str:
    share = load.ratio.ratio - 1 if load.ratio else 0.0
    how = "was" if load.verdict is Verdict.SLOWER else "seemed"
    return f"with {load.load} the server {how} {share:.0%} slower"


def _unproved(span: Range, loads: Sequence[ServerLoad]) -> Iterator[tuple[int, int | None]]:
    def is_proved(tokens: int) -> bool:
        own = [load for load in loads if load.tokens == tokens]
        return any(load.verdict is Verdict.FASTER for load in own) and not any(map(_lost, own))

    sizes = sorted({load.tokens for load in loads if span.holds(load.tokens)})
    start = span.min_tokens
    for proved, alike in itertools.groupby(sizes, is_proved):
        if proved:
            stretch = list(alike)
            if start < stretch[0]:
                yield start, stretch[0] - 1
            start = stretch[-1] + 1
    if span.holds(start):
        yield start, span.max_tokens
