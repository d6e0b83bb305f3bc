"""Memory that the engine needs, such as mapped weights, is not in RAM. It waits while the kernel
reads those pages from a drive.

Its CPU time on major faults counts too. The evidence names the mapped file whose pages changed
most, and says whether a cgroup's limit was hit or the host was short of memory. Pages that were
just read are also cold in the CPU's caches. That counts as computing, so the prediction is low.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import HistoryEvidence, LiveEvidence
from stallscope.engines.knobs import Feature
from stallscope.run.history import HostSignal
from stallscope.signals.memory import Churn, churned_files, memory_pressure
from stallscope.timeline.state import State
from stallscope.units import duration, size


def detect(seen: LiveEvidence) -> Candidate | None:
    if not seen.timeline.host:
        return None
    share = seen.timeline.busy_share(State.PAGING)
    span_s = seen.timeline.edges[0], seen.timeline.edges[-1]
    faults, lost_s = seen.counted("major_faults"), seen.timeline.seconds[State.PAGING].sum()
    files = churned_files(seen.run, *span_s)
    why, remedy = _why_not_resident(seen, files[0] if files else None)
    return Candidate(
        f"The engine took {faults:,.0f} major faults of "
        f"{duration(lost_s / max(faults, 1))} each, which read "
        f"{size(seen.counted('read_bytes'))}. {_which_file(files)} {why}",
        f"{remedy} Where it cannot fit, ask for the pages ahead of their use (madvise "
        "MADV_WILLNEED); `stallscope storage FILE` says what that gains.",
        ruled_out_reason=f"{faults:,.0f} major faults took {share:.0%} of its time",
        culprit=files[0].path if files else None,
        # What is read in again also has to fill the CPU's caches again.
        uncertainty=lambda gain: gain.widened(1.2),
    )


def _which_file(files: list[Churn]) -> str:
    if not files:
        return "No mapped file was seen to change, so it may be swap or a file closed to this user."
    file = files[0]
    return (
        f"Most came from {file.path}: {file.least_resident_bytes / file.size_bytes:.0%} of its "
        f"{size(file.size_bytes)} was resident at the least."
    )


def _why_not_resident(seen: LiveEvidence, file: Churn | None) -> tuple[str, str]:
    found = memory_pressure(seen.run, seen.timeline.edges[0], seen.timeline.edges[-1])
    missing = file.size_bytes - file.least_resident_bytes if file else 0
    more = f" by {size(missing)} or more" if missing else ""
    if found.limited:
        return (
            f"The cgroup {found.limited} kept hitting its limit of {size(found.limit_bytes)}.",
            f"Raise that limit{more} (memory.max, memory.high or memory.limit_in_bytes; docker "
            "--memory; resources.limits.memory): the page cache counts towards it.",
        )
    if found.available_bytes is None:
        return "", f"Keep the file in memory: {seen.advice.keep_resident}."
    if found.available_bytes < (file.size_bytes if file else found.total_bytes / 20):
        pinned = found.pinned_bytes > found.total_bytes / 10
        return (
            f"The host has room for only {size(found.available_bytes)} of files"
            + (
                f", since {size(found.pinned_bytes)} is pinned, locked or shared."
                if pinned
                else "."
            ),
            f"Free memory on the host{more}" + (", starting with the pinned." if pinned else "."),
        )
    return (
        f"No limit was hit and the host has {size(found.available_bytes)} available, so the pages "
        "were cold, or something else evicts them.",
        f"Read the file once before serving, or {seen.advice.keep_resident}.",
    )


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not seen.change_with(State.PAGING):
        return None
    host = seen.timeline.on_host
    whose = "container" if host.faults is HostSignal.MAJOR_FAULTS else "host"
    return Candidate(
        f"Its {whose} took {host.now[host.faults]:,.0f} major faults a second, and normally "
        f"{host.normal[host.faults]:,.0f}.",
        f"Check its memory limit and what else needed memory then, or {seen.advice.keep_resident}.",
    )


CAUSE = Cause(
    "page-faults",
    __doc__,
    Source.HOST,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect, detect_in_history),
    states=(State.PAGING,),
    settings=("weights_on_cpu",),
    feature=Feature.LOCKED_WEIGHTS,
)
