"""Tokens that reached the client otherwise than the engine made them: in a burst, or slower."""

from dataclasses import replace

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import ClientTime
from stallscope.signals.chunks import Gaps, Streams
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Floats, Intervals, Total, ratio, row_times_s
from stallscope.timeline.stepcost import cheapest_step_tokens

# Events belong to the first burst if they follow it within this time, and share of its TTFT.
_TOGETHER_S = 0.005
_TOGETHER_SHARE = 0.01
_LEAST_EVENTS = 3
_LEAST_TOKENS = 8
_NOTICEABLE_S = 0.02
_LEAST_LAG_SHARE = 0.15


def find_buffering(
    run: Run, requests: Requests, chunks: Streams, metrics: Metrics, ready_s: Floats | None = None
) -> Floats:
    """How long each first token was held. Zero for all, unless most of them were.

    `ready_s` is when the engine generated it, where that was recorded.
    """
    events, tokens = _first_bursts(requests, chunks)
    whole = (tokens >= requests.tokens - 0.5) & (requests.tokens >= _LEAST_TOKENS)
    bursty = ((events >= _LEAST_EVENTS) | whole) & (requests.choices == 1)
    held_s = _held_s(requests, tokens, metrics) if ready_s is None else requests.first_s - ready_s
    held_s = held_s.clip(0, 0.999 * (requests.first_s - requests.sent_s))
    # A client that reads late finds a burst too.
    bursty &= client_lateness(run).between(requests.first_s - held_s, requests.first_s) < held_s / 2
    bursty &= held_s >= _NOTICEABLE_S
    return np.where(bursty & (bursty.mean() >= 0.5), held_s, 0.0)


def find_lag(
    run: Run, requests: Requests, chunks: Streams, metrics: Metrics, left_s: Floats | None = None
) -> Floats:
    """How much longer each stream took to arrive than to generate. Zero, unless most took longer.

    `left_s` is when the engine was through with it, where that was recorded.
    """
    streamed_s = requests.last_s - requests.first_s
    lag_s = streamed_s - requests.server_decode_s if left_s is None else requests.last_s - left_s
    if np.isnan(lag_s).any():
        # Other clients' gaps are in the sum, which errs towards no lag.
        count, total_s = (
            metrics.gained(f"{Signal.TOKEN_GAP_S}.{part}") for part in ("count", "sum")
        )
        whole = count >= 0.8 * (requests.chunks - requests.choices).sum() > 0
        lag_s = streamed_s * (1 - ratio(total_s, streamed_s.sum())) * whole
    lag_s = lag_s.clip(0, 0.999 * streamed_s) * (requests.choices == 1)
    slow = (lag_s >= _NOTICEABLE_S) & (lag_s >= _LEAST_LAG_SHARE * streamed_s)
    # A client that reads late lags too.
    slow &= client_lateness(run).between(requests.first_s, requests.last_s) < lag_s / 2
    if slow.mean() < 0.5:
        return 0 * streamed_s
    # A few long holds, as in a blocked API server, leave many gaps as the engine made them.
    gaps = chunks.all_gaps(requests.id, requests.chunk_scale)
    made_s = ratio((streamed_s - lag_s).sum(), requests.later_tokens.sum())
    usual_s = np.quantile(ratio(gaps.length_s, gaps.tokens), 0.25)
    return np.where(usual_s * (1 - _LEAST_LAG_SHARE / 2) >= made_s, lag_s, 0.0)


def without_lag(requests: Requests, gaps: Gaps, lag_s: Floats) -> tuple[Requests, Gaps]:
    """Of a stream that lagged, only the mean pace is known."""
    last_s = requests.last_s - lag_s
    even = Gaps(requests.first_s, last_s, requests.id, requests.later_tokens).where(lag_s > 0)
    return replace(requests, last_s=last_s), _replaced(gaps, even)


def as_generated(requests: Requests, chunks: Streams, buffered_s: Floats) -> tuple[Requests, Gaps]:
    """The streams as the engine generated them. Of a buffered one, only the mean pace is known."""
    gaps = chunks.all_gaps(requests.id, requests.chunk_scale)
    if not (held := buffered_s > 0).any():
        return requests, gaps
    first_s = requests.first_s - buffered_s
    later = np.where(held, requests.tokens - 1, requests.later_tokens)
    even = Gaps(first_s, requests.last_s, requests.id, later).where(held)
    return replace(requests, first_s=first_s, later_tokens=later), _replaced(gaps, even)


def _replaced(gaps: Gaps, others: Gaps) -> Gaps:
    """The requests in `others` have only those."""
    return Gaps.concatenate([gaps.where(~np.isin(gaps.request, others.request)), others])


def client_lateness(run: Run) -> Total:
    """The time for which a load process's timer was overdue."""
    ends_s = row_times_s(run, ClientTime)
    late_s = run.column(ClientTime, "late_ns") / NS_PER_S
    return Intervals(ends_s - late_s, ends_s).covered()


def is_measured(requests: Requests, metrics: Metrics) -> bool:
    """Whether the server says how long it decoded, or later chunks show its pace."""
    streamed = np.median(requests.last_s - requests.first_s) > _TOGETHER_S
    reported = not np.isnan(requests.server_decode_s).all() or metrics.mean(Signal.TOKEN_GAP_S)
    return bool(reported or streamed)


def _first_bursts(requests: Requests, chunks: Streams) -> tuple[Floats, Floats]:
    """The events and the tokens that came with each request's first."""
    places = np.searchsorted(chunks.ids, requests.id)
    until_s = np.full(len(chunks.ids), -np.inf)
    reach_s = np.minimum(_TOGETHER_SHARE * (requests.first_s - requests.sent_s), _TOGETHER_S)
    until_s[places] = requests.first_s + reach_s
    events, tokens = np.zeros((2, len(chunks.ids)))
    for block in chunks.blocks():
        owner = chunks.owner[block.stream]
        early = block.time_s <= until_s[owner]
        np.add.at(events, owner[early], 1)
        np.add.at(tokens, owner[early], block.tokens[early])
    return events[places], tokens[places] * requests.chunk_scale


def _held_s(requests: Requests, burst_tokens: Floats, metrics: Metrics) -> Floats:
    streamed_s, later = requests.last_s - requests.first_s, requests.tokens - burst_tokens
    prompt_steps = prompt_sizes(requests) / cheapest_step_tokens(on_cpu=True).value
    guessed_s = (requests.first_s - requests.sent_s) / (prompt_steps + burst_tokens)
    token_s = np.where(
        later >= 1, ratio(streamed_s, later), metrics.mean(Signal.TOKEN_GAP_S) or guessed_s
    )
    reported_s = requests.server_decode_s - streamed_s
    return np.where(np.isnan(reported_s), (burst_tokens - 1) * token_s, reported_s)
