"""The load's requests as OpenTelemetry spans, in the JSON form of OTLP."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec
import numpy as np

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.exports.request_phases import request_budgets_ms, request_spans
from stallscope.run.manifest import Manifest
from stallscope.run.reader import Run
from stallscope.signals.requests import Requests
from stallscope.version import __version__

# Under 1 MB, which is what proxies let through by default.
_BATCH_REQUESTS = 128
_INTERNAL, _CLIENT = 1, 3
_ERROR = 2
_OPERATIONS = {"completions": "text_completion", "embeddings": "embeddings", "rerank": "rerank"}

_Attributes = list[dict[str, object]]


class _Span(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Ids are hexadecimal, and 64-bit integers are strings."""

    trace_id: str
    span_id: str
    name: str
    kind: int
    start_time_unix_nano: str
    end_time_unix_nano: str
    parent_span_id: str = ""
    attributes: _Attributes = []
    status: dict[str, int] = {}


@dataclass(frozen=True)
class Batch:
    """The body of one export request."""

    spans: int
    body: bytes


def span_batches(run: Run, sent: Requests, seen: LoadEvidence | None) -> Iterator[Batch]:
    """A trace for each request. Its ids follow from the run, so a second export has the same."""
    load = sent.load()
    traces = _Traces(run, load, seen)
    resource = _attributes({"service.name": "stallscope", "stallscope.run": traces.run_id})
    scope = {"name": "stallscope", "version": __version__}
    for start in range(0, len(load), _BATCH_REQUESTS):
        rows = range(start, min(start + _BATCH_REQUESTS, len(load)))
        spans = [span for row in rows for span in traces.spans(row)]
        scoped = [{"scope": scope, "spans": spans}]
        body = {"resourceSpans": [{"resource": {"attributes": resource}, "scopeSpans": scoped}]}
        yield Batch(len(spans), msgspec.json.encode(body))


class _Traces:
    def __init__(self, run: Run, load: Requests, seen: LoadEvidence | None) -> None:
        self._manifest = manifest = run.manifest
        self._load, self._ok, self._spans = load, load.ok, request_spans(run, load, seen)
        self._first_phase = np.searchsorted(self._spans.phases.owner, np.arange(len(load) + 1))
        self._budgets_ms = request_budgets_ms(load, seen.timeline) if seen else {}
        self._by_class = _class_attributes(manifest)
        self.run_id = _id(8, manifest.started_ns, manifest.wall_clock.offset_ns)

    def spans(self, row: int) -> Iterator[_Span]:
        spans, phases = self._spans, self._spans.phases
        trace_id = _id(16, self.run_id, self._load.id[row])
        root_id, facts = _id(8, trace_id), self._facts(row)
        yield _Span(
            trace_id,
            root_id,
            f"{facts['gen_ai.operation.name']} {facts['gen_ai.request.model']}",
            _CLIENT,
            *self._unix_ns(spans.start_ns[row], spans.end_ns[row]),
            attributes=_attributes(facts),
            status={} if self._ok[row] else {"code": _ERROR},
        )
        for index in range(self._first_phase[row], self._first_phase[row + 1]):
            times = self._unix_ns(phases.start_ns[index], phases.end_ns[index])
            yield _Span(
                trace_id, _id(8, trace_id, index), phases.name[index], _INTERNAL, *times, root_id
            )

    def _facts(self, row: int) -> dict[str, object]:
        load, class_name = self._load, self._load.class_name[row]
        return {
            **self._by_class.get(class_name, self._by_class[None]),
            "gen_ai.request.max_tokens": _count(load.asked_tokens[row] / load.choices[row]),
            "gen_ai.usage.input_tokens": _count(load.prompt_tokens[row]),
            "gen_ai.usage.cache_read.input_tokens": _count(load.cached_tokens[row]),
            "gen_ai.usage.output_tokens": _count(load.tokens[row]),
            "gen_ai.response.time_to_first_chunk": float(load.first_s[row] - load.sent_s[row]),
            "error.type": load.failure[row] or None,
            "stallscope.request": int(load.id[row]),
            "stallscope.stage": int(load.stage[row]),
            "stallscope.class_name": class_name or None,
            "stallscope.phases_from": self._spans.basis[row],
        } | {
            f"stallscope.{name}": round(float(ms[row]), 3)
            for name, ms in self._budgets_ms.items()
            if ms[row] >= 0.0005
        }

    def _unix_ns(self, start_ns: int, end_ns: int) -> tuple[str, str]:
        offset_ns = self._manifest.wall_clock.offset_ns
        return str(int(start_ns) + offset_ns), str(int(end_ns) + offset_ns)


def _class_attributes(manifest: Manifest) -> dict[str | None, dict[str, object]]:
    """Under None, those of a run that is older than classes."""
    server = urlsplit(manifest.server.url)
    common: dict[str, object] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": manifest.server.engine,
        "gen_ai.request.model": manifest.workload.model,
        "server.address": server.hostname,
        "server.port": server.port,
    }
    by_class: dict[str | None, dict[str, object]] = {None: common}
    for spec in manifest.workload.classes:
        by_class[spec.name] = common | {
            "gen_ai.operation.name": _OPERATIONS.get(spec.endpoint, "chat"),
            "gen_ai.request.model": spec.model or manifest.workload.model,
        }
    return by_class


def _attributes(facts: Mapping[str, object]) -> _Attributes:
    """What is not known is left out."""
    return [{"key": key, "value": value} for key, fact in facts.items() if (value := _value(fact))]


def _value(fact: object) -> dict[str, object] | None:
    if isinstance(fact, float):
        return {"doubleValue": fact} if math.isfinite(fact) else None
    kind = "intValue" if isinstance(fact, int) else "stringValue"
    return None if fact is None else {kind: str(fact)}


def _count(value: float) -> int | None:
    return None if math.isnan(value) else round(value)


def _id(size_bytes: int, *parts: object) -> str:
    return hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=size_bytes).hexdigest()
