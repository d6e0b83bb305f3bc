"""How much of the prompts the server found in its prefix cache, against what the load shared."""

import msgspec
import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.manifest import Manifest
from stallscope.signals.counters import Counters
from stallscope.signals.requests import Requests


class PrefixCache(msgspec.Struct, frozen=True):
    """Shares of the prompt tokens. `shared_share` is what earlier prompts of a stage held too.

    `source` is `usage` for this load's own requests, or `metrics` for those of all clients.
    """

    state: str
    hit_share: float | None
    source: str | None
    shared_share: float | None


def prefix_cache(manifest: Manifest, ok: Requests, metrics: Counters) -> PrefixCache:
    state = manifest.caches.prefix
    reported = ok.where((ok.cached_tokens >= 0) & (ok.prompt_tokens > 0))
    # A chat template is the same in every prompt, so it counts as shared.
    sizes = np.fmax(ok.prompt_tokens, ok.asked_prompt_tokens)
    own = (ok.asked_prompt_tokens - ok.shared_tokens).sum()
    shared = float(np.clip(1 - own / sizes.sum(), 0, 1)) if own >= 0 and sizes.sum() > 0 else None
    if len(reported):
        # Some servers leave the count out when nothing was cached.
        hits = reported.cached_tokens.sum() / np.nansum(ok.prompt_tokens)
        return PrefixCache(state, float(hits), "usage", shared)
    return counted_cache(state, metrics, shared)


def counted_cache(state: str, counters: Counters, shared: float | None = None) -> PrefixCache:
    if not (queried := counters.gained(Signal.CACHE_QUERY_TOKENS)):
        return PrefixCache(state, None, None, shared)
    hits = counters.gained(Signal.CACHE_HIT_TOKENS)
    return PrefixCache(state, min(hits / queried, 1.0), "metrics", shared)
