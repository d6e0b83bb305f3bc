"""Running totals of what an engine logs while it serves, in constant memory."""

from collections import Counter
from typing import NamedTuple

from stallscope.run.startup import Level, Reports, Timings

_FULL_KV = 0.9
_MAX_ENGINES = 1024


class Report(NamedTuple):
    """One periodic stats line. `deferred` requests are not among the `waiting`."""

    running: int
    waiting: int
    deferred: int
    kv_usage: float
    output_tokens_per_s: float
    prompt_tokens_per_s: float | None = None


class _Gauge:
    def __init__(self) -> None:
        self.count, self._sum, self._max = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count, self._sum, self._max = self.count + 1, self._sum + value, max(self._max, value)

    def level(self) -> Level:
        return Level(self._sum / max(self.count, 1), self._max)


class _EngineTally:
    def __init__(self) -> None:
        self._lines = self._queued = self._queued_on_full_kv = 0
        self._gauges = {name: _Gauge() for name in Report._fields}

    def add(self, report: Report) -> None:
        self._lines += 1
        if not any(report._replace(kv_usage=0)):
            return
        self._queued += report.waiting > 0
        self._queued_on_full_kv += report.waiting > 0 and report.kv_usage >= _FULL_KV
        for gauge, value in zip(self._gauges.values(), report, strict=True):
            if value is not None:
                gauge.add(value)

    def reports(self) -> Reports:
        levels = {name: gauge.level() for name, gauge in self._gauges.items()}
        if not self._gauges["prompt_tokens_per_s"].count:
            del levels["prompt_tokens_per_s"]
        return Reports(
            count=self._lines,
            busy=self._gauges["running"].count,
            queued=self._queued,
            queued_on_full_kv=self._queued_on_full_kv,
            **levels,
        )


class Tally:
    def __init__(self) -> None:
        self.preemptions = self.compiles = self.aborted = 0
        self.prefix_hit_share: float | None = None
        self.tokens: Counter[str] = Counter()
        self.statuses: Counter[int] = Counter()
        self._engines: dict[str, _EngineTally] = {}
        self._requests = 0
        self._prefill_s = self._decode_s = 0.0

    @property
    def has_served(self) -> bool:
        return bool(self._engines or self._requests or self.statuses)

    def report(self, engine: str, report: Report) -> None:
        if engine not in self._engines and len(self._engines) < _MAX_ENGINES:
            self._engines[engine] = _EngineTally()
        if engine in self._engines:
            self._engines[engine].add(report)

    def prefill(self, seconds: float, tokens: int) -> None:
        self._prefill_s += seconds
        self.tokens["prompt"] += tokens

    def decode(self, seconds: float, tokens: int) -> None:
        self._requests += 1
        self._decode_s += seconds
        self.tokens["output"] += tokens

    def reports(self) -> dict[str, Reports]:
        return {name: self._engines[name].reports() for name in sorted(self._engines)}

    def timings(self) -> Timings | None:
        if not self._requests:
            return None
        prompt, output = self.tokens["prompt"], self.tokens["output"]
        return Timings(self._requests, prompt, self._prefill_s, output, self._decode_s)
