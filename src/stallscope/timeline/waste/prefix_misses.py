"""Prefix-cache misses: prompt tokens that the engine prefilled although it had seen them."""

from dataclasses import dataclass, replace

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.manifest import RequestClass
from stallscope.run.reader import Run
from stallscope.run.tables import PromptMatch
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Flags, Floats, groups, ratio
from stallscope.timeline.prefill import PrefillWindows
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

# A cache holds whole blocks, and a text may be cut into other tokens where two parts meet.
_LEAST_SLACK_TOKENS = 16


@dataclass(frozen=True)
class PrefixReuse:
    """Tokens of each request.

    `shared` is the prefix in common with an earlier prompt, of which `cached` hit the prefix cache.
    Earlier prompts also held the `displaced` tokens, but after something that differs.
    """

    prompt: Floats
    shared: Floats
    cached: Floats
    missed: Floats
    displaced: Floats


def find_reuse(run: Run, timeline: RequestTimeline, metrics: Metrics) -> PrefixReuse | None:
    """None if the engine does not report cached tokens, or the load bypassed the cache."""
    requests, workload = timeline.requests, run.manifest.workload
    if workload.cache == "cold":
        return None
    prompt = prompt_sizes(requests)
    shared, repeated_share = requests.shared_tokens.copy(), np.zeros(len(requests))
    for spec in workload.classes:
        ours = requests.class_name == spec.name
        first_turn = ours & (requests.turn == 0)
        matching, repeated = _dataset_shares(run, spec.name)
        # A trace's blocks count as shared also when they come for the first time.
        shared[first_turn] = np.maximum(spec.prefix_tokens, matching * prompt)[first_turn]
        repeated_share[first_turn] = ratio(repeated, 1 - matching)
        if workload.cache != "warm":
            unseen = _before_prefix_was_cached(timeline, spec) & first_turn
            shared[unseen] = repeated_share[unseen] = 0
    shared = np.minimum(shared, prompt)
    if (cached := _cached_tokens(requests, shared, metrics)) is None:
        return None
    block = run.manifest.server.settings.get("block_size", "")
    slack = max(_LEAST_SLACK_TOKENS, int(block[:9]) if block.isdecimal() else 0)
    missed = np.where(shared - cached > slack, shared - cached - slack / 2, 0.0)
    # A chat template's opening is in the prompt, and cached, but is not in the dataset's text.
    displaced = repeated_share.clip(max=1) * (prompt - np.maximum(shared, cached)).clip(min=0)
    displaced = np.where(displaced > slack, displaced - slack / 2, 0.0)
    return PrefixReuse(prompt, shared, cached, missed, displaced)


def with_prefix_misses(timeline: RequestTimeline, reuse: PrefixReuse) -> RequestTimeline:
    computed = (reuse.prompt - reuse.cached).clip(min=1)
    # However few tokens are left, they take a step.
    most = 1 - np.maximum(1 / computed, ratio(timeline.step_cost.base_s, timeline.prefill_s))
    spared = np.minimum((reuse.missed + reuse.displaced) / computed, most).clip(min=0)
    if not spared.any():
        return timeline
    windows = PrefillWindows(timeline.admission.started_s, timeline.times.first_s, computed)
    share = ratio(windows.per_slice(timeline.edges, spared), windows.per_slice(timeline.edges))
    for prefill in (State.PREFILL, State.LONG_PREFILL):
        timeline = timeline.relabelled(prefill, State.PREFIX_MISS, share)
    return replace(timeline, cacheable_s=timeline.prefill_s * spared)


def _dataset_shares(run: Run, class_name: str) -> tuple[float, float]:
    rows = [row for row in run.rows(PromptMatch) if row.class_name == class_name and row.chars > 0]
    shares = [(row.matching_chars / row.chars, row.repeated_chars / row.chars) for row in rows]
    matching, repeated = np.median(shares or [(0, 0)], axis=0).clip(0, 1)
    return float(matching), float(repeated)


def _before_prefix_was_cached(timeline: RequestTimeline, spec: RequestClass) -> Flags:
    """Those that started before any request with their prefix had been prefilled."""
    requests, first = timeline.requests, np.zeros(len(timeline.requests), bool)
    first_turn = np.flatnonzero((requests.class_name == spec.name) & (requests.turn == 0))
    for rows in groups(requests.stage[first_turn]).values():
        members = first_turn[rows]
        members = members[np.argsort(requests.scheduled_s[members], kind="stable")]
        cached_by_s = timeline.times.first_s[members[: spec.prefixes]]
        own = np.arange(len(members)) % len(cached_by_s)
        first[members] = timeline.admission.slot_s[members] <= cached_by_s[own]
    return first


def _cached_tokens(requests: Requests, shared: Floats, metrics: Metrics) -> Floats | None:
    if not np.isnan(requests.cached_tokens).all():
        return np.nan_to_num(requests.cached_tokens)
    if Signal.CACHE_HIT_TOKENS not in metrics.series:
        return None
    # Other clients' hits are in the count, so this errs towards no miss.
    return shared * min(float(ratio(metrics.gained(Signal.CACHE_HIT_TOKENS), shared.sum())), 1.0)
