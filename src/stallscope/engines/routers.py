"""Routers that answer like an engine, and the lists of replicas that they publish."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.catalogue import OTHER, PRODUCTION_STACK, WORKER_GATEWAY
from stallscope.engines.engine import Engine, Fetch
from stallscope.engines.prometheus import samples_of
from stallscope.engines.replies import decoded
from stallscope.run.manifest import ServingRole

NAME_THE_REPLICAS = "add --replicas router, or name each replica with --metrics"

_PODS = "vllm:healthy_pods_total"
_ENGINE_SERIES = re.compile(rb"^vllm:(prompt|generation)_tokens_total", re.MULTILINE)
# A gateway lists each data-parallel engine of a server, as URL@RANK.
_RANK = re.compile(r"@\d+$")
_WORKERS_TIMEOUT_S = 3.0


class Worker(NamedTuple):
    url: str
    role: ServingRole = ""


class _Worker(msgspec.Struct):
    url: str
    worker_type: str


class _Workers(msgspec.Struct):
    workers: list[_Worker]


def router_at(address: Address, fetch: Fetch, engine: Engine) -> tuple[str, list[Worker]] | None:
    """Its name and its replicas. `engine` is what the server seems to be."""
    with suppress(OSError):
        if listed := decoded(address.get("/workers", _WORKERS_TIMEOUT_S).body, _Workers):
            return WORKER_GATEWAY, list(map(_worker, listed.workers))
    # Its page has the names of vLLM's gauges, and none of its counters.
    page = fetch("/metrics") if engine.owner in (None, "vllm") else None
    if page and _PODS.encode() in page and not _ENGINE_SERIES.search(page):
        servers = (series.labels.get("server") for series, _ in samples_of(page, [_PODS]))
        return PRODUCTION_STACK, [Worker(url) for url in servers if url]
    return None


def through_router(engine: Engine) -> Engine:
    """It takes the requests of the engine behind it, and shows nothing else of that."""
    return replace(
        engine,
        advice=replace(OTHER.advice, enable_metrics=NAME_THE_REPLICAS),
        **{
            name: getattr(OTHER, name)
            for name in ("metrics", "flags", "rank_header", "describe", "in_effect", "serving")
        },
    )


def serving_role(word: str) -> ServingRole:
    word = word.lower()
    return "prefill" if word.startswith("prefill") else "decode" if word == "decode" else ""


def _worker(listed: _Worker) -> Worker:
    return Worker(_RANK.sub("", listed.url), serving_role(listed.worker_type))
