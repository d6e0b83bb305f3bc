"""vLLM's series for a made-up replica on a GPU, from a model of its steps and its queue.

They test what no lab here can record: days of traffic, many replicas, Kubernetes's labels, DCGM.
"""

from dataclasses import dataclass, field

import numpy as np
from monitoring import Stored

START_S = 1_780_272_000
SCRAPE_S = 15
HOUR = 3600 // SCRAPE_S
SLOTS, OUTPUT, PROMPT, CACHED = 48, 200, 1200, 800
_STEP_S, _SEQUENCE_S, _PROMPT_TOKEN_S = 0.010, 0.00015, 0.00004
_MOST_WAITING = 200


@dataclass
class Replica:
    """Each array has a value for each scrape, and may be changed before `series` is called."""

    pod: str
    scrapes: int
    seed: int = 0
    labels: dict = field(default_factory=dict)

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.time_s = START_S + SCRAPE_S * np.arange(self.scrapes) + self.rng.uniform(0, SCRAPE_S)
        self.time_s = self.time_s.round(3)
        self.rate = 4 + 3 * np.sin(2 * np.pi * (self.time_s - START_S) / 86400)
        self.slowness, self.accepted = np.ones(self.scrapes), np.zeros(self.scrapes)
        self.failing, self.restarts = np.zeros(self.scrapes), []
        # Where it is not scraped, and where it is scraped in vain.
        self.absent, self.down = np.zeros(self.scrapes, bool), np.zeros(self.scrapes, bool)
        self.labels = {
            "job": "vllm",
            "namespace": "chat",
            "pod": self.pod,
            "instance": f"10.0.0.{self.seed % 250}:8000",
        } | self.labels

    def series(self):
        asked = self.rng.poisson(self.rate * SCRAPE_S) * ~(self.absent | self.down)
        slowness = self.slowness * self.rng.lognormal(0, 0.04, self.scrapes)
        prefill_s, steps = (PROMPT - CACHED) * _PROMPT_TOKEN_S, OUTPUT / (1 + self.accepted)
        # A request takes so much of the engine's time that no other can share.
        own_s = slowness * (steps * _SEQUENCE_S + prefill_s)
        most = SCRAPE_S / (own_s + slowness * steps * _STEP_S / SLOTS)
        waiting = np.zeros(self.scrapes)
        for n in range(int(np.argmax(asked > most)), self.scrapes * bool((asked > most).any())):
            waiting[n] = min(max(waiting[n - 1] + asked[n] - most[n], 0), _MOST_WAITING)
        done = np.rint(np.minimum(asked + np.append(0, waiting[:-1]), most))
        gap_s = slowness * _STEP_S / (1 - done * own_s / SCRAPE_S)
        decode_s, queue_s = done * steps * gap_s, waiting * SCRAPE_S
        prefilled_s = done * (gap_s + slowness * prefill_s)
        running = np.minimum(self.rng.poisson(decode_s / SCRAPE_S), SLOTS)
        gauges = {
            "num_requests_running": running,
            "num_requests_waiting": np.rint(waiting),
            "kv_cache_usage_perc": running / SLOTS / 2,
        }
        counters = {
            "num_preemptions_total": 0 * done,
            "prompt_tokens_total": done * PROMPT,
            "prompt_tokens_cached_total": done * CACHED,
            "prefix_cache_queries_total": done * PROMPT,
            "prefix_cache_hits_total": done * CACHED,
            "generation_tokens_total": done * OUTPUT,
            "spec_decode_num_accepted_tokens_total": done * (OUTPUT - steps),
            "iteration_tokens_total_count": np.rint(np.minimum(SCRAPE_S / gap_s, done * steps)),
        }
        for name, (total, count) in {
            "inter_token_latency_seconds": (decode_s, done * steps),
            "request_queue_time_seconds": (queue_s, done),
            "request_prefill_time_seconds": (prefilled_s, done),
            "time_to_first_token_seconds": (queue_s + prefilled_s + 0.005 * done, done),
            "e2e_request_latency_seconds": (queue_s + prefilled_s + decode_s, done),
            "request_params_n": (done, done),
        }.items():
            counters |= {f"{name}_sum": total, f"{name}_count": count}
        own = {"engine": "0", "model_name": "qwen"}
        yield from (self._stored(f"vllm:{n}", values, own) for n, values in gauges.items())
        yield from (self._stored(f"vllm:{n}", self._total(g), own) for n, g in counters.items())
        for status, gains in ("2xx", done), ("5xx", np.rint(self.failing * done)):
            route = {"handler": "/v1/chat/completions", "status": status}
            totals = self._total(gains)
            yield self._stored("http_requests_total", np.where(totals > 0, totals, np.nan), route)
        up = np.where(self.absent, np.nan, ~self.down)
        yield Stored(self.labels | {"__name__": "up"}, self.time_s, up)

    def of_host(self, name, values, /, **labels):
        """A series of another exporter. A counter is given by its rate."""
        values = np.broadcast_to(np.asarray(values, float), self.scrapes)
        if name.endswith("_total"):
            values = np.cumsum(values * SCRAPE_S)
        return Stored(labels | {"__name__": name}, self.time_s + 4, values)

    def _total(self, gains):
        totals = np.cumsum(gains, dtype=float)
        for place in self.restarts:
            totals[place:] -= totals[place - 1]
        return totals

    def _stored(self, name, values, labels):
        values = np.where(self.absent | self.down, np.nan, values)
        return Stored(self.labels | labels | {"__name__": name}, self.time_s, values)
