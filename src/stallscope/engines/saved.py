"""Reads a /metrics page that someone saved to a file."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.engines.engine import Engine, Series, Signal
from stallscope.engines.logs.lines import ANSI_ESCAPE, open_log
from stallscope.engines.prometheus import SignalReader, engines_in, pooled, samples_of
from stallscope.errors import InputError
from stallscope.run.saved import STARTUP_MARK, Page

MAX_PAGE_BYTES = 16 * 2**20

_MAX_LINES = 50_000
_MAX_VALUES = 2_000
_MAX_MODELS = 16
_ANY_PAGE = re.compile(rb"^# TYPE \S+ (?:counter|gauge|histogram)$", re.M)
# A live run has no use for these: it knows its own prompts.
_ONLY_SAVED = (
    Series(Signal.COMPUTED_PROMPT_TOKENS, "vllm:request_prefill_kv_computed_tokens"),
    Series(Signal.PROMPT_TOKENS, "vllm:request_prompt_tokens", "sglang:prompt_tokens_histogram"),
    Series(Signal.PREFILL_S, "sglang:per_stage_req_latency_seconds", stage="prefill_forward"),
)
# Series that stay constant while a server runs. With several API servers, vLLM lacks the first.
_CONSTANT = {
    STARTUP_MARK: ("vllm:num_preemptions_created", "sglang:startup_time_seconds"),
    "cache": ("vllm:cache_config_info", "sglang:max_total_num_tokens"),
}


def read_page(path: Path) -> Page | None:
    """None for a file that is not a page at all, and so may be a log."""
    text = _beginning(path)
    lines = ANSI_ESCAPE.sub("", text).split("\n", _MAX_LINES)
    page = "\n".join(line.strip() for line in lines[:_MAX_LINES]).encode()
    engines = [engine for engine in WITH_METRICS if any(samples_of(page, _names(engine)))]
    if not engines:
        if _ANY_PAGE.search(page):
            names = " or ".join(engine.name for engine in WITH_METRICS)
            raise InputError(
                f"{path} is a Prometheus page without the series of {names}; save the engine's "
                "own /metrics"
            )
        return None
    if len(text) > MAX_PAGE_BYTES or len(lines) > _MAX_LINES:
        raise InputError(f"{path} is over the limit for a page: 16 MiB and {_MAX_LINES:,} lines")
    if len(engines) > 1:
        raise InputError(f"{path} has the series of several engines; save each server's own page")
    return _read(path, engines[0], page)


def _names(engine: Engine) -> list[str]:
    """A page that was filtered may have nothing but histograms."""
    return [name + part for name in engine.metrics.own_names for part in ("", "_count")]


def _beginning(path: Path) -> str:
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110
        raise InputError(f"{path} is not a regular file; save the page or the log to one")
    with open_log(path) as file:
        if not (text := file.text().read(MAX_PAGE_BYTES + 1)):
            raise InputError(f"{path} is empty; save the page or the log again")
        # A truncated log is still of use, but a truncated page is not.
        return "" if file.truncated else text


def _read(path: Path, engine: Engine, page: bytes) -> Page:
    samples = list(samples_of(page, _names(engine)))
    if len({(series.name, *series.labels.items()) for series, _ in samples}) < len(samples):
        raise InputError(f"{path} holds more than one page; save each to a file of its own")
    reader = SignalReader(replace(engine.metrics, series=(*engine.metrics.series, *_ONLY_SAVED)))
    totals, buckets = reader.totals(page), reader.buckets(page)
    readings = {name: totals.get(name, {}) | buckets.get(name, {}) for name in totals | buckets}
    if len(values := pooled(readings)) > _MAX_VALUES:
        raise InputError(f"{path} is over the limit of {_MAX_VALUES:,} buckets")
    named = engines_in(readings)
    models = {series.labels.get("model_name", "")[:200] for series, _ in samples} - {""}
    starts = [value for _, value in samples_of(page, ["process_start_time_seconds"])]
    return Page(
        file=os.fsencode(path).decode(errors="replace"),
        engine=engine.name,
        models=tuple(sorted(models)[:_MAX_MODELS]),
        started_s=starts[0] if len(starts) == 1 and 0 <= starts[0] <= 1e30 else None,
        values=_plausible(values),
        engines={name: _plausible(readings[name]) for name in named} if len(named) > 1 else {},
        marks=_marks(page, named),
        saved_s=path.stat().st_mtime,
    )


def _plausible(values: Mapping[str, float]) -> dict[str, float]:
    return {name: v for name, v in values.items() if 0 <= v <= 1e30 and len(name) < 100}


def _marks(page: bytes, engines: list[str]) -> dict[str, str]:
    constants = {"engines": engines}
    for name, series in _CONSTANT.items():
        constants[name] = sorted(
            repr((sorted(sample.labels.items()), value))
            for sample, value in samples_of(page, series)
        )
    return {
        name: hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        for name, facts in constants.items()
        if facts
    }
