"""An engine's limits and its way of scheduling, from its settings and what it was seen to do."""

import math
from collections.abc import Mapping

from msgspec import structs

from stallscope.diagnosis.prediction.results import Settings
from stallscope.engines.catalogue import engine_named
from stallscope.engines.defaults import defaults_of
from stallscope.engines.engine import Signal
from stallscope.engines.knobs import UNIFIED, UNIFIED_TOKENS
from stallscope.run.model import ModelShape
from stallscope.run.probe_tables import Setting
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Level
from stallscope.signals.settings import caches_prefixes, number_in, tokens_in_blocks
from stallscope.whatif.fitted.kv_use import fit_kv_use, kv_readings, kv_use_by_shape
from stallscope.whatif.jobs import KvUse, Limits

# Stand-ins for limits that are not known.
MOST_SLOTS, MOST_BATCH_TOKENS = 4096, 2**17


def schedules_ahead(engine: str, settings: Mapping[str, str]) -> bool:
    """On a GPU."""
    told_off = settings.get("async_scheduling") == "off" or settings.get(Setting.OVERLAP) == "0"
    return engine_named(engine).overlaps_steps and not told_off


def divides_cache(settings: Mapping[str, str]) -> bool:
    """Whether each slot has a part of the KV cache to itself."""
    return "context_per_slot" in settings and UNIFIED_TOKENS not in settings


def as_seen(settings: Mapping[str, str], sent: Requests) -> Mapping[str, str]:
    """A cache that was only assumed to be unified is not, if it held more than its size."""
    if UNIFIED in settings or UNIFIED_TOKENS not in settings:
        return settings
    answered = sent.where(sent.answered)
    held = Level.of_intervals(answered.first_s, answered.last_s, prompt_sizes(answered))
    if held.levels.max(initial=0) <= number_in(settings, UNIFIED_TOKENS):
        return settings
    return {name: value for name, value in settings.items() if name != UNIFIED_TOKENS}


def shared_kv_tokens(settings: Mapping[str, str]) -> float:
    """Of a cache that requests may have to wait for. They never do for llama.cpp's."""
    waits = "context_per_slot" not in settings
    return number_in(settings, Setting.KV_TOKENS) * waits or math.inf


def stated_kv_use(stated: Mapping[str, str], shape: ModelShape | None, engines: int) -> KvUse:
    """The stated blocks may be those of several engines together."""
    block, pool = _block_tokens(stated), tokens_in_blocks(stated) * (engines == 1)
    return kv_use_by_shape(shape, pool and number_in(stated, Setting.KV_TOKENS) / pool, block)


def measured_kv_use(
    stated: Mapping[str, str], shape: ModelShape | None, metrics: Metrics, requests: Requests
) -> KvUse | None:
    """A gauge that lags, or is the fullest of several engines, may be of other requests."""
    block, size = _block_tokens(stated), shared_kv_tokens(stated)
    usage, running = (metrics.series.get(one) for one in (Signal.KV_USAGE, Signal.RUNNING))
    readings = []
    if usage and running and size < math.inf and not (metrics.gauges_lag or metrics.engines):
        readings = kv_readings(requests, usage, running, size)
    return fit_kv_use(readings, shape, block)


def recorded_settings(
    engine: str,
    settings: Mapping[str, str],
    slots_seen: int | None,
    batch_tokens_seen: int | None,
    replicas: int = 1,
) -> Settings:
    """What the engine states, else what it was seen to do, else its default."""
    name, flag = next(iter(engine_named(engine).knobs.step_limits.items()), ("", ""))
    stated = number_in(settings, Setting.STEP_TOKENS) or number_in(settings, name)
    batch_tokens = stated or batch_tokens_seen or number_in(defaults_of(engine).values, flag)
    slots = number_in(settings, Setting.SLOTS)
    slots = min(slots or MOST_SLOTS, slots_seen) if slots_seen else slots
    kv_tokens = number_in(settings, Setting.KV_TOKENS) or number_in(settings, UNIFIED_TOKENS)
    kv_tokens = kv_tokens or slots * number_in(settings, "context_per_slot")
    return Settings(slots or None, batch_tokens or None, kv_tokens or None, replicas)


def stated_limits(
    engine: str, stated: Mapping[str, str], recorded: Settings, kv_use: KvUse
) -> Limits:
    limits = Limits(
        MOST_SLOTS,
        kv_use=kv_use,
        block_tokens=_block_tokens(stated),
        mixed_steps=engine_named(engine).mixes_steps(stated),
        reserves_answers=engine_named(engine).reserves_answers,
        caches_prefixes=caches_prefixes(stated),
        equal_passes=divides_cache(stated),
        fails_when_full=UNIFIED_TOKENS in stated,
    )
    return with_settings(limits, recorded)


def with_settings(limits: Limits, given: Settings) -> Limits:
    return structs.replace(
        limits,
        slots=min(given.slots or MOST_SLOTS, MOST_SLOTS),
        batch_tokens=min(given.batch_tokens or MOST_BATCH_TOKENS, MOST_BATCH_TOKENS),
        kv_tokens=given.kv_tokens or math.inf,
    )


def _block_tokens(stated: Mapping[str, str]) -> int:
    return number_in(stated, "block_size") or number_in(stated, "page_size")
