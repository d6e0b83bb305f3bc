"""Reads a /metrics page that someone saved to a file."""

import gzip
import io
import os
import re
import stat
import zlib
from dataclasses import replace
from pathlib import Path

from stallscope.engines.catalogue import KNOWN
from stallscope.engines.engine import Engine, Series, Signal
from stallscope.engines.prometheus import SignalReader, pooled, samples_of
from stallscope.errors import InputError
from stallscope.run.saved import Page

MAX_PAGE_BYTES = 16 * 2**20

_MOST_LINES = 50_000
_MOST_VALUES = 2_000
_MOST_MODELS = 16
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")
_ANY_PAGE = re.compile(rb"^# TYPE \S+ (?:counter|gauge|histogram)$", re.M)
# Histograms of the prompts' lengths. A live run has no use for them: it knows its own prompts.
_LENGTHS = (
    Series(Signal.COMPUTED_PROMPT_TOKENS, "vllm:request_prefill_kv_computed_tokens"),
    Series(Signal.PROMPT_TOKENS, "vllm:request_prompt_tokens", "sglang:prompt_tokens_histogram"),
)


def read_page(path: Path) -> Page | None:
    """None for a file that is not a page at all, and so may be a log."""
    data = _beginning(path)
    text = _COLOUR.sub("", data.decode("utf-8-sig", "replace"))
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n", _MOST_LINES)
    page = "\n".join(line.strip() for line in lines[:_MOST_LINES]).encode()
    engines = [engine for engine in KNOWN if any(samples_of(page, _names(engine)))]
    if not engines:
        if _ANY_PAGE.search(page):
            raise InputError(
                f"{path} is a Prometheus page without the series of "
                f"{' or '.join(engine.name for engine in KNOWN)}; save the engine's own /metrics"
            )
        return None
    if len(data) > MAX_PAGE_BYTES or len(lines) > _MOST_LINES:
        raise InputError(f"{path} is over the limit for a page: 16 MiB and {_MOST_LINES:,} lines")
    if len(engines) > 1:
        raise InputError(f"{path} has the series of several engines; save each server's own page")
    return _read(path, engines[0], page)


def _names(engine: Engine) -> list[str]:
    """A page that was filtered may have nothing but histograms."""
    return [name + part for name in engine.metrics.own_names for part in ("", "_count")]


def _beginning(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file; save the page or the log to one")
        with path.open("rb") as file:
            if not file.peek(1):
                raise InputError(f"{path} is empty; save the page or the log again")
            packed = file.peek(2).startswith(b"\x1f\x8b")
            stream: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if packed else file
            return stream.read(MAX_PAGE_BYTES + 1)
    except EOFError:
        # A packed log may still be being written. A page that is cut is of no use.
        return b""
    except (OSError, ValueError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from error


def _read(path: Path, engine: Engine, page: bytes) -> Page:
    samples = list(samples_of(page, _names(engine)))
    if len({(series.name, *series.labels.items()) for series, _ in samples}) < len(samples):
        raise InputError(f"{path} holds more than one page; save each to a file of its own")
    reader = SignalReader(replace(engine.metrics, series=(*engine.metrics.series, *_LENGTHS)))
    values = pooled(reader.totals(page)) | pooled(reader.buckets(page))
    if len(values) > _MOST_VALUES:
        raise InputError(f"{path} is over the limit of {_MOST_VALUES:,} buckets")
    models = {series.labels.get("model_name", "")[:200] for series, _ in samples} - {""}
    starts = [value for _, value in samples_of(page, ["process_start_time_seconds"])]
    return Page(
        file=os.fsencode(path).decode(errors="replace"),
        engine=engine.name,
        models=tuple(sorted(models)[:_MOST_MODELS]),
        started_s=starts[0] if len(starts) == 1 and 0 <= starts[0] <= 1e30 else None,
        values={name: v for name, v in values.items() if 0 <= v <= 1e30 and len(name) < 100},
    )
