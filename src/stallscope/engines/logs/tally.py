"""Running totals of what an engine logs while it serves, and its series, in bounded memory."""

from collections import Counter
from statistics import median_low
from typing import Generic

from msgspec.structs import replace

from stallscope.run.served import RUN_ROWS, Report, Request, Row, Series
from stallscope.run.startup import Level, Reports, Timings

_FULL_KV = 0.9
_MAX_ENGINES, _MAX_ROWS = 256, 2048
_GAUGES = (
    *("running", "waiting", "deferred", "kv_usage"),
    *("output_tokens_per_s", "prompt_tokens_per_s"),
)
_USUAL_PERIOD_S, _LONGEST_PERIOD_S = 10.0, 120.0


class _Rows(Generic[Row]):
    """Whenever it is full, it keeps every second run, and takes half as many from then on."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self.count, self._stride = 0, 1

    def add(self, row: Row) -> None:
        if not self.count // RUN_ROWS % self._stride:
            self._rows.append(row)
        self.count += 1
        if len(self._rows) == _MAX_ROWS:
            self._rows = list(self.series().thinned(_MAX_ROWS // 2).rows)
            self._stride *= 2

    def series(self) -> Series[Row]:
        return Series(tuple(self._rows), self.count)


class _Gauge:
    def __init__(self) -> None:
        self.count, self._sum, self._max = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count, self._sum, self._max = self.count + 1, self._sum + value, max(self._max, value)

    def level(self) -> Level:
        return Level(self._sum / max(self.count, 1), self._max)


class _EngineTally:
    def __init__(self) -> None:
        self._queued = self._queued_on_full_kv = 0
        self._gauges = {name: _Gauge() for name in _GAUGES}
        self.rows = _Rows[Report]()

    def add(self, report: Report) -> None:
        self.rows.add(report)
        if not any(getattr(report, name) for name in _GAUGES if name != "kv_usage"):
            return
        self._queued += report.waiting > 0
        self._queued_on_full_kv += report.waiting > 0 and report.kv_usage >= _FULL_KV
        for name, gauge in self._gauges.items():
            gauge.add(getattr(report, name))

    def reports(self) -> Reports:
        return Reports(
            count=self.rows.count,
            busy=self._gauges["running"].count,
            queued=self._queued,
            queued_on_full_kv=self._queued_on_full_kv,
            **{name: gauge.level() for name, gauge in self._gauges.items()},
        )


class Tally:
    """With `by_clock`, a report's `seconds` are those since the last line, or 0 if not known."""

    def __init__(self) -> None:
        self.preemptions = self.compiles = self.aborted = 0
        self.prefix_hit_share: float | None = None
        self.by_clock = False
        self.tokens: Counter[str] = Counter()
        self.statuses: Counter[int] = Counter()
        self._engines: dict[str, _EngineTally] = {}
        self._unreported: Counter[str] = Counter()
        self._timed, self._whole = _Rows[Request](), _Rows[Request]()
        self._prefill_s = self._decode_s = 0.0

    @property
    def has_served(self) -> bool:
        return bool(self._engines or self._timed.count or self.statuses)

    @property
    def has_series(self) -> bool:
        return bool(self._engines or self._timed.count or self._whole.count)

    def preempted(self, engine: str, count: int) -> None:
        """They count towards the engine's next report."""
        self.preemptions += count
        if len(self._unreported) < _MAX_ENGINES:
            self._unreported[engine] += count

    def report(self, engine: str, report: Report) -> None:
        if engine not in self._engines and len(self._engines) < _MAX_ENGINES:
            self._engines[engine] = _EngineTally()
        if count := self._unreported.pop(engine, 0):
            report = replace(report, preemptions=count)
        if engine in self._engines:
            self._engines[engine].add(report)

    def request(self, request: Request) -> None:
        (self._whole if request.running_s else self._timed).add(request)
        self._prefill_s += request.prefill_s
        self._decode_s += request.decode_s
        self.tokens["prompt"] += int(request.prefilled_tokens)
        self.tokens["output"] += int(request.output_tokens)

    def reports(self) -> dict[str, Reports]:
        return {name: self._engines[name].reports() for name in sorted(self._engines)}

    def report_series(self) -> dict[str, Series[Report]]:
        every = {name: engine.rows.series() for name, engine in self._engines.items()}
        return {name: _by_period(own) for name, own in every.items()} if self.by_clock else every

    def requests(self) -> Series[Request]:
        """A log that times the phases of requests may time the same ones as a whole too."""
        return (self._timed if self._timed.count else self._whole).series()

    def timings(self) -> Timings | None:
        if not self._timed.count:
            return None
        prompt, output = self.tokens["prompt"], self.tokens["output"]
        return Timings(self._timed.count, prompt, self._prefill_s, output, self._decode_s)


def _by_period(series: Series[Report]) -> Series[Report]:
    """An idle engine logs nothing, and an excerpt leaves lines out."""
    gaps_s = [row.seconds for row in series.rows if 0 < row.seconds <= _LONGEST_PERIOD_S]
    period_s = median_low(gaps_s or [_USUAL_PERIOD_S])
    rows = (
        row
        if 0 < row.seconds <= 1.5 * period_s
        else replace(row, seconds=period_s, follows=not row.seconds)
        for row in series.rows
    )
    return Series(tuple(rows), series.count)
