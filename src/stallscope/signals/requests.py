"""Joins the client's three tables into one set of columns, a row for each request."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import UNKNOWN, Chunk, Outcome, Purpose, Refusal, Request, TokenSource
from stallscope.signals.chunks import Streams
from stallscope.signals.series import Columns, Flags, Floats, Ints, ratio, run_seconds

UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Requests(Columns):
    """Times and counts that are not known are NaN. `failure` is empty for a request that worked.

    An answer that came `whole` has no chunks, and ends at `whole_s`. One may, although it was
    to be `streamed`.
    """

    id: Ints
    stage: Ints
    purpose: NDArray[np.object_]
    class_name: NDArray[np.object_]
    turn: Ints
    trial: Ints
    # The data-parallel engine that it was sent to, or "" if the server chose.
    engine: NDArray[np.object_]
    failure: NDArray[np.object_]
    scheduled_s: Floats
    sent_s: Floats
    first_s: Floats
    answer_s: Floats
    last_s: Floats
    connect_s: Floats
    tpot_s: Floats
    longest_gap_s: Floats
    asked_prompt_tokens: Floats
    prompt_tokens: Floats
    shared_tokens: Floats
    cached_tokens: Floats
    choices: Ints
    # Both are of all choices together.
    asked_tokens: Floats
    tokens: Floats
    chunks: Floats
    # The most tokens that one choice got after its first chunk.
    later_tokens: Floats
    # A server that counts only at the end has its total spread evenly over the chunks.
    chunk_scale: Floats
    counted_by: NDArray[np.object_]
    kernel_stamped: Flags
    server_prefill_s: Floats
    server_decode_s: Floats
    draft_tokens: Floats
    accepted_tokens: Floats
    streamed: Flags
    whole_s: Floats
    # Reasoning that was counted in `tokens` and not sent.
    hidden_tokens: Floats
    inputs: Ints

    @property
    def ok(self) -> Flags:
        return np.asarray(self.failure == "")

    @property
    def whole(self) -> Flags:
        return ~np.isnan(self.whole_s)

    @property
    def answered(self) -> Flags:
        return np.asarray((self.tokens > 0) | self.whole)

    @property
    def show_steps(self) -> bool:
        """Whether every token came in a stream, whose timing then shows the engine's steps."""
        return not (self.whole.any() or (self.hidden_tokens > 0).any())

    @property
    def span_s(self) -> tuple[float, float]:
        """Some must have been answered."""
        return float(self.scheduled_s.min()), float(np.nanmax(self.last_s))

    def load(self) -> "Requests":
        return self.where(self.sent_for(Purpose.LOAD))

    def answered_load(self) -> "Requests":
        return self.where(self.sent_for(Purpose.LOAD) & self.answered)

    def sent_for(self, purpose: Purpose) -> Flags:
        return np.asarray(self.purpose == purpose.value)


