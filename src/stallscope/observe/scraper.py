"""Scrapes `/metrics` on its own thread, since an engine may answer only between two steps."""

import time

from stallscope.engines.address import Address
from stallscope.engines.engine import GAUGES, Engine, Signal
from stallscope.engines.prometheus import Readings, SignalReader, pooled
from stallscope.observe.poller import Poller
from stallscope.run.clock import now_ns
from stallscope.run.tables import Emit, Metric

METRICS_SIGNAL = "engine metrics"
GONE_AFTER_S = 2.0

# Each scrape costs the server some milliseconds in the loop that also streams tokens.
_INTERVAL_S = 0.5
_BUCKETS_EVERY = 20
_TIMEOUT_S = 30.0
_LINGER_S = 3.0
_MAX_SERIES = 2**16
_GENERIC_SIGNALS = {Signal.IDENTITY, Signal.ANSWERS, Signal.FAILED_ANSWERS, Signal.REFUSED_ANSWERS}


class Scraper(Poller):
    def __init__(self, address: Address, engine: Engine) -> None:
        super().__init__()
        self.every_s = _INTERVAL_S
        self.address = address
        self._engine = engine
        self._reader = SignalReader(engine.metrics)
        self._lingers, self._polls = False, 0
        self.saw_several = self.saw_drafts = False
        # Some seconds passed in which it refused every scrape.
        self.was_refused = False
        self._latest: dict[str, float] = {}
        self._seen: set[tuple[str, str]] = set()
        self._earlier: dict[str, tuple[int, int] | None] = {}
        self._refused_since_s: float | None = None
        self._answered_s = time.monotonic()

    def start(self, emit: Emit) -> None:
        """Returns once every counter has its first reading, or has turned out to be missing."""
        problem = self._scrape(emit, buckets=True) if self._engine.metrics else "none are known"
        if problem:
            self.note_missing(METRICS_SIGNAL, problem, self._engine.advice.enable_metrics)
        else:
            super().start(emit)

    def poll(self, emit: Emit) -> None:
        self._polls += 1
        self._scrape(emit, buckets=self._polls % _BUCKETS_EVERY == 0)

    def close(self, emit: Emit) -> None:
        self._scrape(emit, buckets=True)
        if self._lingers:
            self._linger(emit)

    def stop(self, *, patient: bool = False, linger: bool = False) -> None:
        """Takes a last scrape, and waits for it only briefly unless `patient`."""
        self._lingers, self.join_s = linger, _TIMEOUT_S if patient else _INTERVAL_S
        super().stop()

    def refused_for_s(self) -> float:
        """How long every scrape has failed. A timeout does not count: the server may be stalled."""
        since_s = self._refused_since_s
        return 0.0 if since_s is None or not self._thread else time.monotonic() - since_s

    def is_answered(self) -> bool:
        """False once a scrape was refused or timed out, until the next one works."""
        silent_s = time.monotonic() - self._answered_s
        return self._refused_since_s is None and silent_s < _TIMEOUT_S

    def _linger(self, emit: Emit) -> None:
        """Prompt tokens are counted when a prefill ends, so one that delayed us may not be yet."""
        deadline = time.monotonic() + _LINGER_S
        counted = self._prompt_tokens()
        while (
            self._latest.get(Signal.RUNNING)
            and self._prompt_tokens() == counted
            and time.monotonic() < deadline
        ):
            time.sleep(_INTERVAL_S / 2)
            if self._scrape(emit, buckets=True):
                return

    def _prompt_tokens(self) -> float | None:
        return self._latest.get(
            Signal.PROMPT_TOKENS, self._latest.get(Signal.COMPUTED_PROMPT_TOKENS)
        )

    def _scrape(self, emit: Emit, *, buckets: bool) -> str | None:
        """Returns what went wrong, if anything."""
        asked_ns = now_ns()
        try:
            reply = self.address.get("/metrics", _TIMEOUT_S)
        except OSError as error:
            self._note_refusal(not isinstance(error, TimeoutError))
            return f"/metrics failed: {error.strerror or error}"
        time_ns = now_ns()
        self._note_refusal(reply.status != 200)
        if reply.status != 200:
            return f"/metrics answered HTTP {reply.status}"
        self._answered_s = time.monotonic()
        totals = self._reader.totals(reply.body)
        self._latest = pooled(totals)
        present = self._latest.get(Signal.RUNNING, 0) + self._latest.get(Signal.WAITING, 0)
        self.saw_several |= present > 1
        self.saw_drafts |= self._latest.get(Signal.DRAFT_TOKENS, 0) > 0
        self._emit_rows(emit, "totals", totals, asked_ns, time_ns)
        if buckets:
            self._emit_rows(emit, "buckets", self._reader.buckets(reply.body), asked_ns, time_ns)
        known = self._latest.keys() - _GENERIC_SIGNALS
        return None if known else "/metrics has none of the engine's series"

    def _emit_rows(
        self, emit: Emit, kind: str, readings: Readings, asked_ns: int, time_ns: int
    ) -> None:
        """A counter may join the page with its first count. It was zero at the scrape before."""
        before = self._earlier.get(kind)
        for engine, values in readings.items():
            for name, value in values.items():
                if (engine, name) not in self._seen and len(self._seen) < _MAX_SERIES:
                    self._seen.add((engine, name))
                    if before and name not in GAUGES:
                        emit(Metric(*before, name, 0.0, engine))
                emit(Metric(asked_ns, time_ns, name, value, engine))
        self._earlier[kind] = (asked_ns, time_ns) if readings else before

    def _note_refusal(self, refused: bool) -> None:
        self._refused_since_s = (self._refused_since_s or time.monotonic()) if refused else None
        self.was_refused |= self.refused_for_s() > GONE_AFTER_S
