"""Splits the engine time that decode does not explain between our prefills and other clients'."""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Flags, Floats, Intervals, Level, Total, ratio
from stallscope.timeline.traffic import OtherPrompts

# One of our prefills that takes this many times the usual was delayed by something else.
_OUTLIER_FACTOR = 4.0
# Attention makes a long prompt's token cost more than one of ours, but not without bound.
_MAX_TOKEN_COST = 8.0
_NEGLIGIBLE_S = 0.005


@dataclass(frozen=True)
class PrefillWindows(Intervals):
    """When each of our requests was in prefill, and with how many tokens."""

    tokens: Floats

    def per_slice(self, edges: Floats, amounts: Floats | float = 1.0) -> Floats:
        """Each request's tokens times its amount, spread evenly over its window."""
        return self.level(ratio(self.tokens * amounts, self.length_s)).integral().per_slice(edges)


@dataclass(frozen=True)
class Prefills:
    """`request_s` has an entry for each of our requests, the others one for each slice."""

    request_s: Floats
    ours_s: Floats
    others_s: Floats


def split_prefills(
    edges: Floats,
    spare_s: Floats,
    stalled: Flags,
    stepping: Flags,
    ours: PrefillWindows,
    others: OtherPrompts,
) -> Prefills:
    """`spare_s` is what decoding leaves of each slice; `stepping` is where a stream of ours ran."""
    tokens = ours.per_slice(edges)
    token_seconds = Total.of_slices(edges, ratio(spare_s, tokens) * np.diff(edges))
    spent_s = ours.tokens * ratio(ours.of(token_seconds), ours.length_s)

    near_others = _near_other_prompts(edges, stalled, others)
    disturbed = Total.of_slices(edges, near_others * spare_s).between(ours.start_s, ours.end_s) > 0
    if disturbed.all():
        token_s = float(spare_s[near_others].sum() / (ours.tokens.sum() + others.tokens.sum()))
    else:
        token_s = float(np.median((spent_s / ours.tokens)[~disturbed]))
    usual_s = token_s * ours.tokens
    delayed = disturbed | (spent_s > _OUTLIER_FACTOR * np.maximum(usual_s, spent_s.mean() / 2))
    request_s = np.where(delayed, np.minimum(spent_s, usual_s), spent_s)
    ours_s = spare_s * np.minimum(
        ratio(ours.per_slice(edges, ratio(request_s, spent_s)), tokens), 1
    )

    left_s = (spare_s - ours_s) * near_others
    # With no stream or prefill of ours to show a stall, a wait may as well be others' decoding.
    token_cost = np.where(stepping | (tokens > 0), _MAX_TOKEN_COST, 1.0)
    return Prefills(
        request_s, ours_s, _place_others(edges, left_s, near_others, token_s * token_cost, others)
    )


def _near_other_prompts(edges: Floats, stalled: Flags, others: OtherPrompts) -> Flags:
    """Stalled slices in which a prompt was counted, or that run on into such a slice.

    A chunked prefill is counted only with its last chunk.
    """
    counted = Level.of_intervals(others.after_s, others.by_s).integral().per_slice(edges) > 0
    breaks = np.flatnonzero(~stalled & (np.diff(edges) > _NEGLIGIBLE_S))
    slices = np.arange(len(stalled))
    next_break = np.append(breaks, len(stalled) - 1)[np.searchsorted(breaks, slices)]
    next_count = np.append(np.flatnonzero(counted), len(stalled))[np.cumsum(counted) - counted]
    return np.asarray(stalled & (next_count <= next_break))


def _place_others(
    edges: Floats, left_s: Floats, near_others: Flags, token_s: Floats, others: OtherPrompts
) -> Floats:
    """Going back from each count, give its tokens the stalls that they can have caused."""
    placed_s = np.zeros_like(left_s)
    pending = len(others.tokens)
    tokens, counted_after_s = 0.0, np.inf
    previous = len(left_s)
    for index in np.flatnonzero(near_others)[::-1].tolist():
        if edges[index + 1] + _NEGLIGIBLE_S < min(counted_after_s, edges[previous]):
            tokens = 0.0
        while pending and others.by_s[pending - 1] > edges[index]:
            pending -= 1
            counted_after_s = others.after_s[pending]
            tokens += others.tokens[pending]
        placed_s[index] = min(left_s[index], tokens * token_s[index])
        tokens -= placed_s[index] / token_s[index] if token_s[index] else 0.0
        previous = index
    return placed_s
