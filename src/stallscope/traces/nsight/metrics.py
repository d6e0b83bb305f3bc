"""Which of Nsight Compute's metrics give a kernel's counters, and their units."""

import re
from collections.abc import Mapping

from stallscope.run.quantities import NS_PER_UNIT, TIME_UNITS
from stallscope.run.tables import UNKNOWN
from stallscope.run.trace_tables import KernelCounters

_PEAK = "avg.pct_of_peak_sustained"
# Each quantity's kind of unit, and its names on the raw page and on the details page.
_QUANTITIES = {
    "duration": ("time", "gpu__time_duration.sum", "gpu__time_duration.avg", "duration"),
    "dram": ("size", "dram__bytes.sum"),
    "dram_read": ("size", "dram__bytes_read.sum"),
    "dram_written": ("size", "dram__bytes_write.sum"),
    "dram_rate": ("rate", "dram__bytes.sum.per_second", "memory throughput"),
    "dram_share": (
        "share",
        f"gpu__dram_throughput.{_PEAK}_elapsed",
        f"dram__throughput.{_PEAK}_elapsed",
        "dram throughput",
        "sol dram",
    ),
    "compute_share": (
        "share",
        f"sm__throughput.{_PEAK}_elapsed",
        "compute (sm) throughput",
        "compute (sm) [%]",
        "sm [%]",
    ),
    "host": ("size", "lts__t_sectors_aperture_sysmem.sum"),
    "host_read": ("size", "lts__t_sectors_aperture_sysmem_op_read.sum"),
    "host_written": ("size", "lts__t_sectors_aperture_sysmem_op_write.sum"),
    "link_read": ("size", "pcie__read_bytes.sum"),
    "link_written": ("size", "pcie__write_bytes.sum"),
    "occupancy": ("share", f"sm__warps_active.{_PEAK}_active", "achieved occupancy"),
}
METRICS = {name: quantity for quantity, (_, *names) in _QUANTITIES.items() for name in names}

_NANOSECONDS = {spelling: NS_PER_UNIT[unit] for spelling, unit in TIME_UNITS.items()}
_BYTES = {f"{prefix}b": 1000.0**power for power, prefix in enumerate(["", *"kmgt"])}
_SCALES = {
    "time": _NANOSECONDS,
    "size": _BYTES | {"sector": 32.0},
    "rate": {
        f"{size}/{time}": size_bytes / time_ns
        for size, size_bytes in _BYTES.items()
        for time, time_ns in _NANOSECONDS.items()
    },
    "share": {"%": 0.01},
}
_WHOLE_UNITS = ("ns", "b", "sector")


def scale(quantity: str, unit: str) -> float | None:
    """The factor that converts a value to nanoseconds, bytes, bytes a nanosecond, or a fraction."""
    return _SCALES[_QUANTITIES[quantity][0]].get(_short(unit))


def is_whole(unit: str) -> bool:
    return _short(unit) in _WHOLE_UNITS


def counters(name: str, values: Mapping[str, float]) -> KernelCounters:
    def total(*choices: tuple[str, ...]) -> float:
        found = ([values[part] for part in parts if part in values] for parts in choices)
        return next((sum(parts) for parts in found if parts), UNKNOWN)

    dram_bytes = total(("dram",), ("dram_read", "dram_written"))
    if dram_bytes == UNKNOWN and {"dram_rate", "duration"} <= values.keys():
        dram_bytes = values["dram_rate"] * values["duration"]
    return KernelCounters(
        name,
        values.get("duration", UNKNOWN),
        dram_bytes,
        values.get("dram_share", UNKNOWN),
        values.get("compute_share", UNKNOWN),
        # PCIe bytes come first: the sector counts were measured at 1.5 times the link's traffic.
        total(("link_read", "link_written"), ("host",), ("host_read", "host_written")),
        values.get("occupancy", UNKNOWN),
    )


def _short(unit: str) -> str:
    """Older versions spell `usecond` and `Gbyte/second` out."""
    return re.sub(r"(?<=s)econds?|(?<=b)ytes?|(?<=sector)s", "", unit.lower())
