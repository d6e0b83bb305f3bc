"""Reads the /metrics pages that someone saved or pasted."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.engines.engine import Engine, Series, Signal
from stallscope.engines.prometheus import SignalReader, engines_in, pooled, samples_of
from stallscope.errors import InputError
from stallscope.run.saved import STARTUP_MARK, Page

MAX_PAGES = 1000

_MAX_PAGE_BYTES = 16 * 2**20
_MAX_LINES = 50_000
_MAX_VALUES = 2_000
_MAX_MODELS = 16
_TYPE = re.compile(r"\s*# TYPE \S+ (?:counter|gauge|histogram)\s*$")
# Behind what a quotation or a collector may put before it.
_SAMPLE = re.compile(
    r"(?:.{0,200}?[\s>])??(([a-z]{1,20}[:_][\w:]{1,200}(?:\{.*\})?)[ \t]+[-+.\w]{1,40})"
    r"(?: +\d+)?\s*$",
    re.ASCII,
)
_ENGINES = tuple({name.partition(":")[0] for e in WITH_METRICS for name in e.metrics.own_names})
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


class PageLines:
    """Takes the samples among a file's lines. A series that comes again begins another page."""

    def __init__(self, name: str, saved_s: float) -> None:
        self._name, self._saved_s = name, saved_s
        self._pages: list[Page] = []
        self._lines: dict[str, str] = {}
        self._bytes, self._typed = 0, False

    def read(self, text: str) -> bool:
        if text.lstrip().startswith("#"):
            self._typed = self._typed or bool(_TYPE.match(text))
            return False
        if not (("_" in text or ":" in text) and (found := _SAMPLE.match(text))):
            return False
        if found[2] in self._lines:
            self._end_page()
        self._lines[found[2]] = found[1]
        self._bytes += len(text)
        if self._bytes > _MAX_PAGE_BYTES or len(self._lines) > _MAX_LINES:
            raise InputError(
                f"{self._name} is over the limit for a page: 16 MiB and {_MAX_LINES:,} lines"
            )
        return True

    def close(self, *, whole: bool) -> list[Page]:
        if whole:
            self._end_page()
        return self._pages

    def refuse_another_exporter(self) -> None:
        """For a file in which nothing was found."""
        if self._typed and not self._lines:
            names = " or ".join(engine.name for engine in WITH_METRICS)
            raise InputError(
                f"{self._name} is a Prometheus page without the series of {names}; save the "
                "engine's own /metrics"
            )

    def _end_page(self) -> None:
        lines, self._lines, self._bytes = self._lines, {}, 0
        if not any(series.startswith(_ENGINES) for series in lines):
            return
        page = "\n".join([*lines.values(), ""]).encode()
        engines = [engine for engine in WITH_METRICS if any(samples_of(page, _names(engine)))]
        if len(engines) > 1:
            raise InputError(
                f"{self._name} has the series of several engines; save each server's own page"
            )
        if len(self._pages) == MAX_PAGES:
            raise InputError(f"{self._name} is over the limit of {MAX_PAGES:,} pages")
        self._pages += [_read(self._name, engine, page, self._saved_s) for engine in engines]


def _names(engine: Engine) -> list[str]:
    """A page that was filtered may have nothing but histograms."""
    return [name + part for name in engine.metrics.own_names for part in ("", "_count")]


def _read(file: str, engine: Engine, page: bytes, saved_s: float) -> Page:
    samples = list(samples_of(page, _names(engine)))
    reader = SignalReader(replace(engine.metrics, series=(*engine.metrics.series, *_ONLY_SAVED)))
    totals, buckets = reader.totals(page), reader.buckets(page)
    readings = {name: totals.get(name, {}) | buckets.get(name, {}) for name in totals | buckets}
    if len(values := pooled(readings)) > _MAX_VALUES:
        raise InputError(f"{file} is over the limit of {_MAX_VALUES:,} buckets")
    named = engines_in(readings)
    models = {series.labels.get("model_name", "")[:200] for series, _ in samples} - {""}
    starts = [value for _, value in samples_of(page, ["process_start_time_seconds"])]
    return Page(
        file=file,
        engine=engine.name,
        models=tuple(sorted(models)[:_MAX_MODELS]),
        started_s=starts[0] if len(starts) == 1 and 0 <= starts[0] <= 1e30 else None,
        values=_plausible(values),
        engines={name: _plausible(readings[name]) for name in named} if len(named) > 1 else {},
        marks=_marks(page, named),
        saved_s=saved_s,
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
