"""The document of `storage`: a file's share in the page cache, and its drive's random reads."""

from stallscope.diagnosis.storage import Storage
from stallscope.report.document import Block, Document, Section, Table, Text
from stallscope.report.results import next_steps
from stallscope.report.results.verdict import not_seen
from stallscope.run.storage import RandomReads

_HEADINGS = ("Depth", "Reached", "IOPS", "MB/s", "Mean", "p50", "p99", "p99.9", "Max")


def document(result: Storage) -> Document:
    place = f" on {result.filesystem}" if result.filesystem else ""
    findings: list[Block] = []
    if prefetch := result.prefetch:
        times = (
            f"1,000 such pages take {prefetch.serial_ms:,.1f} ms one by one, and "
            f"{prefetch.prefetched_ms:,.1f} ms together. {prefetch.advice or ''}"
        )
        readahead = "A mapping without MADV_RANDOM reads around each fault, and can gain more."
        findings = [Text(times.strip()), Text(readahead, "quiet")]
    reads = Table(_HEADINGS, list(map(_row, result.reads)), text_columns=0)
    return Document(
        subject=f"{result.file}: {result.size_bytes / 2**20:,.1f} MiB{place}",
        headline=result.verdict,
        findings=findings,
        body=[
            Section("Random reads of 4 KiB, past the page cache, with times in ms", [reads]),
            not_seen(result.not_seen),
        ],
        warnings=result.warnings,
        next_steps=next_steps.sections(result),
    )


def _row(reads: RandomReads) -> tuple[str, ...]:
    ms = reads.latency_ms
    return (
        str(reads.depth),
        f"{reads.depth_reached:.1f}",
        f"{reads.iops:,.0f}",
        f"{reads.bytes_per_s / 1e6:,.1f}",
        *(f"{time:.3f}" for time in (ms.mean, ms.p50, ms.p99, ms.p99_9, ms.max)),
    )
