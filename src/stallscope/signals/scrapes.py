"""A replica's history as slices of time, each with the work that was done and what it took."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import GAUGES, Signal
from stallscope.run.history import DOWN_S, RESTARTED, HistoryManifest, HostSignal, Replica, Scrapes
from stallscope.signals.series import Columns, Flags, Floats, Ints, ratio

# Requests that get no token for so long, until a restart or the end, are stuck.
_STUCK_S, _STUCK_READINGS = 60, 4
_NO_COUNTERS = {*GAUGES, *HostSignal, RESTARTED, DOWN_S}
_GAPS, _ENDED, _FIRSTS = (
    f"{name}.count" for name in (Signal.TOKEN_GAP_S, Signal.E2E_S, Signal.TTFT_S)
)
_MOST_GAPS = 0.7


@dataclass(frozen=True)
class Work(Columns):
    """Everything adds up over slices. Times are request-seconds, but for `length_s`.

    `first_s` is the time to first tokens, of which `queue_s` is a part. `sure_queue_s` is what a
    gauge showed at both ends of a slice. `sequences` over `steps` is the batch.
    """

    length_s: Floats
    tokens: Floats
    decode_s: Floats
    requests: Floats
    first_s: Floats
    queue_s: Floats
    sure_queue_s: Floats
    prefill_s: Floats
    prompt_tokens: Floats
    computed_tokens: Floats
    sequences: Floats
    steps: Floats
    running_s: Floats
    waiting_s: Floats
    kv_s: Floats
    preemptions: Floats
    choices: Floats
    choosers: Floats
    silent_s: Floats
    stuck_s: Floats

    def summed(self) -> "Period":
        return Period(*(float(getattr(self, one.name).sum()) for one in fields(self)))


@dataclass(frozen=True)
class Period:
    """The sums of some slices."""

    length_s: float
    tokens: float
    decode_s: float
    requests: float
    first_s: float
    queue_s: float
    sure_queue_s: float
    prefill_s: float
    prompt_tokens: float
    computed_tokens: float
    sequences: float
    steps: float
    running_s: float
    waiting_s: float
    kv_s: float
    preemptions: float
    choices: float
    choosers: float
    silent_s: float
    stuck_s: float

    @property
    def total_s(self) -> float:
        return self.first_s + self.decode_s + self.stuck_s

    @property
    def token_s(self) -> float:
        return over(self.decode_s, self.tokens)

    @property
    def batch(self) -> float:
        """Without a count of steps, the streams that were decoding at a time."""
        return max(over(self.sequences, self.steps) or over(self.decode_s, self.length_s), 1.0)

    @property
    def busy_share(self) -> float:
        return min(over((self.decode_s + self.prefill_s) / self.batch, self.length_s), 1.0)

    def per_s(self, amount: float) -> float:
        return over(amount, self.length_s)


def over(above: float, below: float) -> float:
    return above / below if below > 0 else 0.0


@dataclass(frozen=True)
class Slices:
    """`edges` are Unix times. `readings` has the reading at which each slice ends."""

    edges: Floats
    readings: Ints
    scrapes: Scrapes
    work: Work

    def gained(self, name: str) -> Floats:
        return _gained(self.scrapes, self.readings, name)

    def during(self, from_s: float, until_s: float) -> slice:
        """The slices that reach into that time."""
        first = max(int(np.searchsorted(self.edges, from_s, "right")) - 1, 0)
        return slice(
            first, min(max(int(np.searchsorted(self.edges, until_s)), first), len(self.work))
        )

    def gains_in(self, period: slice) -> dict[str, Floats]:
        """Of each of the engine's counters, by slice."""
        ends = self.readings[period]
        start = int(np.append(0, self.readings)[period.start])
        return {
            name: _summed(_plain(column[start + 1 : ends[-1] + 1]), ends - start)
            for name, column in self.scrapes.columns.items()
            if name not in _NO_COUNTERS and len(ends)
        }

    def gains(self, period: slice) -> dict[str, float]:
        return {name: float(each.sum()) for name, each in self.gains_in(period).items()}

    def values(self, name: str, chosen: Flags) -> Floats:
        """Of a gauge or the host, at each reading in those slices. NaN where it was not read."""
        return self.scrapes.column(name)[1:][np.repeat(chosen, np.diff(self.readings, prepend=0))]

    @cached_property
    def restarted(self) -> Flags:
        return self.gained(RESTARTED) > 0

    @cached_property
    def interrupted(self) -> Flags:
        return self.restarted | (self.gained(DOWN_S) > 0)


