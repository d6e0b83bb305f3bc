"""The causes of a slow start. Each gives a suspect, an alibi, or why it cannot be judged."""

from dataclasses import dataclass

from stallscope.diagnosis.findings import RuledOut, duration, size
from stallscope.engines.engine import Advice
from stallscope.run.startup import LogFacts, Phase

# From a local NVMe drive into the engine: at best, typically, and at worst.
_HEALTHY_BYTES_PER_S = (3e9, 1e9, 0.5e9)
# What a warm cache leaves of the work that it keeps, likewise. docs/watch.md has the source.
_WARM_SHARES = (0.07, 0.2, 0.5)
# With less of the weights than this read from a drive, the drive was not what the load waited for.
_LEAST_FROM_STORAGE = 0.25


@dataclass(frozen=True)
class Suspect:
    """`saved_s` is what the fix would save at best, typically, and at worst."""

    cause: str
    saved_s: tuple[float, ...]
    evidence: str
    advice: str


Outcome = Suspect | RuledOut | str | None


def weight_download(log: LogFacts, advice: Advice) -> Outcome:
    if not (download_s := log.phases_s.get(Phase.DOWNLOAD)):
        return None
    return Suspect(
        "slow-weight-load",
        (download_s,) * 3,
        f"The weights were downloaded during the start, for {duration(download_s)}.",
        "Download them beforehand, and keep HF_HOME on a volume that outlives the server.",
    )


def slow_weight_load(log: LogFacts, advice: Advice) -> Outcome:
    load_s = log.weight_read_s or log.phases_s.get(Phase.WEIGHT_LOAD)
    weight_bytes = log.weight_bytes or log.weight_bytes_at_most
    if log.weight_source == "random":
        return RuledOut("slow-weight-load", "the weights are random numbers; no file was read")
    if not load_s:
        return None
    if not weight_bytes:
        return "The log does not give the weights' size, so the speed of their load is not judged."
    bound = "" if log.weight_bytes else "at most "
    speed = (
        f"{bound}{size(weight_bytes)} of weights took {duration(load_s)} to load, "
        f"{bound}{size(weight_bytes / load_s)}/s"
    )
    saved_s = tuple(load_s - weight_bytes / rate for rate in _HEALTHY_BYTES_PER_S)
    if min(saved_s) <= 0:
        return None if bound else RuledOut("slow-weight-load", speed)
    whence, remedy = _whence(log, weight_bytes)
    return Suspect(
        "slow-weight-load",
        saved_s,
        f"{speed[0].upper()}{speed[1:]}; a local NVMe drive gives about 1 GB/s. {whence}",
        f"{remedy} {advice.faster_load}".strip(),
    )


def _whence(log: LogFacts, weight_bytes: float) -> tuple[str, str]:
    """A load that waits for a CPU looks the same in the log as one that waits for a drive."""
    local = "Put the files on a fast local drive, or read them into the page cache beforehand."
    if log.weight_source == "network":
        return "They are on a network file system.", local
    if log.storage_read_bytes is None:
        return (
            "The log does not say whether it waited for storage or for a CPU.",
            f"Measure the drive with `stallscope storage FILE`. If it is slow: {local.lower()}",
        )
    read = f"The server read {size(log.storage_read_bytes)} from drives before it answered"
    if log.storage_read_bytes >= _LEAST_FROM_STORAGE * weight_bytes:
        return f"{read}.", f"{local} Check the container's limits on I/O."
    return (
        f"{read}, so they came from the page cache or over the network.",
        "Check the server's CPU limit, whether it converts the weights as it loads them, and "
        "whether they are on a network mount.",
    )


def cold_compile(log: LogFacts, advice: Advice) -> Outcome:
    if not (compile_s := log.phases_s.get(Phase.COMPILE)):
        return None
    if log.compile_cache is None:
        return "The log does not say whether the compile came from its cache."
    if log.compile_cache == "hit":
        return RuledOut("cold-compile", "the compiled model came from the cache")
    cacheable_s = max(compile_s - (0 if log.tracing_cached else log.tracing_s or 0), 0)
    saved_s = tuple(cacheable_s * (1 - share) for share in _WARM_SHARES)
    compiled = f"The model was compiled for {duration(compile_s)}"
    if log.compile_cache == "disabled":
        remedy = f"Turn it on: {advice.enable_compile_cache}."
        return Suspect("cold-compile", saved_s, f"{compiled}, with the cache turned off.", remedy)
    return Suspect(
        "cold-compile",
        saved_s,
        f"{compiled}, since the cache had nothing for this model, version and settings.",
        f"A first start has to. If later ones do too, {advice.keep_compile_cache}.",
    )
