"""The server's start waits for its weights, which are downloaded or load slowly.

They are downloaded during the start, or load at less than 0.5 GB/s.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import StartupEvidence
from stallscope.engines.engine import Advice
from stallscope.run.startup import LogFacts, Phase
from stallscope.signals.series import NOTHING, Range
from stallscope.timeline.assumptions import WEIGHT_LOAD_GBS
from stallscope.units import duration, size
from stallscope.whatif.gains import Savings

_HEALTHY_GBS = Range(0.5, WEIGHT_LOAD_GBS.value, 3)
# With less of the weights than this read from a drive, the drive was not what the load waited for.
_LEAST_FROM_STORAGE = 0.25


def detect(seen: StartupEvidence) -> Candidate | None:
    loading = _slow_read(seen.log, seen.advice)
    if not (download_s := seen.log.phases_s.get(Phase.DOWNLOAD)):
        return loading
    slow = loading if loading and loading.savings else Candidate()
    read_s = slow.savings.alone_s if slow.savings else NOTHING
    return Candidate(
        (
            f"The weights were downloaded during the start, for {duration(download_s)}. "
            f"{slow.evidence}"
        ).strip(),
        (
            "Download them beforehand, and keep HF_HOME on a volume that outlives the server. "
            f"{slow.advice}"
        ).strip(),
        assumed=slow.assumed,
        savings=Savings(Range(*(download_s + seconds for seconds in read_s))),
    )


def _slow_read(log: LogFacts, advice: Advice) -> Candidate | None:
    load_s = log.weight_read_s or log.phases_s.get(Phase.WEIGHT_LOAD)
    weight_bytes = log.weight_bytes or log.weight_bytes_at_most
    if log.weight_source == "random":
        return Candidate(ruled_out_reason="the weights are random numbers; no file was read")
    if not load_s:
        return None
    if not weight_bytes:
        return Candidate(
            undecided="The log does not give the weights' size, so the speed of their load is not "
            "judged."
        )
    bound = "" if log.weight_bytes else "at most "
    speed = (
        f"{bound}{size(weight_bytes)} of weights took {duration(load_s)} to load, "
        f"{bound}{size(weight_bytes / load_s)}/s"
    )
    saved_s = Range(*(load_s - weight_bytes / 1e9 / gbs for gbs in _HEALTHY_GBS))
    if saved_s.low <= 0:
        return None if bound else Candidate(ruled_out_reason=speed)
    source, remedy = _source(log, weight_bytes)
    return Candidate(
        f"{speed[0].upper()}{speed[1:]}; a local NVMe drive gives about 1 GB/s. {source}",
        f"{remedy} {advice.faster_load}".strip(),
        assumed=(WEIGHT_LOAD_GBS,),
        savings=Savings(saved_s),
    )


def _source(log: LogFacts, weight_bytes: float) -> tuple[str, str]:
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


CAUSE = Cause(
    "slow-weight-load",
    __doc__,
    Source.LOG,
    tested_on="llama.cpp",
    detectors=(detect,),
)