def slice_up(manifest: HistoryManifest, replica: Replica, scrapes: Scrapes) -> Slices:
    """Time is counted when a token comes, so a slice in which requests ran and none came is
    joined to the next. So is a sample that a query only repeated."""
    every = np.arange(1, len(scrapes.time_s))
    lags = engine_named(replica.engine).metrics.gauges_lag
    running = scrapes.column(Signal.RUNNING)
    by_request = lags and _times_few_gaps(scrapes)
    tokens = _tokens(scrapes, every, by_request=by_request)
    silent = (tokens == 0) & (running[1:] > 0) & tokens.any() & (not lags)
    last = np.append(_gained(scrapes, every, RESTARTED)[1:] > 0, True)
    last[:-1] |= np.isnan(running[2:])
    readings = every[~silent | last]
    edges = scrapes.time_s[np.append(0, readings)]
    silent_s = _summed(np.diff(scrapes.time_s) * (silent & (running[:-1] > 0)), readings)
    # What a stuck engine holds is never timed.
    stuck = silent[readings - 1] & (silent_s >= max(_STUCK_S, _STUCK_READINGS * manifest.step_s))
    averaged = manifest.step_s >= 2 * manifest.scrape_s
    work = _work(scrapes, readings, silent_s, stuck, averaged=averaged, by_request=by_request)
    return Slices(edges, readings, scrapes, work)


def _work(
    scrapes: Scrapes,
    readings: Ints,
    silent_s: Floats,
    stuck: Flags,
    *,
    averaged: bool,
    by_request: bool,
) -> Work:
    def gained(*names: str) -> Floats:
        """The first that it has."""
        return _gained(scrapes, readings, next((n for n in names if has(n)), ""))

    def has(*names: str) -> bool:
        return any(name in scrapes.columns for name in names)

    def integral(gauge: Signal, *, least: bool = False) -> Floats:
        levels = _plain(scrapes.column(gauge))
        ends = np.array([levels[1:] if averaged else levels[:-1], levels[1:]])
        within = ends.min(axis=0) if least else ends.mean(axis=0)
        seen = _gained(scrapes, np.arange(1, len(levels)), RESTARTED) == 0
        return _summed(within * seen * np.diff(scrapes.time_s), readings)

    length_s = _summed(np.diff(scrapes.time_s), readings)
    tokens = _tokens(scrapes, readings, by_request=by_request)
    running_s, waiting_s = integral(Signal.RUNNING), integral(Signal.WAITING)
    sure_queue_s = integral(Signal.WAITING, least=True)
    decode_names = f"{Signal.TOKEN_GAP_S}.sum", Signal.DECODE_TOTAL_S
    decode_s = gained(*decode_names) if has(*decode_names) else running_s * ~stuck
    if by_request:
        decode_s = _after_first_tokens_s(scrapes, readings)
    requests, prefill_s = gained(f"{Signal.TTFT_S}.count"), gained(Signal.PREFILL_TOTAL_S)
    first_s, queue_s = prefill_s + waiting_s, waiting_s
    if has(f"{Signal.TTFT_S}.sum"):
        first_s = gained(f"{Signal.TTFT_S}.sum")
        if has(f"{Signal.QUEUE_S}.sum"):
            # It is counted when a request ends, which may be long after its first token.
            queue_s = np.maximum(gained(f"{Signal.QUEUE_S}.sum"), sure_queue_s)
        prefill_s = gained(f"{Signal.PREFILL_S}.sum")
        if not has(f"{Signal.PREFILL_S}.sum"):
            prefill_s = (first_s - queue_s).clip(min=0)
    prompt_tokens = gained(Signal.PROMPT_TOKENS, Signal.COMPUTED_PROMPT_TOKENS)
    cached = gained(Signal.CACHED_PROMPT_TOKENS, Signal.CACHE_HIT_TOKENS)
    sequences = (tokens - gained(Signal.ACCEPTED_TOKENS)).clip(min=0)
    return Work(
        length_s=length_s,
        tokens=tokens,
        decode_s=decode_s,
        requests=requests,
        first_s=first_s,
        queue_s=queue_s,
        sure_queue_s=sure_queue_s,
        prefill_s=prefill_s,
        prompt_tokens=prompt_tokens,
        computed_tokens=(prompt_tokens - cached).clip(min=0),
        sequences=gained(Signal.DECODED_SEQUENCES) if has(Signal.DECODED_SEQUENCES) else sequences,
        steps=gained(Signal.DECODE_STEPS, Signal.STEPS, f"{Signal.STEP_TOKENS}.count"),
        running_s=running_s,
        waiting_s=waiting_s,
        kv_s=integral(Signal.KV_USAGE),
        preemptions=gained(Signal.PREEMPTIONS),
        choices=gained(f"{Signal.CHOICES}.sum"),
        choosers=gained(f"{Signal.CHOICES}.count"),
        # An engine that counts a request's tokens as it ends still counts its steps.
        silent_s=silent_s * (ratio(gained(Signal.STEPS), length_s) < 1),
        stuck_s=running_s * stuck * (gained(Signal.STEPS) == 0),
    )


