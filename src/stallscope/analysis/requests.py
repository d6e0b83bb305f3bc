"""Joins the client's three tables into one set of columns, a row for each request."""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from stallscope.analysis.series import Flags, Floats, Ints, ratio, run_seconds
from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import UNKNOWN, Chunk, Outcome, Purpose, Request

UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Gaps:
    """The time between two chunks of a request, and the tokens that the second one brought."""

    request: Ints
    start_s: Floats
    end_s: Floats
    tokens: Floats


@dataclass(frozen=True)
class Requests:
    """Times and counts that are not known are NaN. `failure` is empty for a request that worked."""

    id: Ints
    stage: Ints
    purpose: NDArray[np.object_]
    failure: NDArray[np.object_]
    scheduled_s: Floats
    sent_s: Floats
    first_s: Floats
    last_s: Floats
    connect_s: Floats
    prompt_tokens: Floats
    cached_tokens: Floats
    tokens: Floats
    first_chunk_tokens: Floats
    counted_by_server: Flags
    server_prefill_s: Floats
    server_decode_s: Floats

    def __len__(self) -> int:
        return len(self.id)

    @property
    def ok(self) -> Flags:
        return np.asarray(self.failure == "")

    @property
    def answered(self) -> Flags:
        return np.asarray(self.tokens > 0)

    def sent_for(self, purpose: Purpose) -> Flags:
        return np.asarray(self.purpose == purpose.value)

    def where(self, chosen: Flags) -> "Requests":
        return Requests(*(getattr(self, field.name)[chosen] for field in fields(self)))


def read_requests(run: Run) -> tuple[Requests, Gaps]:
    ids, rows = np.unique(run.column(Request, "request"), return_index=True)
    ended, outcome_rows = _join(ids, run.column(Outcome, "request"))

    def reported(name: str) -> Floats:
        values = np.full(len(ids), np.nan)
        values[ended] = run.column(Outcome, name)[outcome_rows]
        return np.where(values > UNKNOWN, values, np.nan)

    owner, times_s, tokens = _chunks(run, ids)
    seen = np.bincount(owner, tokens, len(ids))
    # A server that counts only at the end has its total spread evenly over the chunks.
    total = np.where(seen > 0, np.fmax(seen, reported("output_tokens")), 0.0)
    tokens = tokens * ratio(total, seen)[owner]
    opens, closes = np.diff(owner, prepend=-1) != 0, np.diff(owner, append=-1) != 0

    def of_chunk(values: Floats, chosen: Flags) -> Floats:
        column = np.full(len(ids), np.nan)
        column[owner[chosen]] = values[chosen]
        return column

    failure = np.full(len(ids), UNFINISHED, object)
    failure[ended] = run.column(Outcome, "failure")[outcome_rows]
    # Chunks can be missing from a damaged run, and an answer without its end is no answer.
    if Chunk.table in run.damaged:
        kept_until_ns = run.column(Chunk, "time_ns").max(initial=0)
        failure[reported("end_ns") > kept_until_ns] = UNFINISHED
    failure[(failure == "") & (seen == 0)] = UNFINISHED
    requests = Requests(
        id=ids,
        stage=run.column(Request, "stage")[rows],
        purpose=run.column(Request, "purpose")[rows],
        failure=failure,
        scheduled_s=run_seconds(run, run.column(Request, "scheduled_ns")[rows]),
        sent_s=run_seconds(run, run.column(Request, "sent_ns")[rows]),
        first_s=of_chunk(times_s, opens),
        last_s=of_chunk(times_s, closes),
        connect_s=reported("connect_ns") / NS_PER_S,
        prompt_tokens=reported("prompt_tokens"),
        cached_tokens=reported("cached_tokens"),
        tokens=total,
        first_chunk_tokens=of_chunk(tokens, opens),
        counted_by_server=reported("output_tokens") > 0,
        server_prefill_s=reported("server_prefill_ns") / NS_PER_S,
        server_decode_s=reported("server_decode_ns") / NS_PER_S,
    )
    return requests, Gaps(ids[owner[~opens]], times_s[~closes], times_s[~opens], tokens[~opens])


def gaps_of(gaps: Gaps, requests: Requests) -> Gaps:
    chosen = np.isin(gaps.request, requests.id)
    return Gaps(*(getattr(gaps, field.name)[chosen] for field in fields(gaps)))


def prompt_sizes(run: Run, requests: Requests) -> Floats:
    """Prompt tokens, with the usual size for a request whose stream ended before its usage."""
    known = requests.prompt_tokens[(requests.prompt_tokens > 0) & requests.sent_for(Purpose.LOAD)]
    usual = np.median(known) if len(known) else run.manifest.workload.input_tokens
    return np.where(requests.prompt_tokens > 0, requests.prompt_tokens, usual)


def _join(ids: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    """For each of `wanted` that is among the sorted `ids`: its place there, and its own."""
    rows = np.flatnonzero(np.isin(wanted, ids))
    return np.searchsorted(ids, wanted[rows]), rows


def _chunks(run: Run, ids: Ints) -> tuple[Ints, Floats, Floats]:
    """Each chunk's request, time and tokens, by request and then by time."""
    owner, rows = _join(ids, run.column(Chunk, "request"))
    times_ns = run.column(Chunk, "time_ns")[rows]
    order = np.lexsort((times_ns, owner))
    tokens = np.maximum(run.column(Chunk, "tokens")[rows][order], 1).astype(float)
    return owner[order], run_seconds(run, times_ns[order]), tokens
