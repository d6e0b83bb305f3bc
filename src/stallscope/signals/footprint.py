"""The server's use of the GPU: memory by phase, the counters, and the recorded kernels."""

import msgspec
import numpy as np

from stallscope.run.probe_tables import Kernel, KernelWindow, Memory, MemoryPhase
from stallscope.run.reader import Run
from stallscope.run.tables import Gpu
from stallscope.signals.gpus import mean_counter
from stallscope.signals.series import Intervals, known, row_times_s, run_seconds, totals_by

_TOP_KERNELS = 10


class PhaseMemory(msgspec.Struct, frozen=True):
    rank: int
    phase: str
    allocated_bytes: int | None
    reserved_bytes: int | None
    peak_bytes: int | None
    kv_bytes: int | None
    outside_bytes: int | None
    pinned_requested_bytes: int | None
    pinned_taken_bytes: int | None


class GpuUse(msgspec.Struct, frozen=True):
    """Means over the load. All but the first two need GPM or DCGM."""

    utilization: float | None
    sm_clock_mhz: float | None
    sm_share: float | None
    tensor_share: float | None
    dram_share: float | None
    pcie_sent_bytes_per_s: float | None
    pcie_received_bytes_per_s: float | None


class KernelTime(msgspec.Struct, frozen=True):
    name: str
    count: int
    total_us: float


class Window(msgspec.Struct, frozen=True):
    """`start_s` counts from the load's start. Copies count as kernels."""

    trigger: str
    start_s: float
    seconds: float
    kernels: int
    gpu_busy_us: float
    copies_us: float
    top_kernels: tuple[KernelTime, ...]


def memory_by_phase(run: Run) -> tuple[PhaseMemory, ...]:
    """Each row of a phase is a new high, so the last one counts."""
    latest = {(row.rank, row.phase): row for row in run.rows(Memory)}
    return tuple(
        PhaseMemory(
            rank, phase, *(known(getattr(row, n)) for n in PhaseMemory.__struct_fields__[2:])
        )
        for rank in sorted({rank for rank, _ in latest})
        for phase in map(str, MemoryPhase)
        if (row := latest.get((rank, phase)))
    )


def gpu_use(run: Run, from_s: float, until_s: float) -> GpuUse | None:
    times_s = row_times_s(run, Gpu)

    def mean_reading(column: str, factor: float) -> float | None:
        values = run.column(Gpu, column)
        read = values[(times_s > from_s) & (times_s <= until_s) & (values >= 0)]
        return float(read.mean() * factor) if len(read) else None

    counters = [mean_counter(run, name, from_s, until_s) for name in GpuUse.__struct_fields__[2:]]
    values = [mean_reading("busy_percent", 0.01), mean_reading("sm_clock_mhz", 1), *counters]
    return GpuUse(*values) if any(value is not None for value in values) else None


def kernel_windows(run: Run, from_s: float) -> tuple[Window, ...]:
    kernels = Intervals.of_rows(run, Kernel)
    took_us, names = kernels.length_s.clip(min=0) * 1e6, run.column(Kernel, "name")
    windows = []
    for row in run.rows(KernelWindow):
        start_s, end_s = run_seconds(run, [row.start_ns, row.end_ns]).tolist()
        own = run.column(Kernel, "pid") == row.pid
        rows = np.flatnonzero(own & (kernels.end_s >= start_s) & (kernels.start_s <= end_s))
        top = totals_by(names[rows], took_us[rows])[:_TOP_KERNELS]
        copies = rows[run.column(Kernel, "copied_bytes")[rows] >= 0]
        windows.append(
            Window(
                trigger="stall" if row.trigger == "stalls" else "request",
                start_s=round(start_s - from_s, 4),
                seconds=round(end_s - start_s, 4),
                kernels=len(rows),
                gpu_busy_us=round(float(kernels.where(rows).covered().at(np.inf)) * 1e6, 1),
                copies_us=round(float(took_us[copies].sum()), 1),
                top_kernels=tuple(KernelTime(name, count, round(us, 1)) for name, count, us in top),
            )
        )
    return tuple(windows)
