"""Turns the options into everything that a driver needs. Files are read, and no server is asked."""

import os
import secrets
from dataclasses import dataclass, replace

import msgspec

from stallscope.errors import InputError
from stallscope.load.checks import MAX_SECONDS, MAX_WORKERS
from stallscope.load.mix import Source, read_sources
from stallscope.load.options import Load, listed
from stallscope.load.slo import DEFAULT_DURATION_S, parse_slo
from stallscope.load.words import Words, load_words
from stallscope.run.manifest import Slo, Stage, Workload

_DEFAULT_BURSTINESS = 0.25
_FIRST_SEARCH_RATE_PER_S = 1.0
_STREAMS_PER_WORKER = 256


@dataclass(frozen=True)
class Plan:
    """`nonce` is new for each run. The workload's model is empty until the server has named one.

    `engines` is the number of data-parallel engines that a request can be routed to, if there are
    several. Each is warmed up. With `pinned`, the measured requests are routed too.
    `ignored_fields` are left out of requests, like those that the server rejects.
    """

    workload: Workload
    sources: tuple[Source, ...]
    words: Words
    nonce: str
    engines: int = 0
    pinned: bool = False
    ignored_fields: tuple[str, ...] = ()

    @property
    def named_model(self) -> str | None:
        """None if some class leaves the choice to the server."""
        models = [source.spec.model for source in self.sources]
        return self.workload.model or (models[0] if all(models) else None)

    @property
    def generates(self) -> bool:
        return any(not source.spec.inputs for source in self.sources)

    @property
    def all_streamed(self) -> bool:
        return all(source.streamed_share == 1 for source in self.sources)

    def for_engines(self, engines: int, *, pinned: bool) -> "Plan":
        return replace(self, engines=engines, pinned=pinned and engines > 0)

    def warming(self, replicas: int) -> "Plan":
        return replace(self, workload=msgspec.structs.replace(self.workload, warmup=replicas))

    def fitting(self, budget_s: float) -> "Plan":
        stages = (Stage(None, duration_s=budget_s, trace_speed=1.0),)
        changes = {"fitting": True, "cache": "cold", "slo": None, "workers": 1}
        workload = msgspec.structs.replace(self.workload, stages=stages, **changes)
        return replace(self, workload=workload)

    def for_server(self, model: str, ignored_fields: tuple[str, ...]) -> "Plan":
        workload = msgspec.structs.replace(self.workload, model=model)
        return replace(self, workload=workload, ignored_fields=ignored_fields)


def plan_load(load: Load, default_warmup: int) -> Plan:
    sources, words = read_sources(load), load_words(load.tokenizer)
    stages = _stages(load, sources)
    bursty = load.arrival == "bursty"
    workload = Workload(
        model=load.model or "",
        arrival=load.arrival,
        warmup=default_warmup if load.warmup is None else load.warmup,
        seed=load.seed,
        timeout_s=load.timeout,
        stages=stages,
        burstiness=(load.burstiness or _DEFAULT_BURSTINESS) if bursty else None,
        classes=tuple(source.spec for source in sources),
        cache=load.cache,
        slo=_slo(load, sources),
        find_max_rate=load.find_max_rate,
        workers=load.workers or _enough_workers(stages, on_cluster=load.ray is not None),
        keep_alive=load.keep_alive,
        tokenizer=words.tokenizer is not None,
        request_tag=f"stallscope-{secrets.token_hex(4)}-",
    )
    return Plan(workload, sources, words, secrets.token_urlsafe(32))


def _slo(load: Load, sources: tuple[Source, ...]) -> Slo | None:
    if load.slo is None:
        return None
    slo = parse_slo(load.slo, load.slo_share)
    of_streams = sorted(slo.limits_ms.keys() - {"e2e"})
    if of_streams and not any(source.streamed_share for source in sources):
        raise InputError(f"no answer is streamed, so --slo can limit only e2e, not {of_streams[0]}")
    return slo


def _stages(load: Load, sources: tuple[Source, ...]) -> tuple[Stage, ...]:
    dataset = sources[0].dataset if load.mix is None else None
    rates = listed(load.rate or (_FIRST_SEARCH_RATE_PER_S if load.find_max_rate else None))
    replayed = dataset is not None and dataset.timed and rates[0] is None
    if load.speed and not replayed:
        raise InputError("--speed needs a --dataset with timestamps, and no --rate")
    requests, duration_s = load.requests, load.duration
    if requests is None and duration_s is None:
        if dataset and not load.find_max_rate:
            requests = sum(entry.requests(load.turns) for entry in dataset.entries)
            requests = requests if replayed else -(-requests // (sources[0].spec.inputs or 1))
        else:
            duration_s = DEFAULT_DURATION_S
    speed = (load.speed or 1.0) if replayed else None
    if dataset and speed and duration_s is None:
        times_s = [entry.time_s or 0.0 for entry in dataset.entries[:requests]]
        if (span_s := (times_s[-1] - times_s[0]) / speed) > MAX_SECONDS:
            raise InputError(
                f"at its own times {load.dataset} takes {span_s / 86400:,.0f} days; give "
                "--duration or --speed, or --time-unit none to send the rows without their times"
            )
    return tuple(
        Stage(
            level or (None if rate or speed else 1), rate, requests, duration_s, load.ramp_to, speed
        )
        for level in listed(load.concurrency)
        for rate in rates
    )


def _enough_workers(stages: tuple[Stage, ...], *, on_cluster: bool) -> int:
    """Half of this host's CPUs at most, since the server may need the rest."""
    streams = max((stage.concurrency or 1) if stage.closed_loop else 1 for stage in stages)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = MAX_WORKERS if on_cluster else (cpus or 1) // 2
    return max(min(-(-streams // _STREAMS_PER_WORKER), most), 1)
