"""Reads the results of `vllm bench serve` and of SGLang's `bench_serving`, saved or printed."""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from stallscope.engines.logs.lines import lines_of
from stallscope.errors import InputError
from stallscope.run.inputs import open_input
from stallscope.run.quantities import parse_number

MAX_RESULT_BYTES, MAX_RESULTS = 2**28, 1000
RESULT_JSON = re.compile(rb'\A[\s[]*{.*"(?:completed|num_prompts|request_rate)"\s*:', re.DOTALL)

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_LATENCY = re.compile(r"(mean|std|p99)_(ttft|tpot|e2e)(?:l|_latency)?_ms")
_LABELS = {
    "successful requests": "completed",
    "failed requests": "failed",
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "burstiness factor": "burstiness",
    **dict.fromkeys(("traffic request rate", "request rate configured (rps)"), "request_rate"),
    **{f"{word} request concurrency": "max_concurrency" for word in ("max", "maximum")},
    **{
        f"{figure} {name} (ms)": f"{figure}_{name.replace(' ', '_')}_ms"
        for figure in ("mean", "p99")
        for name in ("ttft", "tpot", "e2el", "e2e latency")
    },
    "peak concurrent requests": "peak",
}
_OF_LOAD = ("request_rate", "max_concurrency", "burstiness")
_NO_NUMBER = {"inf": math.inf, **dict.fromkeys(("none", "not", "trace", "nan"))}
# A table that went through Markdown or a spreadsheet has further marks around its values.
_ROW = re.compile(
    rf"""(?i)serving benchmark result|({"|".join(map(re.escape, _LABELS))})"""
    r"""(?:\**:|\**\s*\|)[\s*|`",;]*([^\s*|`";]*)"""
)


class BenchmarkResult(msgspec.Struct, frozen=True, kw_only=True):
    """`request_rate` is None if it was not stated. The lists are those of `--save-detailed`.

    `latency_ms` has keys such as `mean_e2e`.
    """

    completed: _Amount
    duration: _Amount
    total_input_tokens: _Amount = 0
    total_output_tokens: _Amount = 0
    failed: _Amount | None = None
    num_prompts: _Amount | None = None
    request_rate: Annotated[float, msgspec.Meta(gt=0)] | None = None
    burstiness: float | None = None
    max_concurrency: _Amount | None = None
    ramp_up_end_rps: _Amount | None = None
    model_id: str | None = None
    backend: str | None = None
    latency_ms: dict[str, _Amount] = {}
    ttfts: list[_Amount] = []
    itls: list[list[float]] = []
    input_lens: list[_Amount] = []
    output_lens: list[_Amount] = []


def read_saved(path: Path) -> list[BenchmarkResult]:
    """One document, a list, or several in a row as `--append-result` leaves them."""
    with open_input(path, MAX_RESULT_BYTES, if_large="save it without --save-detailed") as file:
        text = file.read_all().decode(errors="replace")
    try:
        return _results(_documents(text), path)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); save or copy it again") from error


def read_printed(path: Path) -> list[BenchmarkResult]:
    """Every table among the file's other lines."""
    return _results(_tables(path), path)


def _documents(text: str) -> Iterator[object]:
    # Unlike msgspec, this decoder takes the Infinity and NaN that both tools write.
    decoder, end, content = json.JSONDecoder(), 0, re.compile(r"\S")
    while following := content.search(text, end):
        document, end = decoder.raw_decode(text, following.start())
        yield from document if isinstance(document, list) else [document]


def _tables(path: Path) -> Iterator[dict[str, float | None]]:
    table: dict[str, float | None] = {}
    for line in lines_of(path):
        for label, value in _ROW.findall(line):
            key = _LABELS.get(label.lower())
            # The load is printed before a table's title too, and so after the table before it.
            ends = key is None or key == "completed" or (key in _OF_LOAD and "duration" in table)
            if ends and "completed" in table:
                yield _closed(table)
                table = {}
            if key in _OF_LOAD or key == "completed" or (key and "completed" in table):
                table[key] = _number(value, label, path)
    if "completed" in table:
        yield _closed(table)


def _closed(table: dict[str, float | None]) -> dict[str, float | None]:
    """The releases that print a peak print the rate too, unless there is no limit to it."""
    return {"request_rate": math.inf} | table if "peak" in table else table


def _number(text: str, label: str, path: Path) -> float | None:
    if (word := text.lower().rstrip(",")) in _NO_NUMBER:
        return _NO_NUMBER[word]
    if not (number := parse_number(word)):
        raise InputError(f"{path} has no number after {label!r}; paste the table as it was printed")
    return number.get(".", number.get(","))


def _results(documents: Iterator[object], path: Path) -> list[BenchmarkResult]:
    results = [_result(one, path) for one in islice(documents, MAX_RESULTS + 1)]
    if len(results) > MAX_RESULTS:
        raise InputError(f"{path} is over the limit of {MAX_RESULTS:,} results")
    return results


def _result(document: object, path: Path) -> BenchmarkResult:
    if isinstance(document, dict):
        named = ((_LATENCY.fullmatch(key), value) for key, value in document.items())
        known = {f"{n[1]}_{n[2]}": ms for n, ms in named if n and ms and ms == ms}
        replayed = {"request_rate": None} if document.get("request_rate") == "trace" else {}
        document = document | {"latency_ms": known} | replayed
    try:
        return msgspec.convert(document, BenchmarkResult, strict=False)
    except (msgspec.ValidationError, OverflowError) as error:
        raise InputError(f"{path} is no whole result of a serving benchmark: {error}") from error
