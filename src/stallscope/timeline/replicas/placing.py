"""Which replica served each request. A router does not say, so the replicas' own hosts must."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from stallscope.run.fleet_tables import LOOK_S, Exchange
from stallscope.run.reader import Run
from stallscope.run.tables import Request
from stallscope.signals.chunks import Streams
from stallscope.signals.requests import Requests, ends_s
from stallscope.signals.series import Columns, Flags, Floats, Ints, ratio, run_seconds
from stallscope.timeline.steps.members import NOBODY, find_owners, read_sequences

UNPLACED = -1

# The kernel dates a socket's bytes in ticks, of which it has at least 100 a second.
_TICK_S = 0.01
# Anything shorter is a scrape or a health check.
_LEAST_REQUEST_BYTES = 256
_CANDIDATES = 8
# How long after the replica's last byte a router may pass it on.
_LATEST_S = 1.0
# A send that is far from every chunk was of something else, such as the headers.
_MOST_MISS_S = 0.05
_MISS_WEIGHT = 3.0
# What a byte of difference in size weighs. Headers differ by the digits of their numbers.
_BYTE_S, _MOST_BYTES, _DIGITS = 0.01, 8, 2


@dataclass(frozen=True)
class Exchanges(Columns):
    """What a replica's port saw, a row for each request.

    It ended with the send at `answered_s`, or else between that and `closed_s`, which is infinite
    if it was still open. `error_s` is how far all three may be off the client's clock.
    """

    replica: Ints
    asked_s: Floats
    asked_bytes: Ints
    answered_s: Floats
    closed_s: Floats
    round_trip_s: Floats
    error_s: Floats
    # Its sends that were seen are so many of `sends_s`, the next in turn.
    sends: Ints
    sends_s: Floats


@dataclass(frozen=True)
class Placement:
    """Both go with the requests. `round_trip_s` is between router and replica, or NaN."""

    replica: Ints
    round_trip_s: Floats


def place_requests(
    run: Run, sent: Requests, streams: Streams, replicas: Sequence[tuple[Run, float]]
) -> Placement:
    """`replicas` has what the host of each one's server recorded, and its clock's error."""
    replica, round_trip_s = np.full(len(sent), UNPLACED), np.full(len(sent), np.nan)
    each = [_read(run, number, *recorded) for number, recorded in enumerate(replicas)]
    seen = Exchanges.concatenate(each)
    if len(seen) and len(sent):
        request, exchange = _match(run, sent, streams, seen)
        replica[request] = seen.replica[exchange]
        round_trip_s[request] = seen.round_trip_s[exchange]
    for number, (own, _) in enumerate(replicas):
        # The probe has each request's id, which leaves no doubt.
        if sequences := read_sequences(own):
            owners = find_owners(sequences, sent, run.manifest.workload.request_tag)
            replica[owners[owners != NOBODY]] = number
    return Placement(replica, round_trip_s)


def _read(run: Run, number: int, own: Run, error_s: float) -> Exchanges:
    exchange, answered_ns = own.column(Exchange, "exchange"), own.column(Exchange, "answered_ns")
    rows = np.argsort(exchange, kind="stable")
    last = rows[np.diff(exchange[rows], append=-1) != 0]
    last = last[own.column(Exchange, "asked_bytes")[last] >= _LEAST_REQUEST_BYTES]
    sends = rows[(answered_ns[rows] >= 0) & np.isin(exchange[rows], exchange[last])]

    def times_s(name: str) -> Floats:
        return run_seconds(run, own.column(Exchange, name)[last])

    return Exchanges(
        replica=np.full(len(last), number),
        asked_s=times_s("asked_ns"),
        asked_bytes=own.column(Exchange, "asked_bytes")[last],
        answered_s=np.maximum(times_s("answered_ns"), times_s("asked_ns")),
        closed_s=np.where(own.column(Exchange, "ended")[last], times_s("time_ns"), np.inf),
        round_trip_s=own.column(Exchange, "round_trip_ns")[last] / 1e9,
        error_s=np.full(len(last), error_s + _TICK_S),
        sends=np.bincount(np.searchsorted(exchange[last], exchange[sends]), minlength=len(last)),
        sends_s=run_seconds(run, answered_ns[sends]),
    )


def _match(run: Run, sent: Requests, streams: Streams, seen: Exchanges) -> tuple[Ints, Ints]:
    """The pairs that agree best in their start, end and size, and in the times of their tokens."""
    end_s = ends_s(run, sent)
    request, exchange = _candidates(sent.sent_s, end_s, seen)
    error_s, asked_s = seen.error_s[exchange], seen.asked_s[exchange]
    transit_s = asked_s - sent.sent_s[request]
    unseen_s = (end_s[request] - seen.closed_s[exchange]).clip(min=0)
    possible: Flags = (
        (transit_s >= -error_s)
        & (asked_s <= np.fmin(sent.first_s, end_s)[request] + error_s)
        # The usage follows the last token, and an engine may be stopped in between.
        & (seen.answered_s[exchange] <= end_s[request] + error_s + _LATEST_S / 4)
        & (unseen_s <= _LATEST_S + error_s)
    )
    request, exchange = request[possible], exchange[possible]
    early_s = (seen.answered_s[exchange] - end_s[request]).clip(min=0)
    cost_s = np.abs(transit_s[possible]) + unseen_s[possible] + early_s
    cost_s += _MISS_WEIGHT * _missed_s(streams, sent, request, seen, exchange)
    chosen = _cheapest(request, exchange, cost_s)
    # A router adds the same headers to each, which the first choice shows.
    rows = np.unique(run.column(Request, "request"), return_index=True)[1]
    added = seen.asked_bytes[exchange] - run.column(Request, "body_bytes")[rows][request]
    if len(chosen):
        off_bytes = np.abs(added - np.median(added[chosen]))
        if np.median(off_bytes[chosen]) <= _DIGITS:
            chosen = _cheapest(
                request, exchange, cost_s + off_bytes.clip(max=_MOST_BYTES) * _BYTE_S
            )
    return request[chosen], exchange[chosen]


def _cheapest(request: Ints, exchange: Ints, cost_s: Floats) -> Ints:
    """The places of pairs that have no member in common."""
    chosen, placed, taken = [], set(), set()
    requests, exchanges = request.tolist(), exchange.tolist()
    for pair in np.argsort(cost_s, kind="stable").tolist():
        if requests[pair] not in placed and exchanges[pair] not in taken:
            chosen.append(pair)
            placed.add(requests[pair])
            taken.add(exchanges[pair])
    return np.array(chosen, np.int64)


def _candidates(sent_s: Floats, end_s: Floats, seen: Exchanges) -> tuple[Ints, Ints]:
    """The nearest by both ends, whichever way an exchange ended, and by the start alone."""
    count, closed = len(seen.asked_s), np.isfinite(seen.closed_s)
    guessed_s = np.where(closed, seen.closed_s - LOOK_S / 2, seen.answered_s)
    found = []
    for ours, theirs in (
        ((sent_s, end_s), (seen.asked_s, guessed_s)),
        ((sent_s, end_s), (seen.asked_s, seen.answered_s)),
        ((sent_s,), (seen.asked_s,)),
    ):
        ranks = list(range(1, min(_CANDIDATES, count) + 1))
        nearest = KDTree(np.transpose(theirs)).query(np.transpose(ours), ranks, p=1)[1]
        found.append((np.arange(len(sent_s))[:, None] * count + nearest).ravel())
    return np.divmod(np.unique(np.concatenate(found)), count)


def _missed_s(
    streams: Streams, sent: Requests, request: Ints, seen: Exchanges, exchange: Ints
) -> Floats:
    """For each pair, how far the exchange's sends were from the request's chunks, on average."""
    sends = seen.sends[exchange]
    pair = np.repeat(np.arange(len(request)), sends)
    within = np.arange(len(pair)) - np.repeat(np.cumsum(sends) - sends, sends)
    sends_s = seen.sends_s[(np.cumsum(seen.sends) - seen.sends)[exchange[pair]] + within]
    # Offset each request's times, so that one sorted array serves them all.
    offset_s = 2 * float(np.nanmax(np.abs([*sent.last_s, *sent.sent_s]))) + 2 * _LATEST_S
    marks = [np.arange(len(sent)) * offset_s + sent.sent_s, np.array([-np.inf, np.inf])]
    marks += [streams.owner[block.stream] * offset_s + block.time_s for block in streams.blocks()]
    line, sought = np.sort(np.concatenate(marks)), request[pair] * offset_s + sends_s
    after = np.searchsorted(line, sought)
    miss_s = np.minimum(line[after] - sought, sought - line[after - 1]).clip(max=_MOST_MISS_S)
    return np.where(sends > 0, ratio(np.bincount(pair, miss_s, len(request)), sends), _TICK_S)
