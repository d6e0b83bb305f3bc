"""The server's memory on the host."""

from stallscope.diagnosis.findings import size
from stallscope.report.sheets import Section
from stallscope.signals.memory import ProcessFootprint

_KINDS = {
    "anonymous_bytes": "anonymous",
    "file_bytes": "of files",
    "shared_bytes": "shared",
    "swapped_bytes": "swapped",
}
_AMONG = {"locked_bytes": "locked", "pinned_bytes": "pinned"}
_NOTICEABLE_BYTES = 10**6


def host_memory_section(processes: tuple[ProcessFootprint, ...]) -> Section:
    """PSS splits a shared page among its users, so unlike RSS it may be added up."""

    def totals(kinds: dict[str, str]) -> str:
        sums = {name: sum(getattr(p, kind) or 0 for p in processes) for kind, name in kinds.items()}
        return ", ".join(f"{size(n)} {name}" for name, n in sums.items() if n >= _NOTICEABLE_BYTES)

    held = totals(_KINDS)
    among = f"; of that {fixed}" if (fixed := totals(_AMONG)) else ""
    line = f"PSS of the server's {len(processes)} process(es): {held}{among}."
    return Section("Host memory", lines=[line] if held else [])
