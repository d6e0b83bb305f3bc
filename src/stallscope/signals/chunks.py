"""Reads the chunks table in blocks, so that a long run needs little more than the table itself."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stallscope.run.reader import Run
from stallscope.run.tables import Chunk
from stallscope.signals.series import Flags, Floats, Intervals, Ints, run_seconds

_BLOCK_ROWS = 2**15
_MAX_CHOICES = 1024


@dataclass(frozen=True)
class Block:
    """Chunks by stream and then by time. `previous_s` is NaN for the first of a stream."""

    stream: Ints
    previous_s: Floats
    time_s: Floats
    tokens: Floats


@dataclass(frozen=True)
class Gaps(Intervals):
    """The time between two chunks of a stream, and the tokens that the second one brought."""

    request: Ints
    tokens: Floats


class Streams:
    """A stream is one choice of one request. `owner` is its request's place among the `ids`."""

    def __init__(self, run: Run, ids: Ints) -> None:
        self._run, self.ids, self.chunk_count = run, ids, run.tables[Chunk].num_rows
        self.choices = np.ones(len(ids), np.int64)
        for owner, choice, _, _ in self._columns():
            np.maximum.at(self.choices, owner[choice > 0], choice[choice > 0] + 1)
        self.owner = np.repeat(np.arange(len(ids)), self.choices)
        self._first_stream = np.cumsum(self.choices) - self.choices
        count = len(self.owner)
        self.first_s, self.last_s, self.first_tokens = np.full((3, count), np.nan)
        self.tokens, self.chunks, self.longest_gap_s = np.zeros((3, count))
        for block in self.blocks():
            opens = np.isnan(block.previous_s)
            self.first_s[block.stream[opens]] = block.time_s[opens]
            self.first_tokens[block.stream[opens]] = block.tokens[opens]
            starts = np.flatnonzero(np.diff(block.stream, prepend=-1))
            present = block.stream[starts]
            self.last_s[present] = np.maximum.reduceat(block.time_s, starts)
            self.tokens[present] += np.add.reduceat(block.tokens, starts)
            self.chunks[present] += np.diff(starts, append=len(block.stream))
            longest_s = np.fmax.reduceat(block.time_s - block.previous_s, starts)
            self.longest_gap_s[present] = np.fmax(self.longest_gap_s[present], longest_s)

    def per_request(self, reduce: np.ufunc, values: Floats) -> Floats:
        return reduce.reduceat(values, self._first_stream) if len(values) else values

    def blocks(self) -> Iterator[Block]:
        latest_s = np.full(len(self.owner), np.nan)
        for owner, choice, times_ns, tokens in self._columns():
            stream = self._first_stream[owner] + choice
            order = np.lexsort((times_ns, stream))
            stream = stream[order]
            time_s = np.fmax(run_seconds(self._run, times_ns[order]), latest_s[stream])
            opens, closes = np.diff(stream, prepend=-1) != 0, np.diff(stream, append=-1) != 0
            previous_s = np.where(opens, latest_s[stream], np.roll(time_s, 1))
            latest_s[stream[closes]] = time_s[closes]
            yield Block(stream, previous_s, time_s, np.maximum(tokens[order], 1.0))

    def gaps(self, ids: Ints, scale: Floats | None = None) -> Iterator[Gaps]:
        """Of the requests with these ids. `scale` goes with them, and multiplies their tokens."""
        factor = np.zeros(len(self.ids))
        factor[np.searchsorted(self.ids, ids)] = 1.0 if scale is None else scale
        for block in self.blocks():
            owner = self.owner[block.stream]
            kept: Flags = (factor[owner] > 0) & ~np.isnan(block.previous_s)
            tokens = (block.tokens * factor[owner])[kept]
            yield Gaps(block.previous_s[kept], block.time_s[kept], self.ids[owner[kept]], tokens)

    def all_gaps(self, ids: Ints, scale: Floats) -> Gaps:
        return Gaps.concatenate(list(self.gaps(ids, scale)))

    def _columns(self) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
        """Without the chunks of requests that a damaged run has lost."""
        table = self._run.tables[Chunk]
        for start in range(0, table.num_rows if len(self.ids) else 0, _BLOCK_ROWS):
            part = table.slice(start, _BLOCK_ROWS)
            request, choice, times_ns, tokens = (
                part[name].to_numpy() for name in ("request", "choice", "time_ns", "tokens")
            )
            owner = np.searchsorted(self.ids, request).clip(max=len(self.ids) - 1)
            kept = (self.ids[owner] == request) & (choice >= 0) & (choice < _MAX_CHOICES)
            if kept.any():
                yield owner[kept], choice[kept], times_ns[kept], tokens[kept]
