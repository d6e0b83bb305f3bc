"""The prompt tokens that each request found cached, on a server that does not report them.

Fitted as if they had been prefilled, they would make every prefill look cheaper than it is.
"""

from dataclasses import replace

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.manifest import Workload
from stallscope.run.reader import Run
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Floats, groups, ratio
from stallscope.signals.settings import caches_prefixes, every_setting

_OTHERS_SHARE = 0.1


def with_cached_tokens(run: Run, sent: Requests) -> Requests:
    """The engine's count of hits goes first to the prefixes that the load shared. Without that
    count they are all taken to have hit."""
    workload = run.manifest.workload
    if not np.isnan(sent.cached_tokens).all():
        return sent
    if workload.cache == "cold" or not caches_prefixes(every_setting(run)):
        return replace(sent, cached_tokens=np.zeros(len(sent)))
    most = (prompt_sizes(sent) - 1).clip(min=0) * sent.answered
    cached, metrics = np.minimum(_shared_before(workload, sent), most), Metrics(run)
    if queried := metrics.gained(Signal.CACHE_QUERY_TOKENS):
        hits, ours = metrics.gained(Signal.CACHE_HIT_TOKENS), (most + sent.answered).sum()
        cached *= min(float(ratio(hits, cached.sum())), 1.0)
        if queried < (1 + _OTHERS_SHARE) * ours:
            # The rest is of a template, or of what a dataset's texts have in common.
            found = cached > 0 if cached.any() else sent.answered & (sent.stage >= 0)
            cached = np.minimum(cached + found * ratio(hits - cached.sum(), found.sum()), most)
    return replace(sent, cached_tokens=cached)


def _shared_before(workload: Workload, sent: Requests) -> Floats:
    """In each stage, the first request with a prefix has to prefill it."""
    shared = np.nan_to_num(sent.shared_tokens).clip(min=0)
    for spec in workload.classes if workload.cache != "warm" else ():
        own = np.flatnonzero((sent.class_name == spec.name) & (sent.turn == 0))
        own = own[np.argsort(sent.first_s[own], kind="stable")]
        for rows in groups(sent.stage[own]).values():
            shared[own[rows[: spec.prefixes]]] = 0
    return shared
