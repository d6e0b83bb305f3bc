"""What a file's residency and its drive's random reads mean for a program that gathers from it."""

from collections.abc import Iterator

import msgspec

from stallscope.run.storage import READ_BYTES, FileReadings, RandomReads

# Mapping a page and copying from it takes about this long whether or not it was prefetched.
_TOUCH_MS = 0.002
_DEPTH_REACHED = 0.75
_SUBMIT_BOUND = 0.5
_LONG_READ_MS = 100
_SMALL_BYTES = 256 * 2**20
_WORTH_IT = 1.2
_ADVICE = (
    "Ask for the pages as soon as their places are known, with madvise(MADV_WILLNEED) or from "
    "other threads, and gather afterwards."
)


class Prefetch(msgspec.Struct, frozen=True):
    """The times are for 1,000 scattered pages that are not resident, and so is the speedup."""

    serial_ms: float
    prefetched_ms: float
    predicted_speedup: float
    advice: str | None


class Storage(msgspec.Struct, frozen=True, kw_only=True):
    """The field names are the keys of `storage --json`."""

    file: str
    size_bytes: int
    filesystem: str | None
    resident_share: float | None
    resident_bytes: int | None
    tested_bytes: int
    reads: tuple[RandomReads, ...]
    prefetch: Prefetch | None
    verdict: str
    warnings: tuple[str, ...]
    not_seen: tuple[str, ...]


def judge_storage(readings: FileReadings) -> Storage:
    share = readings.resident_share
    prefetch = _prefetch(*readings.reads) if readings.reads else None
    return Storage(
        file=readings.file,
        size_bytes=readings.size_bytes,
        filesystem=readings.filesystem,
        resident_share=share,
        resident_bytes=None if share is None else round(share * readings.size_bytes),
        tested_bytes=readings.tested_bytes,
        reads=readings.reads,
        prefetch=prefetch,
        verdict=_verdict(share, prefetch),
        warnings=tuple(_warnings(readings)) if readings.reads else (),
        not_seen=tuple(map(str, readings.missing)),
    )


def _prefetch(serial: RandomReads, deep: RandomReads) -> Prefetch:
    serial_ms, prefetched_ms = (1000 * (1000 / r.iops + _TOUCH_MS) for r in (serial, deep))
    speedup = serial_ms / prefetched_ms
    return Prefetch(serial_ms, prefetched_ms, speedup, _ADVICE if speedup >= _WORTH_IT else None)


def _verdict(share: float | None, prefetch: Prefetch | None) -> str:
    if share is None:
        held = "How much of the file is in memory is not known."
    elif share == 1:
        held = "All of the file is in memory, so nothing waits for its drive now."
    else:
        held = f"{min(share, 0.999):.1%} of the file is in memory."
    if prefetch is None:
        return held
    pages = "pages that get evicted" if share == 1 else "pages that are not in memory"
    if not prefetch.advice:
        return f"{held} For {pages}, prefetching would not make a gather noticeably faster."
    speedup = prefetch.predicted_speedup
    return f"{held} For {pages}, prefetching would make a gather {speedup:.1f}x as fast."


def _warnings(readings: FileReadings) -> Iterator[str]:
    deep = readings.reads[-1]
    if deep.depth_reached < _DEPTH_REACHED * deep.depth:
        yield (
            f"Depth {deep.depth} was not reached: {deep.depth_reached:.1f} reads were in flight on "
            "average. The drive may be able to do more."
        )
    if deep.submit_share > _SUBMIT_BOUND:
        yield (
            f"At depth {deep.depth}, issuing the reads took {deep.submit_share:.0%} of the time. "
            "Prefetching from several threads may gain more."
        )
    if (slowest_ms := max(reads.latency_ms.max for reads in readings.reads)) >= _LONG_READ_MS:
        yield f"One read took {slowest_ms:.0f} ms. A page fault would stop its thread as long."
    if not readings.reached_device:
        yield "Linux counted no I/O for direct reads of this file: a cache may have answered them."
    if readings.tested_bytes + READ_BYTES <= readings.size_bytes:
        yield "The file is sparse, so only its longest stretch of data was read."
    if readings.tested_bytes < _SMALL_BYTES:
        yield (
            f"The reads covered only {readings.tested_bytes / 2**20:.0f} MiB, which a drive or a "
            "hypervisor may hold in its own cache."
        )
