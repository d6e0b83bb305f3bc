"""Other clients' traffic: what the engine's metrics count beyond our own requests."""

from dataclasses import dataclass, replace

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.tables import RATE_LIMITED
from stallscope.signals.metrics import Metrics, Scraped
from stallscope.signals.requests import UNFINISHED, Requests, prompt_sizes
from stallscope.signals.series import Flags, Floats, Level, Total
from stallscope.timeline.timeline import LONG_PROMPT_TOKENS

_NONE = np.zeros(0)
_MANY_CHOICES = 2


@dataclass(frozen=True)
class OtherPrompts:
    """The engine finished the prefill of `tokens[i]` of them between `after_s[i]` and `by_s[i]`."""

    after_s: Floats
    by_s: Floats
    tokens: Floats


@dataclass(frozen=True)
class Occupancy:
    """The engine's requests at each scrape; `others` is how many of them are not ours.

    Those that are `deferred` wait for something else than a slot or the KV cache. If the gauges
    `lag`, they may miss the latest arrivals.
    """

    time_s: Floats
    running: Floats
    waiting: Floats
    others: Floats
    deferred: Floats | float = 0.0
    lag: bool = False

    @property
    def present(self) -> Floats:
        return self.running + self.waiting + self.deferred

    def others_at(self, times_s: Floats) -> Floats:
        return Total(self.time_s, self.others).at(times_s)

    def seen_near(self, scrapes: Flags, starts_s: Floats, ends_s: Floats) -> Flags:
        """Whether one of the flagged scrapes falls in each interval, or is next to it."""
        flagged = np.concatenate([[0], np.cumsum(scrapes)])
        before = np.maximum(np.searchsorted(self.time_s, starts_s) - 1, 0)
        after = np.minimum(np.searchsorted(self.time_s, ends_s) + 1, len(scrapes))
        return np.asarray(flagged[after] > flagged[before])


@dataclass(frozen=True)
class Traffic:
    """`seen` is false without metrics: other clients can then be neither shown nor ruled out."""

    seen: bool
    prompts: OtherPrompts
    occupancy: Occupancy

    @property
    def alone(self) -> bool:
        return self.seen and not len(self.prompts.tokens) and not self.occupancy.others.any()


def find_traffic(metrics: Metrics, requests: Requests, load_end_s: float) -> Traffic:
    """`requests` is everything that we sent, warm-up and probes too. Each choice is a sequence."""
    sizes = prompt_sizes(requests) * requests.choices
    occupancy = _occupancy(metrics, requests)
    counter = metrics.series.get(Signal.PROMPT_TOKENS)
    if counter is None:
        counter = metrics.series.get(Signal.COMPUTED_PROMPT_TOKENS)
        sizes = sizes - np.nan_to_num(requests.cached_tokens) * requests.choices
    if counter is None or len(counter.values) < 2:
        return Traffic(False, OtherPrompts(_NONE, _NONE, _NONE), occupancy)
    prompts = _other_prompts(counter, requests, sizes)
    return Traffic(True, _with_open_prefill(prompts, occupancy, load_end_s), occupancy)


def _other_prompts(counter: Scraped, requests: Requests, sizes: Floats) -> OtherPrompts:
    # Engines count a prompt as they sample its first token. One of ours that is answered during
    # a scrape looks like someone else's there, until a later scrape takes it back.
    refused = np.isin(requests.failure, ("http-error", RATE_LIMITED))
    during = (requests.sent_s > counter.asked_s[0]) & ~refused
    answered = during & requests.answered
    ours = Level.of_events(requests.first_s[answered], sizes[answered]).at(counter.asked_s)
    ours[-1] = sizes[during & (requests.sent_s < counter.time_s[-1])].sum()
    others = np.minimum.accumulate((counter.increase() - ours)[::-1])[::-1]
    added = np.diff(np.maximum(others, 0))
    grew = added > 0
    return OtherPrompts(counter.asked_s[:-1][grew], counter.time_s[1:][grew], added[grew])


def _with_open_prefill(prompts: OtherPrompts, occupancy: Occupancy, end_s: float) -> OtherPrompts:
    """The first prompt counted after the load was in prefill during it, if it had arrived."""
    late = np.searchsorted(prompts.after_s, end_s)
    scrapes = np.searchsorted(occupancy.time_s, end_s)
    if late == len(prompts.tokens) or not scrapes or not occupancy.others[scrapes - 1]:
        return prompts
    after_s = prompts.after_s.copy()
    after_s[late] = after_s[:late].max(initial=occupancy.time_s[scrapes - 1])
    return replace(prompts, after_s=after_s)


def _occupancy(metrics: Metrics, requests: Requests) -> Occupancy:
    running, waiting = metrics.series.get(Signal.RUNNING), metrics.series.get(Signal.WAITING)
    if running is None or waiting is None:
        return Occupancy(_NONE, _NONE, _NONE, _NONE)
    # A run that was cut may end in the middle of a scrape.
    waiting_now = waiting.at(running.time_s)
    # Every request of ours that may have been in the engine counts as having been there.
    left_s = np.where(
        requests.failure == UNFINISHED, np.inf, np.fmax(requests.last_s, requests.sent_s)
    )
    sequences = requests.choices.astype(float)
    sent, left = Level.of_events(requests.sent_s, sequences), Level.of_events(left_s, sequences)
    ours = sent.at(running.time_s) - left.at(running.asked_s)
    others = np.maximum(running.values + waiting_now - ours, 0)
    gauge = metrics.series.get(Signal.DEFERRED)
    deferred = gauge.at(running.time_s) if gauge else 0.0
    return Occupancy(
        running.time_s, running.values, waiting_now, others, deferred, metrics.gauges_lag
    )


def heavy_choices(sent: Requests, metrics: Metrics) -> float | None:
    """The mean `n` of other clients, if that and not their prompts' length sets them apart.

    `sent` is the load alone, since the metrics span neither the warm-up nor the probes.
    The engine counts a prompt once for each choice, so their requests look like long prompts.
    """
    requests = metrics.gained(f"{Signal.CHOICES}.count") - sent.ok.sum()
    choices = metrics.gained(f"{Signal.CHOICES}.sum") - sent.choices[sent.ok].sum()
    if requests < 1 or choices / requests < _MANY_CHOICES * sent.choices.min():
        return None
    ours = (prompt_sizes(sent) * sent.choices)[sent.answered].sum()
    started = metrics.gained(f"{Signal.TTFT_S}.count") - sent.choices[sent.answered].sum()
    each = (metrics.gained(Signal.PROMPT_TOKENS) - ours) / max(started, choices)
    return float(choices / requests) if each < LONG_PROMPT_TOKENS else None
