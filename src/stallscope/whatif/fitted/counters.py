"""An engine's steps and its traffic, worked out from the slices of a watch or a history."""

import math
from dataclasses import dataclass

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.scrapes import Slices, over
from stallscope.signals.series import Floats, Total, ratio
from stallscope.timeline.assumptions import OUTPUT_TOKENS
from stallscope.whatif.fitted.windows import Windows
from stallscope.whatif.jobs import KvUse, Limits
from stallscope.whatif.queue import steady_count

_LEAST_TOKENS = 5
_PEAK_S = 300.0


@dataclass(frozen=True)
class CountedTraffic:
    """Means of one replica's requests while it had any. `streams` is their number, if steady."""

    requests: float
    rate_per_s: float
    peak_per_s: float
    streams: int | None
    prompt_tokens: float
    cached_share: float
    output_tokens: float
    # The engine does not count its requests.
    lengths_assumed: bool
    tpot_s: float


class CountedSteps:
    """Of one replica. `answer_tokens` is for an engine that counts no requests."""

    def __init__(self, slices: Slices, answer_tokens: float | None = None) -> None:
        self._slices, work = slices, slices.work
        self._usable = (work.tokens >= _LEAST_TOKENS) & (work.decode_s > 0) & ~slices.interrupted
        self._work = work = work.where(self._usable)
        self._counts_requests = bool(work.requests.any())
        self._requests = (
            work.requests
            if self._counts_requests
            else work.tokens / (answer_tokens or OUTPUT_TOKENS.value)
        )
        self._assumes = not (self._counts_requests or answer_tokens)
        self._running = np.nan_to_num(slices.values(Signal.RUNNING, self._usable))
        self._waiting = np.nan_to_num(slices.values(Signal.WAITING, self._usable))
        self._busy_share = float((self._running > 0).mean()) if self._running.any() else 1.0

    def __bool__(self) -> bool:
        return bool(self._usable.any())

    def most_running(self) -> int:
        return round(float(self._running.max(initial=self._batch().max())))

    def slots_seen(self, kv_tokens: float, kv_use: KvUse) -> int | None:
        """A full KV cache makes requests wait too, and at one number of them if they are alike."""
        queued = self._running[self._waiting > 0]
        most, traffic = self.most_running(), self.traffic()
        full = (queued == self._running.max(initial=0)).sum() >= max(3, len(queued) / 2)
        length = traffic.prompt_tokens * (1 - traffic.cached_share) + traffic.output_tokens
        return most if full and (most + 1) * kv_use.held(length) <= kv_tokens else None

    def traffic(self) -> CountedTraffic:
        work, requests = self._work.summed(), float(self._requests.sum())
        edges = np.append(0, np.cumsum(self._work.length_s))
        so_far = Total.of_slices(edges, self._requests)
        rates = so_far.per_slice(np.arange(0, edges[-1], _PEAK_S)) / _PEAK_S
        held = self._running + self._waiting
        steady = steady_count(held, np.ones(len(held))) if len(held) else None
        # Slices without a token, between two that have some, are part of sparse traffic.
        every, used = self._slices.work.length_s, np.flatnonzero(self._usable)
        span_s = work.length_s if steady else float(every[used[0] : used[-1] + 1].sum())
        return CountedTraffic(
            requests=requests,
            rate_per_s=requests / span_s,
            peak_per_s=float(np.quantile(rates, 0.95)) if len(rates) else requests / span_s,
            streams=round(steady) if steady else None,
            prompt_tokens=max(work.prompt_tokens / requests, 1),
            cached_share=1 - over(work.computed_tokens, work.prompt_tokens)
            if work.prompt_tokens
            else 0.0,
            output_tokens=work.tokens / requests + self._counts_requests,
            lengths_assumed=self._assumes,
            tpot_s=work.token_s,
        )

    def windows(self, limits: Limits) -> Windows:
        work, traffic, batch = self._work, self.traffic(), self._batch()
        whole = work.summed()
        # Prompts that come together are prefilled in one step, while nothing decodes.
        alone_s = whole.length_s * self._busy_share - float((work.decode_s / batch).sum())
        mean_batch = float(np.average(batch, weights=work.tokens))
        bursts = mean_batch > 1.5 and traffic.streams and alone_s > whole.prefill_s / mean_batch / 2
        together = min(max(over(whole.prefill_s, alone_s), 1), mean_batch) if bursts else 1.0
        context = traffic.prompt_tokens + traffic.output_tokens / 2
        windows: list[list[float]] = []
        rows: list[list[float]] = []
        for at, end_s in enumerate(self._slices.edges[1:][self._usable].tolist()):
            sequences, requests = batch[at], self._requests[at]
            tokens = work.computed_tokens[at] / requests if requests else 0.0
            beside = max(sequences - together, 0) * limits.mixed_steps
            chunks = math.ceil(tokens * together / max(limits.batch_tokens - beside, 1))
            size, cached = over(tokens * together, chunks), traffic.cached_share * context
            prefills = requests / together * chunks
            mixed = [beside, beside * context, size, size * (cached + tokens / 2)]
            mixed += [over(together, chunks), 0, 0]
            among = prefills * min(max(sequences - together, 0), 1)
            plain = max(work.tokens[at] / sequences - among * limits.mixed_steps, 0)
            rows.append([len(windows), plain, sequences, sequences * context, 0, 0, 0, 0, 0])
            rows.append([len(windows), among, *mixed])
            windows.append([end_s, work.decode_s[at] / sequences, 0, 0])
            if prefills and work.prefill_s[at] > 0:
                rows.append([len(windows), prefills, *mixed])
                windows.append([end_s, work.prefill_s[at] / together, 0, 0])
        return Windows.of_rows(windows, rows)

    def _batch(self) -> Floats:
        """An engine that counts no requests adds a request's tokens only when that ends."""
        work = self._work
        gauged = ratio(work.running_s, work.length_s * self._busy_share)
        counted = self._counts_requests and work.steps.all()
        return (ratio(work.sequences + work.requests, work.steps) if counted else gauged).clip(
            min=1
        )
