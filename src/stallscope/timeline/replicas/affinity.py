"""Whether prompts missed the prefix cache because a conversation went to another replica."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.reader import Run
from stallscope.run.tables import Request
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, Ints, Level, ratio
from stallscope.signals.settings import caches_prefixes, every_setting, number_in, tokens_in_blocks
from stallscope.timeline.replicas.counted import count_windows
from stallscope.timeline.waste.prefix_misses import PrefixReuse

# A cache that gives back less than this share of what its own replica was sent is at fault itself.
_WORKING = 0.25
# A chat template may rewrite an answer and the words before it, so misses must reach further back.
_REWRITTEN_TOKENS, _PROMPTS_FOUND = 16, 0.9


@dataclass(frozen=True)
class Affinity:
    """Tokens of each request, by `id`, that it found `cached` or `missed` through the router.

    Of the `later_turns`, so many `moved`, if that is known. `hit_share` is of all prompt tokens,
    and `sticky_share` is what it would be without those misses.
    """

    id: Ints
    cached: Floats
    missed: Floats
    later_turns: int
    moved: int | None
    hit_share: float
    sticky_share: float

    def in_place_of(self, reuse: PrefixReuse, ids: Ints) -> PrefixReuse:
        """One replica alone does not know the earlier turns that others served."""
        cached, missed = (each[self.id.searchsorted(ids)] for each in (self.cached, self.missed))
        return replace(reuse, shared=cached + missed, cached=cached, missed=missed)


def find_affinity(
    run: Run, sent: Requests, replica: Ints | None, replicas: Sequence[Run]
) -> Affinity | None:
    """`replica` goes with `sent`, if requests were placed. None unless the router is to blame."""
    conversations, settings = _conversations(run, sent), list(map(every_setting, replicas))
    off = run.manifest.workload.cache == "cold" or not all(map(caches_prefixes, settings))
    # If we chose the data-parallel engines ourselves, the moves are ours.
    if off or len(replicas) < 2 or not conversations or sent.load().engine.any():
        return None
    block = max(number_in(own, name) for own in settings for name in ("block_size", "page_size"))

    def held(tokens: Floats) -> Floats:
        return np.asarray(np.nan_to_num(tokens).clip(min=0) // max(block, 1) * max(block, 1))

    before, later = np.array([pair for turns in conversations for pair in pairwise(turns)]).T
    history, prompts = (
        held(sent.prompt_tokens + sent.tokens - 1),
        sent.answered_load().prompt_tokens,
    )
    if (hits := _hits(sent, later, history[before], replicas)) is None:
        return None
    found, missed = hits[later], (history[before] - hits[later]).clip(min=0)
    if found.sum() >= _PROMPTS_FOUND * held(sent.prompt_tokens - _REWRITTEN_TOKENS)[before].sum():
        return None
    moved = None
    if replica is None:
        if not _have_room(sent, conversations, replicas, works=bool(hits.any())):
            return None
    else:
        here = _held_here(conversations, replica, history)[later]
        elsewhere, moved = history[before] - here, int((replica[before] != replica[later]).sum())
        if missed.sum() > 2 * elsewhere.sum() or found.sum() < _WORKING * here.sum():
            return None
        if np.isnan(sent.cached_tokens).all():
            hits[later], missed = here, elsewhere * min(missed.sum() / elsewhere.sum(), 1)
        missed = np.minimum(missed, elsewhere)
    each, total = np.bincount(later, missed, len(sent)), np.nansum(prompts)
    shares = (min(float(n / total), 1.0) for n in (hits.sum(), hits.sum() + missed.sum()))
    return Affinity(sent.id, hits, each.astype(float), len(later), moved, *shares)


def _conversations(run: Run, sent: Requests) -> list[list[int]]:
    """The rows of the turns of each that has several. Older runs did not record them."""
    first = np.unique(run.column(Request, "request"), return_index=True)[1]
    number = run.column(Request, "conversation")[first]
    rows: dict[tuple[int, str, int], list[int]] = {}
    if sent.turn.any():
        for row in np.flatnonzero(np.isin(sent.id, sent.answered_load().id) & (number >= 0)):
            rows.setdefault((sent.stage[row], sent.class_name[row], number[row]), []).append(
                int(row)
            )
    return [sorted(turns, key=sent.turn.__getitem__) for turns in rows.values() if len(turns) > 1]


def _hits(sent: Requests, later: Ints, history: Floats, replicas: Sequence[Run]) -> Floats | None:
    """Of each request. The metrics count other clients' hits too, which errs towards no miss."""
    if not np.isnan(sent.cached_tokens).all():
        return np.nan_to_num(sent.cached_tokens) * np.isin(sent.id, sent.answered_load().id)
    counts = [Metrics(own).gains.get(Signal.CACHE_HIT_TOKENS) for own in replicas]
    if None in counts:
        return None
    share = min(float(ratio(sum(filter(None, counts)), history.sum())), 1.0)
    return np.bincount(later, history * share, len(sent)).astype(float)


def _held_here(conversations: list[list[int]], replica: Ints, history: Floats) -> Floats:
    """For each turn, the history that its own replica had seen."""
    here = np.zeros(len(history))
    for turns in conversations:
        latest: dict[int, float] = {}
        for row in turns:
            here[row], latest[replica[row]] = latest.get(replica[row], 0.0), history[row]
    return here


def _have_room(
    sent: Requests, conversations: list[list[int]], replicas: Sequence[Run], *, works: bool
) -> bool:
    """Several served, and none can have evicted a history between two turns."""
    first_s, last_s = (sent.sent_s[[turns[end] for turns in conversations]] for end in (0, -1))
    turn_s = (last_s - first_s).sum() / sum(len(turns) - 1 for turns in conversations)
    at_once, used = Level.of_intervals(first_s, last_s).levels.max(initial=0), 0
    for own in replicas:
        counted, server = count_windows(Metrics(own)), own.manifest.server
        used += counted.prompt_tokens > 0
        if room := number_in(server.settings, "kv_tokens") or tokens_in_blocks(server.settings):
            if (
                counted.prefilled_tokens + counted.output_tokens
            ) * turn_s > room * counted.period_s:
                return False
        elif not (works and at_once <= (server.slots or 0)):
            return False
    return used > 1