def read_requests(run: Run) -> tuple[Requests, Streams]:
    ids, rows = np.unique(run.column(Request, "request"), return_index=True)
    outcome_rows = np.flatnonzero(np.isin(run.column(Outcome, "request"), ids))
    ended = np.searchsorted(ids, run.column(Outcome, "request")[outcome_rows])

    def asked(name: str) -> NDArray[Any]:
        return np.asarray(run.column(Request, name)[rows])

    def outcome(name: str, otherwise: object, kind: type) -> NDArray[Any]:
        values: NDArray[Any] = np.full(len(ids), otherwise, kind)
        values[ended] = run.column(Outcome, name)[outcome_rows]
        return values

    def reported(name: str) -> Floats:
        return _known(outcome(name, UNKNOWN, np.int64))

    streams = Streams(run, ids)
    seen, counted = streams.per_request(np.add, streams.tokens), reported("output_tokens")
    whole_ns, hidden = outcome("whole_ns", UNKNOWN, np.int64), outcome("hidden_tokens", 0, float)
    whole = whole_ns > UNKNOWN
    whole_s = np.where(whole, run_seconds(run, whole_ns), np.nan)
    total = np.where(((seen > 0) | whole) & (counted > 0), counted, seen)
    scale = ratio(np.where(hidden > 0, np.maximum(total - hidden, seen), total), seen)
    later = np.nan_to_num(streams.tokens - streams.first_tokens) * scale[streams.owner]
    streamed_s = streams.per_request(np.add, np.nan_to_num(streams.last_s - streams.first_s))
    all_later = streams.per_request(np.add, later)

    failure = outcome("failure", UNFINISHED, object)
    # Chunks can be missing from a damaged run, and an answer without its end is no answer.
    if Chunk.table in run.damaged:
        kept_until_ns = run.column(Chunk, "time_ns").max(initial=0)
        failure[reported("end_ns") > kept_until_ns] = UNFINISHED
    failure[(failure == "") & (seen == 0) & ~whole] = UNFINISHED
    answer_ns = outcome("answer_ns", UNKNOWN, np.int64)
    sent_again = np.isin(ids, run.column(Refusal, "request"))
    requests = Requests(
        id=ids,
        stage=asked("stage"),
        purpose=np.where(sent_again, Purpose.FIELD_CHECK.value, asked("purpose")),
        class_name=asked("class_name"),
        turn=asked("turn"),
        trial=asked("trial"),
        engine=asked("engine"),
        failure=failure,
        scheduled_s=run_seconds(run, asked("scheduled_ns")),
        sent_s=run_seconds(run, asked("sent_ns")),
        first_s=streams.per_request(np.fmin, streams.first_s),
        answer_s=np.where(answer_ns > UNKNOWN, run_seconds(run, answer_ns), np.nan),
        last_s=np.fmax(whole_s, streams.per_request(np.fmax, streams.last_s)),
        connect_s=reported("connect_ns") / NS_PER_S,
        tpot_s=np.where(all_later > 0, ratio(streamed_s, all_later), np.nan),
        longest_gap_s=np.where(whole, np.nan, streams.per_request(np.fmax, streams.longest_gap_s)),
        asked_prompt_tokens=_known(asked("input_tokens")),
        prompt_tokens=reported("prompt_tokens"),
        shared_tokens=asked("shared_tokens").astype(float),
        cached_tokens=reported("cached_tokens"),
        choices=streams.choices,
        asked_tokens=_known(asked("output_tokens")) * asked("choices"),
        tokens=total,
        chunks=streams.per_request(np.add, streams.chunks),
        later_tokens=streams.per_request(np.fmax, later),
        chunk_scale=scale,
        counted_by=np.where(
            counted > 0,
            outcome("counted_by", "", object),
            np.where(whole, "", TokenSource.CHUNKS.value),
        ),
        kernel_stamped=outcome("kernel_stamped", False, bool),
        server_prefill_s=reported("server_prefill_ns") / NS_PER_S,
        server_decode_s=reported("server_decode_ns") / NS_PER_S,
        draft_tokens=reported("draft_tokens"),
        accepted_tokens=reported("accepted_tokens"),
        streamed=asked("streamed"),
        whole_s=whole_s,
        hidden_tokens=hidden,
        inputs=asked("inputs"),
    )
    return requests, streams


def prompt_sizes(requests: Requests) -> Floats:
    """Prompt tokens; for a stream that ended before its usage, the usual size or that asked for."""
    known = requests.prompt_tokens[(requests.prompt_tokens > 0) & requests.sent_for(Purpose.LOAD)]
    guess = np.fmax(requests.asked_prompt_tokens, np.median(known) if len(known) else 1)
    return np.where(requests.prompt_tokens > 0, requests.prompt_tokens, guess)


def _known(values: Ints) -> Floats:
    return np.where(values > UNKNOWN, values, np.nan)


def ends_s(run: Run, requests: Requests) -> Floats:
    """A request that failed ends with its failure, and one that is open with its last event."""
    last_s: Floats = np.fmax.reduce([requests.scheduled_s, requests.sent_s, requests.last_s])
    ended = run.column(Outcome, "request")
    failed = np.isin(ended, requests.id[~requests.ok])
    failed_s = run_seconds(run, run.column(Outcome, "end_ns")[failed])
    np.maximum.at(last_s, requests.id.searchsorted(ended[failed]), failed_s)
    return last_s