def _tokens(scrapes: Scrapes, readings: Ints, *, by_request: bool) -> Floats:
    """Those that followed a gap, which is timed with them."""
    output = _gained(scrapes, readings, Signal.OUTPUT_TOKENS)
    if by_request:
        return (output - _gained(scrapes, readings, _ENDED)).clip(min=0)
    if _GAPS not in scrapes.columns:
        return output
    return _gained(scrapes, readings, _GAPS) + _gained(scrapes, readings, Signal.ACCEPTED_TOKENS)


def _times_few_gaps(scrapes: Scrapes) -> bool:
    """As when requests are not streamed, in an engine that counts tokens at their end."""
    gaps, accepted, output, ended, firsts = (
        np.nansum(scrapes.columns.get(name, 0))
        for name in (_GAPS, Signal.ACCEPTED_TOKENS, Signal.OUTPUT_TOKENS, _ENDED, _FIRSTS)
    )
    return bool(ended and firsts and gaps + accepted < _MOST_GAPS * (output - ended))


def _after_first_tokens_s(scrapes: Scrapes, readings: Ints) -> Floats:
    """Of the requests that ended. Their first tokens are taken to be like the latest ones."""
    whole_s, ended, first_s, firsts = (
        _gained(scrapes, readings, name)
        for name in (f"{Signal.E2E_S}.sum", _ENDED, f"{Signal.TTFT_S}.sum", _FIRSTS)
    )
    latest = np.maximum.accumulate(np.arange(len(firsts)) * (firsts > 0))
    return np.asarray((whole_s - ended * ratio(first_s, firsts)[latest]).clip(min=0))


def _gained(scrapes: Scrapes, readings: Ints, name: str) -> Floats:
    if name not in scrapes.columns:
        return np.zeros(len(readings))
    return _summed(_plain(scrapes.columns[name][1:]), readings)


def _plain(column: NDArray[np.floating]) -> Floats:
    return np.where((column > 0) & (column < np.inf), column, 0).astype(float)


def _summed(amounts: Floats, readings: Ints) -> Floats:
    return np.add.reduceat(amounts, np.append(0, readings[:-1]))
