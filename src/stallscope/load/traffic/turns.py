"""The lengths of a conversation's requests, which are the same whether it is sent or simulated."""

import random
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from stallscope.load.datasets.bodies import asked_tokens
from stallscope.load.datasets.entries import Entry
from stallscope.load.matching import text_of
from stallscope.load.plan import Plan
from stallscope.load.traffic.schedule import Scheduled

DEFAULT_OUTPUT_TOKENS = 32

# Texts are compared in pieces of this length.
_PIECE_CHARS = 256
_NO_ENTRY = Entry()


class Turn(NamedTuple):
    """`tokens` are what it adds to the prompt. Other conversations may begin with `shared` too."""

    tokens: int
    output_tokens: int
    choices: int
    shared: tuple[tuple[Hashable, int], ...] = ()


def length_draws(plan: Plan, scheduled: Scheduled) -> random.Random:
    name = scheduled.source.spec.name
    return random.Random(f"{plan.workload.seed or 0}/{name}/{scheduled.ordinal}")


def output_tokens(plan: Plan, scheduled: Scheduled, turn: int, draws: random.Random) -> int | None:
    """The row's own length, else the option's, else that of a recorded answer."""
    entry, lengths = scheduled.entry or _NO_ENTRY, scheduled.source.output_tokens
    if entry.output_tokens:
        return entry.output_tokens
    if lengths:
        return lengths.draw(draws)
    return plan.words.count(entry.answers[turn] if turn < len(entry.answers) else "") or None


def turns_of(plan: Plan, scheduled: Scheduled) -> Iterator[Turn]:
    source, entry = scheduled.source, scheduled.entry or _NO_ENTRY
    draws, fields = length_draws(plan, scheduled), (entry.body or {}) | source.extra_body
    for turn in range(scheduled.turns):
        if entry.body is not None or entry.turns:
            tokens = plan.words.count(entry.turns[turn] if turn else text_of(entry))
        else:
            tokens = entry.input_tokens or source.input_tokens.draw(draws)
        asked = asked_tokens(entry.body or {}) or output_tokens(plan, scheduled, turn, draws)
        asked = asked_tokens(source.extra_body) or asked or DEFAULT_OUTPUT_TOKENS
        shared = () if turn else tuple(_shared(scheduled, tokens))
        prefix = source.spec.prefix_tokens * (not turn)
        yield Turn(max(tokens, 1) + prefix, asked, fields.get("n") or 1, shared)


def _shared(scheduled: Scheduled, tokens: int) -> Iterator[tuple[Hashable, int]]:
    """A part's key stands for all that is before it too."""
    source, entry = scheduled.source, scheduled.entry or _NO_ENTRY
    key: Hashable = source.spec.name, scheduled.ordinal % source.spec.prefixes
    if source.spec.prefix_tokens:
        yield key, source.spec.prefix_tokens
    if not (source.dataset and source.shares):
        return
    # Each pass through a dataset has a cache of its own.
    key = key, scheduled.ordinal // len(source.dataset.entries)
    text, size = text_of(entry), source.dataset.block_tokens or 0
    parts: Sequence[Hashable] = entry.blocks
    if text:
        parts = tuple(text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS))
        size = tokens * _PIECE_CHARS // len(text)
    for part in parts[: tokens // size] if size else ():
        key = ("part", hash((key, part)))
        yield key, size
