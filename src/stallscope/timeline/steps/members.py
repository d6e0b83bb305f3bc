"""The members of each step's batch, joined to the client's requests by id."""

import re
from bisect import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from stallscope.run.probe_tables import BatchMember, Handover, Preemption, Sequence
from stallscope.run.reader import Run
from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags, Floats, Ints, run_seconds
from stallscope.timeline.steps.steps import Steps

NOBODY = -1

# Any other option makes the sampler do more than pick a token.
_FREE_OPTIONS = {"temperature"}
# In a server's own traffic, a kind of request that is rarer than this is no baseline.
_USUAL_SHARE = 0.1


@dataclass(frozen=True)
class BatchSpans:
    """A sequence was in the batch with so many `tokens` from step `first` up to `end`."""

    sequence: Ints
    first: Ints
    end: Ints
    tokens: Floats
    prefill: Flags

    @property
    def steps(self) -> Ints:
        return self.end - self.first


@dataclass(frozen=True)
class Members:
    """The sequences that were scheduled. `owner` is an index into the load's requests, or NOBODY.

    A sequence is `heavy` if its sampling parameters cost more than the load's cheapest ones.
    """

    rows: list[Sequence]
    owner: Ints
    arrived_s: Floats
    choices: Ints
    heavy: Flags
    spans: BatchSpans
    # The sequence and the step of each preemption.
    preemptions: tuple[Ints, Ints]
    step_count: int

    @cached_property
    def first_step(self) -> Ints:
        return self.reduce(np.minimum, self.spans.first, self.step_count)

    @cached_property
    def last_step(self) -> Ints:
        return self.reduce(np.maximum, self.spans.end - 1, 0)

    @cached_property
    def recomputing(self) -> Flags:
        """For each span: whether it recomputes KV cache that a preemption freed."""
        first_preempted = np.full(len(self.rows), self.step_count)
        np.minimum.at(first_preempted, *self.preemptions)
        return self.spans.prefill & (self.spans.first >= first_preempted[self.spans.sequence])

    def reduce(self, how: np.ufunc, of_spans: Ints, start: int) -> Ints:
        values = np.full(len(self.rows), start)
        how.at(values, self.spans.sequence, of_spans)
        return values

    def per_request(self, how: np.ufunc, of_sequences: Floats | Ints, start: float) -> Floats:
        values, ours = np.full(self.owner.max() + 1, start, float), self.owner != NOBODY
        how.at(values, self.owner[ours], of_sequences[ours])
        return values

    def per_step(self, of_spans: Floats | Flags) -> Floats:
        count = self.step_count + 1
        joined, left = (np.bincount(s, of_spans, count) for s in (self.spans.first, self.spans.end))
        return np.asarray(np.cumsum(joined - left)[:-1].round(9), float)

    def largest_in_step(self, chosen: Flags) -> Ints:
        """The sequence with the most tokens among the chosen spans of each step, or NOBODY."""
        spans, largest = self.spans, np.full(self.step_count, NOBODY)
        for span in np.flatnonzero(chosen)[np.argsort(spans.tokens[chosen], kind="stable")]:
            largest[spans.first[span] : spans.end[span]] = spans.sequence[span]
        return largest


def read_members(run: Run, steps: Steps, requests: Requests | None) -> Members:
    """Without a load of ours, every request that the engine had counts as ours."""
    known = {row.sequence: row for row in read_sequences(run)}
    sequence, first_step, count = (
        run.column(BatchMember, n) for n in ("sequence", "first_step", "steps")
    )
    first, end = np.searchsorted(steps.number, [first_step, first_step + count])
    kept = (end > first) & np.isin(sequence, list(known))
    numbers, place = np.unique(sequence[kept], return_inverse=True)
    rows = [known[number] for number in numbers.tolist()]
    tokens, prefill = (run.column(BatchMember, name)[kept] for name in ("tokens", "prefill"))
    spans = BatchSpans(place, first[kept], end[kept], tokens.clip(min=1).astype(float), prefill)

    if requests is None:
        owner = np.unique([row.name for row in rows], return_inverse=True)[1]
    else:
        owner = find_owners(rows, requests, run.manifest.workload.request_tag)
    seen = Counter(row.name for row in known.values() if row.answers)
    choices = np.array([seen[row.name] or 1 for row in rows], np.int64)
    first_step_s = np.full(len(rows), np.inf)
    np.minimum.at(first_step_s, place, steps.start_s[spans.first])
    arrived_ns = np.array([row.arrived_ns for row in rows], np.int64)
    arrived_s = np.where(arrived_ns < 0, first_step_s, run_seconds(run, arrived_ns))

    preempted, at = run.column(Preemption, "sequence"), run.column(Preemption, "step")
    seen_both = np.isin(preempted, numbers) & np.isin(at, steps.number)
    return Members(
        rows=rows,
        owner=owner,
        arrived_s=np.minimum(arrived_s.clip(min=0), first_step_s),
        choices=choices,
        heavy=_heavy(rows, choices, owner, _USUAL_SHARE * (requests is None)),
        spans=spans,
        preemptions=(
            np.searchsorted(numbers, preempted[seen_both]),
            np.searchsorted(steps.number, at[seen_both]),
        ),
        step_count=len(steps),
    )


def read_sequences(run: Run) -> list[Sequence]:
    """Each with its request's id and its arrival as the API server recorded them, if it did."""
    handovers: dict[str, list[Handover]] = defaultdict(list)
    for handover in sorted(run.rows(Handover), key=lambda row: row.time_ns):
        handovers[handover.name].append(handover)

    def completed(row: Sequence) -> Sequence:
        # Clients choose the ids, and may use one again.
        alike = handovers.get(row.name, [])
        if not (before := bisect(alike, row.arrived_ns, key=lambda handover: handover.time_ns)):
            return row
        last = alike[before - 1]
        return msgspec.structs.replace(row, name=last.request, arrived_ns=last.time_ns)

    return [completed(row) for row in run.rows(Sequence)]


def costly_options(options: str) -> frozenset[str]:
    return frozenset(word for word in options.split() if word.split("=")[0] not in _FREE_OPTIONS)


def find_owners(rows: list[Sequence], requests: Requests, tag: str) -> Ints:
    places = {str(request): place for place, request in enumerate(requests.id.tolist())}
    ours = re.compile(re.escape(tag) + r"(\d+)")
    found = (ours.search(row.name) if tag else None for row in rows)
    return np.array([places.get(m[1], NOBODY) if m else NOBODY for m in found], np.int64)


def _heavy(rows: list[Sequence], choices: Ints, owner: Ints, least_share: float) -> Flags:
    """A sequence's kind is its `n` and its costly sampling options."""
    kinds = list(zip(choices.tolist(), (costly_options(row.options) for row in rows), strict=True))
    counts = Counter(kind for place, kind in set(zip(owner, kinds, strict=True)) if place != NOBODY)
    least = min(least_share * counts.total(), max(counts.values(), default=0))
    usual = [(n, len(opts), sorted(opts)) for (n, opts), count in counts.items() if count >= least]
    fewest, _, cheapest = min(usual, default=(1, 0, []))
    return np.array([n > fewest or not opts.issubset(cheapest) for n, opts in kinds], bool)
