"""Faults between the client and the engine."""

import math
from dataclasses import replace
from functools import partial
from random import Random

from stallscope.lab import proxies
from stallscope.lab.cases.loads import round_s, streams_of, with_rate, with_streams
from stallscope.lab.cases.setup import GPU, PROBED, Kind, Setup, Variants
from stallscope.lab.vllm_faults import BLOCK_HEADER
from stallscope.units import counted


def compressing(rng: Random, setup: Setup) -> Variants:
    setup = replace(setup, passes_metrics_url=rng.random() < 0.5)
    faulty = replace(setup, proxy=partial(proxies.nginx, directives=proxies.COMPRESSED))
    return Variants("nginx compresses the stream", faulty, replace(setup, proxy=proxies.nginx))


def collecting(rng: Random, setup: Setup) -> Variants:
    size = rng.choice([4096, 8192, 2**20])
    setup = replace(setup, passes_metrics_url=rng.random() < 0.5)
    faulty = replace(setup, proxy=partial(proxies.gateway, buffer_bytes=size))
    return Variants(f"a gateway holds {size} bytes", faulty, replace(setup, proxy=proxies.gateway))


def few_connections(rng: Random, setup: Setup) -> Variants:
    most = rng.choice([1, 1, 2])
    setup = replace(with_streams(setup, 4), passes_metrics_url=rng.random() < 0.5)
    faulty = replace(setup, proxy=partial(proxies.gateway, connections=most))
    how = f"a gateway with {counted(most, 'connection')}"
    return Variants(how, faulty, replace(setup, proxy=proxies.gateway))


def narrow_client(rng: Random, setup: Setup) -> Variants:
    rate = rng.uniform(2, 4) / round_s(setup, 1)
    setup = with_rate(setup, rate).with_load(arrival="constant")
    setup = replace(setup, span_s=4 * round_s(setup, 1))
    return Variants(
        "the client allows one request in flight", setup.with_load(concurrency=1), setup
    )


def blocked_frontend(rng: Random, setup: Setup) -> Variants:
    held_ms = rng.randint(500, 1200)
    if setup.engine == GPU:
        held_ms = round(held_ms * 0.8 * round_s(setup, 1) / math.sqrt(streams_of(setup)))
    faulty = replace(setup, headers={BLOCK_HEADER: str(held_ms)})
    return Variants(f"each request holds the API server for {held_ms} ms", faulty, setup)


KINDS = (
    Kind("compressing", "proxy-buffering", compressing, needs=("nginx",)),
    Kind("collecting", "proxy-buffering", collecting),
    Kind("connections", "connection-cap", few_connections),
    Kind("narrow-client", "client-saturated", narrow_client),
    Kind("blocked-frontend", "frontend-bound", blocked_frontend, PROBED),
)
