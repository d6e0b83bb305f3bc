"""The engine waited for a disk: in a page fault, or in a read or write of its own."""

from collections import Counter

import numpy as np

from stallscope.causes.host.scene import Charge, HostScene
from stallscope.diagnosis.findings import duration, size
from stallscope.run.tables import ThreadState
from stallscope.signals.memory import Churn, busiest_disk, churned_files, squeeze
from stallscope.timeline.state import Activity


def page_faults(scene: HostScene) -> Charge:
    span_s = scene.edges[0], scene.edges[-1]
    faults, lost_s = scene.counted("major_faults"), scene.total_s(Activity.PAGING)
    files = churned_files(scene.run, *span_s)
    why, remedy = _why_not_resident(scene, files[0] if files else None)
    return Charge(
        "page-faults",
        Activity.PAGING,
        evidence=f"The engine took {faults:,.0f} major faults of "
        f"{duration(lost_s / max(faults, 1))} each, which read "
        f"{size(scene.counted('read_bytes'))}. {_which_file(files)} {why}",
        advice=f"{remedy} Where it cannot fit, ask for the pages ahead of their use (madvise "
        "MADV_WILLNEED); `stallscope storage FILE` says what that gains.",
        alibi=f"{faults:,.0f} major faults took {scene.share(Activity.PAGING):.0%} of its time",
        culprit=files[0].path if files else None,
        # What is read in again also has to fill the CPU's caches again.
        doubt=lambda gain: gain.widened(1.2),
    )


def storage_latency(scene: HostScene) -> Charge:
    share, rows = scene.share(Activity.STORAGE), scene.host.sightings.rows[Activity.STORAGE]
    places = Counter(filter(None, np.asarray(scene.run.column(ThreadState, "wchan"))[rows]))
    read, written = scene.counted("read_bytes"), scene.counted("written_bytes")
    evidence = (
        f"The engine's thread spent {share:.0%} of its busy time on blocking I/O, outside page "
        f"faults{f' (mostly in {places.most_common(1)[0][0]})' if places else ''}. It read "
        f"{size(read)} from disks and wrote {size(written)}."
    )
    if disk := busiest_disk(scene.run, scene.edges[0], scene.edges[-1]):
        evidence += f" The busiest disk, {disk.name}, took {duration(disk.each_s)} for a request."
    doing = "writes, such as a log or a saved cache" if written > read else "reads"
    return Charge(
        "storage-latency",
        Activity.STORAGE,
        evidence=evidence,
        advice=f"Take what it {doing}{',' * (written > read)} off the engine's thread or onto a "
        "faster disk, and check its cgroup for an I/O limit (io.max, blkio.throttle).",
        alibi=f"the engine waited for its own I/O {share:.0%} of its busy time",
    )


def _which_file(files: list[Churn]) -> str:
    if not files:
        return "No mapped file was seen to change, so it may be swap or a file closed to this user."
    file = files[0]
    return (
        f"Most came from {file.path}: {file.least_resident_bytes / file.size_bytes:.0%} of its "
        f"{size(file.size_bytes)} was resident at the least."
    )


def _why_not_resident(scene: HostScene, file: Churn | None) -> tuple[str, str]:
    found = squeeze(scene.run, scene.edges[0], scene.edges[-1])
    missing = file.size_bytes - file.least_resident_bytes if file else 0
    more = f" by {size(missing)} or more" if missing else ""
    if found.limited:
        return (
            f"The cgroup {found.limited} kept hitting its limit of {size(found.limit_bytes)}.",
            f"Raise that limit{more} (memory.max, memory.high or memory.limit_in_bytes; docker "
            "--memory; resources.limits.memory): the page cache counts towards it.",
        )
    if found.available_bytes is None:
        return "", f"Keep the file in memory: {scene.advice.keep_resident}."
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
        f"Read the file once before serving, or {scene.advice.keep_resident}.",
    )
