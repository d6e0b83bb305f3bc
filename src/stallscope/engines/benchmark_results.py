"""Reads the results of `vllm bench serve` and of SGLang's `bench_serving`, saved or printed."""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from stallscope.errors import InputError
from stallscope.run.inputs import open_input
from stallscope.run.quantities import parse_number
from stallscope.run.served import Benchmark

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
        return _results(_documents(text), str(path))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); save or copy it again") from error


class TableLines:
    """Takes the tables among a file's other lines."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tables: list[dict[str, float | None]] = []
        self._table: dict[str, float | None] = {}

    def read(self, text: str) -> bool:
        for label, value in (rows := _ROW.findall(text)):
            key, table = _LABELS.get(label.lower()), self._table
            # The load is printed before a table's title too, and so after the table before it.
            if key is None or key == "completed" or (key in _OF_LOAD and "duration" in table):
                self._end_table()
            if key in _OF_LOAD or key == "completed" or (key and "completed" in self._table):
                self._table[key] = _number(value, label, self._name)
        return bool(rows)

    def close(self) -> list[BenchmarkResult]:
        self._end_table()
        return _results(iter(self._tables), self._name)

    def _end_table(self) -> None:
        if "completed" in self._table:
            if len(self._tables) <= MAX_RESULTS:
                self._tables.append(_closed(self._table))
            self._table = {}


def mean_times_ms(result: BenchmarkResult) -> tuple[float | None, float | None, float | None]:
    """TTFT, TPOT and the whole request. vLLM prints no whole, and older SGLang no TPOT."""
    ttft, tpot, e2e = (result.latency_ms.get(f"mean_{name}") for name in ("ttft", "tpot", "e2e"))
    if ttft and (steps := result.total_output_tokens / max(round(result.completed), 1) - 1) > 0:
        e2e = e2e or (tpot and ttft + tpot * steps)
        tpot = tpot or (e2e and (e2e - ttft) / steps)
    return ttft, tpot, e2e


def figures_of(result: BenchmarkResult, file: str) -> Benchmark:
    (ttft, _, e2e), count = mean_times_ms(result), max(result.completed, 1)
    return Benchmark(
        file=file,
        requests=result.completed,
        failed=result.failed or max((result.num_prompts or 0) - result.completed, 0),
        duration_s=result.duration,
        prompt_tokens=result.total_input_tokens / count,
        output_tokens=result.total_output_tokens / count,
        ttft_s=(ttft or 0) / 1000,
        decode_s=max((e2e or 0) - ttft, 0) / 1000 if ttft else 0,
        all_at_once=result.request_rate == math.inf and not result.max_concurrency,
    )


def _documents(text: str) -> Iterator[object]:
    # Unlike msgspec, this decoder takes the Infinity and NaN that both tools write.
    decoder, end, content = json.JSONDecoder(), 0, re.compile(r"\S")
    while following := content.search(text, end):
        document, end = decoder.raw_decode(text, following.start())
        yield from document if isinstance(document, list) else [document]


def _closed(table: dict[str, float | None]) -> dict[str, float | None]:
    """The releases that print a peak print the rate too, unless there is no limit to it."""
    return {"request_rate": math.inf} | table if "peak" in table else table


def _number(text: str, label: str, file: str) -> float | None:
    if (word := text.lower().rstrip(",")) in _NO_NUMBER:
        return _NO_NUMBER[word]
    if not (number := parse_number(word)):
        raise InputError(f"{file} has no number after {label!r}; paste the table as it was printed")
    return number.get(".", number.get(","))


def _results(documents: Iterator[object], file: str) -> list[BenchmarkResult]:
    results = [_result(one, file) for one in islice(documents, MAX_RESULTS + 1)]
    if len(results) > MAX_RESULTS:
        raise InputError(f"{file} is over the limit of {MAX_RESULTS:,} results")
    return results


def _result(document: object, file: str) -> BenchmarkResult:
    if isinstance(document, dict):
        named = ((_LATENCY.fullmatch(key), value) for key, value in document.items())
        known = {f"{n[1]}_{n[2]}": ms for n, ms in named if n and ms and ms == ms}
        replayed = {"request_rate": None} if document.get("request_rate") == "trace" else {}
        document = document | {"latency_ms": known} | replayed
    try:
        return msgspec.convert(document, BenchmarkResult, strict=False)
    except (msgspec.ValidationError, OverflowError) as error:
        raise InputError(f"{file} is no whole result of a serving benchmark: {error}") from error
