"""A file's residency and its drive's random reads as text."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stallscope.diagnosis.storage import Storage
from stallscope.report.wording import printable
from stallscope.run.storage import RandomReads

_HEADINGS = ("Depth", "Reached", "IOPS", "MB/s", "Mean", "p50", "p99", "p99.9", "Max")


def show(result: Storage, console: Console) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style=style), soft_wrap=True)

    place = f" on {result.filesystem}" if result.filesystem else ""
    line(f"{result.file}: {result.size_bytes / 2**20:,.1f} MiB{place}", "dim")
    line(result.verdict, "bold")
    if prefetch := result.prefetch:
        line(
            f"1,000 such pages take {prefetch.serial_ms:,.1f} ms one by one, and "
            f"{prefetch.prefetched_ms:,.1f} ms together. {prefetch.advice or ''}".strip()
        )
        line("A mapping without MADV_RANDOM reads around each fault, and can gain more.", "dim")
        console.print()
        console.print(_table(result.reads))
        line("Random reads of 4 KiB, past the page cache. Times are in ms.", "dim")
    for item in result.not_seen:
        line(f"Not seen: {item}")
    for warning in result.warnings:
        line(f"Warning: {warning}", "yellow")


def _table(rows: tuple[RandomReads, ...]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right")
    for reads in rows:
        ms = reads.latency_ms
        table.add_row(
            str(reads.depth),
            f"{reads.depth_reached:.1f}",
            f"{reads.iops:,.0f}",
            f"{reads.bytes_per_s / 1e6:,.1f}",
            *(f"{time:.3f}" for time in (ms.mean, ms.p50, ms.p99, ms.p99_9, ms.max)),
        )
    return table
