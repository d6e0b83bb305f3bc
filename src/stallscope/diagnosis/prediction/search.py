"""The slots, tokens of a step and KV cache with which a server meets an objective at the most."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from statistics import fmean

from msgspec import structs

from stallscope.diagnosis.prediction.capacity import Traffic, greatest_rate
from stallscope.diagnosis.prediction.limits import MOST_SLOTS, divides_cache
from stallscope.diagnosis.prediction.results import MeasuredRange, Settings
from stallscope.diagnosis.prediction.simulation import Server
from stallscope.engines.catalogue import engine_named
from stallscope.engines.knobs import UNIFIED, UNIFIED_TOKENS
from stallscope.run.experiment import Change
from stallscope.run.manifest import Slo

# A smaller gain is within the error of the search.
_WORTH_CHANGING = 1.05
_BATCH_TOKENS = tuple(2**power for power in range(5, 15))
# Batches this many times the largest that was timed are too far from the evidence to advise.
_FURTHEST = 4
_MOST_CHUNKS = 32


def best_settings(
    server: Server, traffic: Traffic, slo: Slo, seen: MeasuredRange, fixed: Collection[str]
) -> Settings:
    """Changes one setting at a time, of one replica. A cache is at most doubled."""

    @cache
    def rate(settings: Settings) -> float:
        return greatest_rate(replace(server, settings=settings), traffic, slo, 1.03) or 0.0

    prompt_tokens = fmean(job.prompt_tokens for job in traffic.at_unit_rate(traffic.requests).jobs)
    best = start = structs.replace(server.settings, replicas=1)
    for name in ("slots", "batch_tokens", "kv_tokens", "slots", "batch_tokens"):
        tried = [] if name in fixed else list(_variations(server, start, best, name, seen))
        if name == "batch_tokens":
            tried = [
                one for one in tried if (one.batch_tokens or 0) * _MOST_CHUNKS >= prompt_tokens
            ]
        most = max(map(rate, tried), default=0.0)
        if most > _WORTH_CHANGING * rate(best):
            nearly = (one for one in tried if rate(one) * 1.03 >= most)
            best = min(nearly, key=lambda one: _distance(one, start, name))
    return structs.replace(best, replicas=server.settings.replicas)


def change_to(settings: Settings, server: Server) -> Change:
    """From the settings that the run had."""
    basis, change = server.basis, Change()
    knobs, stated = engine_named(basis.engine).knobs, dict(basis.settings)
    stated |= {"slots": str(settings.slots)} if settings.slots else {}
    slots_changed = settings.slots != basis.recorded.slots
    if "context_per_slot" in stated:
        stated["context_per_slot"] = str(int(basis.context_tokens(settings)))
        if UNIFIED_TOKENS in stated:
            stated |= {UNIFIED: "on", UNIFIED_TOKENS: str(settings.kv_tokens)}
        slots_changed |= settings.kv_tokens != basis.recorded.kv_tokens
    for knob, value, changed in (
        (knobs.slots, settings.slots, slots_changed),
        (
            knobs.step_tokens,
            settings.batch_tokens,
            settings.batch_tokens != basis.recorded.batch_tokens,
        ),
        (knobs.kv_tokens, settings.kv_tokens, settings.kv_tokens != basis.recorded.kv_tokens),
    ):
        if value and changed:
            change += knob(value, stated) or Change()
    return change


def _variations(
    server: Server, start: Settings, best: Settings, name: str, seen: MeasuredRange
) -> Iterator[Settings]:
    values: list[int] = []
    if name == "slots":
        most = min(_FURTHEST * seen.batch, best.batch_tokens or MOST_SLOTS, MOST_SLOTS)
        values = [2**power for power in range(13) if most / 256 <= 2**power <= most]
    elif name == "batch_tokens":
        values = [size for size in _BATCH_TOKENS if size >= (best.slots or seen.batch)]
    elif start.kv_tokens and not divides_cache(server.basis.settings):
        values = [2 * start.kv_tokens]
    return (structs.replace(best, **{name: value}) for value in values)


def _distance(one: Settings, start: Settings, name: str) -> float:
    ratio: float = getattr(one, name) / (getattr(start, name) or MOST_SLOTS)
    return max(ratio, 1 / ratio)
