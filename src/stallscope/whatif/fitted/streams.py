"""An engine's steps, worked out from the times at which the client got each token.

The streams that are decoding count the steps. First tokens say which of them ended a prefill, and
prompts are prefilled in that order, a step's budget of tokens at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stallscope.signals.chunks import Streams
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Floats, Intervals, Ints, Level, ratio, slot_free_s
from stallscope.timeline.progress import track_progress
from stallscope.whatif.api_server import BURST_S
from stallscope.whatif.fitted.late_tokens import as_made, hands_over_late
from stallscope.whatif.fitted.step_limit import prefill_pauses_s, tokens_per_step
from stallscope.whatif.fitted.windows import Windows
from stallscope.whatif.jobs import KvUse, Limits, in_small_passes

# First tokens of one step reach the client within this share of the shortest time to one.
_SAME_STEP = 0.3
# The last tokens of one batch may still be on their way when the next is sent.
_IDLE = 0.2
_PROMPTS_LOOKED_AT = 20


@dataclass(frozen=True)
class _Chunk:
    """The prompts' part of one step."""

    tokens: float
    pairs: float
    prompts: float
    small: float


class StreamedSteps:
    """Of requests that were answered by one engine."""

    def __init__(self, requests: Requests, streams: Streams, *, overlaps: bool) -> None:
        by_id = requests.where(np.argsort(requests.id))
        gaps = streams.all_gaps(by_id.id, by_id.chunk_scale)
        self.late_tokens = hands_over_late(requests, gaps)
        if self.late_tokens:
            requests, gaps = as_made(requests, gaps)
        self._requests = requests = requests.where(np.argsort(requests.first_s, kind="stable"))
        self._gaps, self.overlaps = gaps, overlaps and not self.late_tokens
        self._progress = progress = track_progress(gaps)
        self._prompt = prompt_sizes(requests)
        self._cached = np.minimum(np.nan_to_num(requests.cached_tokens), self._prompt - 1)
        # A stream's context is its prompt, and the steps since its first token.
        at_zero = (self._prompt - progress.steps.at(requests.first_s)) * requests.choices
        self._at_zero = Level.of_intervals(requests.first_s, requests.last_s, at_zero)
        self._decoding = progress.streams.occupied().integral()
        self._groups = self._by_step()

    def most_running(self) -> int:
        return round(float(self._progress.streams.levels.max(initial=1)))

    def slots_seen(self, kv_tokens: float, kv_use: KvUse) -> int | None:
        """The most streams at once, if requests that the KV cache had room for then waited."""
        requests, most = self._requests, self.most_running()
        free_s = slot_free_s(requests.first_s, requests.last_s, most)
        passed = self._progress.steps.between(requests.sent_s, np.maximum(free_s, requests.sent_s))
        waiting_s = (requests.sent_s + free_s).clip(min=0) / 2
        length = kv_use.held(self._prompt - self._cached + requests.tokens)
        full = self._progress.streams.at(waiting_s) >= most
        held = Level.of_intervals(requests.first_s, requests.last_s, length).at(waiting_s)
        return most if ((passed > 4) & full & (held + length <= kv_tokens)).sum() >= 2 else None

    def batch_tokens_seen(self) -> int | None:
        new = self._prompt - self._cached
        longest = np.argsort(-new)[:_PROMPTS_LOOKED_AT].tolist()
        prompts = ((new[place], self._pauses_s(place)) for place in longest)
        return tokens_per_step(prompts, overlaps=self.overlaps)

    def _pauses_s(self, place: int) -> Floats:
        """Of a stream beside this request's prefill, if no other prompt was prefilled with it."""
        requests, gaps = self._requests, self._gaps
        sent_s, first_s = requests.sent_s[place], requests.first_s[place]
        beside = (requests.first_s < sent_s) & (requests.last_s > first_s)
        rivals = ((requests.first_s > sent_s) & (requests.sent_s < first_s)).sum() - 1
        if rivals or not beside.any():
            return np.zeros(0)
        return prefill_pauses_s(gaps.where(gaps.request == requests.id[beside][0]), sent_s, first_s)

    def windows(self, limits: Limits, spans_s: Sequence[tuple[float, float]]) -> Windows:
        """Those within one of the spans."""
        requests, progress = self._requests, self._progress
        free_s = slot_free_s(requests.first_s, requests.last_s, limits.slots)
        ready_s = np.clip(free_s, requests.sent_s, requests.first_s)
        ends_s = np.array([requests.first_s[group[0]] for group in self._groups])
        prefilling = Intervals(ready_s, requests.first_s)
        others_s = np.concatenate([ready_s, requests.last_s])
        apart = ~prefilling.contains(others_s)
        edges = np.unique(np.concatenate([ends_s, others_s[apart]]))
        steps, batch = progress.per_slice(edges)
        middle_s = (edges[:-1] + edges[1:]) / 2
        sequences = progress.streams.at(middle_s)
        context = ratio(self._at_zero.at(middle_s), sequences) + progress.steps.at(middle_s)
        context = batch * np.where(sequences > 0, context, self._prompt.mean()).clip(min=0)
        decoding_s = self._decoding.per_slice(edges)
        idle = decoding_s < _IDLE * np.diff(edges)
        batch, context = batch * ~idle, context * ~idle
        place = np.searchsorted(edges, ends_s) - 1
        chunks = self._chunks(limits, ready_s, ends_s, batch[place])
        ending = dict(zip(place.tolist(), range(len(place)), strict=True))
        opened = prefilling.level().at(edges[:-1] - 1e-9) == 0
        plain = steps.copy()
        plain[place] = (steps[place] - np.array([*map(len, chunks)]) * limits.mixed_steps).clip(0)
        # An engine that schedules ahead hands over a step's tokens once it has launched the next.
        # So prefills that follow one another are timed together. After a pause, any engine's are.
        within = np.where(idle, 1, 0.5 * (limits.overlaps or limits.late_tokens))
        continued = np.zeros(len(steps), bool)
        continued[place[:-1]] = (np.diff(place) == 1) & (plain[place[1:]] < within[place[:-1]])
        came = self._came_at_once(edges)
        windows: list[list[float]] = []
        rows: list[list[float]] = []

        def add(at: int, opening: Sequence[float], *parts: tuple[float, _Chunk, int]) -> None:
            """`opening` is the window's time before this slice, and what was sent as it began."""
            for count, chunk, ahead in (part for part in parts if part[0]):
                beside = limits.mixed_steps or not chunk.tokens
                few = chunk.tokens / max(chunk.prompts, 1) < limits.few_tokens
                decoded = batch[at] * beside, context[at] * beside + chunk.pairs * few
                rows.append([len(windows), count, *decoded, *vars(chunk).values(), ahead])
            windows.append([edges[at + 1], opening[0] + edges[at + 1] - edges[at], *opening[1:]])

        decode, nothing = _Chunk(0, 0, 0, 0), (0.0, 0.0, 0.0)
        for at, length_s in enumerate(np.diff(edges).tolist()):
            if not any(since <= edges[at] and edges[at + 1] <= until for since, until in spans_s):
                continue
            streamed = decoding_s[at] >= 0.999 * length_s
            if at not in ending:
                if streamed and steps[at] >= 1:
                    add(at, nothing, (steps[at], decode, 0))
                continue
            group, own = self._groups[ending[at]], [(1.0, c, 0) for c in chunks[ending[at]]]
            sent = self._prompt[group].sum()
            if streamed and continued[at - 1] and windows and windows[-1][0] == edges[at]:
                add(at, windows.pop()[1:], (plain[at], decode, 0), *own)
            elif streamed:
                add(at, nothing, (plain[at], decode, 0), *own)
                alone = len(group) == 1 and opened[at] and requests.sent_s[group[0]] == edges[at]
                if alone and not continued[at]:
                    add(at, (0, sent, 0), (0.5, decode, 0), (1, decode, 1), *own)
            elif idle[at]:
                add(at, (0, sent, max(came[at] - 1, 0)) if opened[at] else nothing, *own)
        return Windows.of_rows(windows, rows, at_client=True)

    def _came_at_once(self, from_s: Floats) -> Ints:
        sent_s = np.sort(self._requests.sent_s)
        return np.searchsorted(sent_s, from_s + BURST_S) - np.searchsorted(sent_s, from_s)

    def _by_step(self) -> list[Ints]:
        """The requests whose first tokens came from one step."""
        first_s, ttft_s = self._requests.first_s, self._requests.first_s - self._requests.sent_s
        # An engine may hand over its first step's tokens only when it has launched the second.
        opens = self._progress.streams.at(first_s - 1e-4) == 0
        near_s = np.maximum(_SAME_STEP * ttft_s.min(), _SAME_STEP / 2 * ttft_s * opens)[:-1]
        if self.overlaps:
            # Then a request's second token comes with the first ones of the next step.
            gaps, order = self._gaps, np.argsort(self._requests.id)
            own = order[np.searchsorted(self._requests.id, gaps.request, sorter=order)]
            second_s = np.full(len(first_s), np.inf)
            np.minimum.at(second_s, own, gaps.end_s)
            near_s = np.minimum(near_s, (second_s - first_s)[:-1].clip(min=1e-3) / 2)
        return np.split(np.arange(len(first_s)), np.flatnonzero(np.diff(first_s) > near_s) + 1)

    def _chunks(
        self, limits: Limits, ready_s: Floats, ends_s: Floats, batch: Floats
    ) -> list[list[_Chunk]]:
        """For each group, the steps since the group before that prefilled anything."""
        done, every = self._cached.copy(), []
        for number, group in enumerate(self._groups):
            room = max(limits.batch_tokens - batch[number] * limits.mixed_steps, 1)
            left = (self._prompt - done)[group]
            tokens, pairs = float(left.sum()), float(left @ (done[group] + left / 2))
            count = max(math.ceil(tokens / room), 1)
            # What the last step has to spare goes to the next prompt, if that was waiting.
            spare, following = count * room - tokens, group[-1] + 1
            began_s = ends_s[number - 1] if number else -math.inf
            if (
                following < len(done)
                and ready_s[following] < max(began_s, ready_s[group].max())
                and spare < self._prompt[following] - done[following]
            ):
                tokens, pairs = tokens + spare, pairs + spare * (done[following] + spare / 2)
                done[following] += spare
            edges, own = np.r_[0, np.cumsum(left), tokens], []
            for start, end in pairwise([*(room * np.arange(count)).tolist(), tokens]):
                size, chunks = end - start, np.diff(edges.clip(start, end)).tolist()
                small = in_small_passes(chunks, equal=limits.equal_passes)
                own.append(_Chunk(size, pairs * size / tokens, len(group) / count, small))
            every.append(own)
        return every
