"""The sampled tables as counters."""

from dataclasses import dataclass

import numpy as np

from stallscope.engines.engine import GAUGES, Signal
from stallscope.engines.labels import engine_title
from stallscope.exports.perfetto.engine import ENGINE, GPU
from stallscope.exports.perfetto.events import Blocks, Column, Trace
from stallscope.run.clock import NS_PER_S
from stallscope.run.memory_tables import Disk, HostMemory, MemoryTraffic
from stallscope.run.probe_tables import LoopTick
from stallscope.run.reader import Run
from stallscope.run.tables import (
    CgroupCpu,
    CgroupMemory,
    Gpu,
    GpuCounters,
    Metric,
    Pressure,
    Row,
)
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Floats, Ints, groups, ratio

_HOST = "Host"
_NS_AS_PERCENT = 100 / NS_PER_S


@dataclass(frozen=True)
class _Counter:
    """`name` has a place for the `key` column. A `cumulative` one is drawn by the second."""

    group: str
    name: str
    unit: str
    table: type[Row]
    column: str
    key: str | None = None
    scale: float = 1.0
    cumulative: bool = False


_COUNTERS = (
    _Counter(ENGINE, "API server's lag", "ms", LoopTick, "late_ns", None, 1e-6),
    _Counter(GPU, "GPU {} utilisation", "%", Gpu, "busy_percent", "gpu"),
    _Counter(GPU, "GPU {} memory", "GB", Gpu, "memory_used_bytes", "gpu", 1e-9),
    _Counter(GPU, "GPU {} clock", "MHz", Gpu, "sm_clock_mhz", "gpu"),
    _Counter(GPU, "GPU {} power", "W", Gpu, "power_mw", "gpu", 1e-3),
    _Counter(GPU, "GPU {} SMs active", "%", GpuCounters, "sm_share", "gpu", 100),
    _Counter(GPU, "GPU {} memory bandwidth", "%", GpuCounters, "dram_share", "gpu", 100),
    _Counter(_HOST, "Throttled {}", "%", CgroupCpu, "throttled_ns", "path", _NS_AS_PERCENT, True),
    _Counter(_HOST, "Memory of {}", "GB", CgroupMemory, "used_bytes", "path", 1e-9),
    _Counter(_HOST, "Available memory", "GB", HostMemory, "available_bytes", None, 1e-9),
    _Counter(_HOST, "Memory traffic", "GB/s", MemoryTraffic, "moved_bytes", None, 1e-9, True),
    _Counter(_HOST, "Disk {}", "operations/s", Disk, "operations", "name", 1, True),
)
# Each with its name, unit and scale. All but the gauges are drawn by the second.
_SIGNALS = {
    Signal.RUNNING: ("Running", "requests", 1),
    Signal.WAITING: ("Waiting", "requests", 1),
    Signal.KV_USAGE: ("KV cache", "%", 100),
    Signal.OUTPUT_TOKENS: ("Output", "tokens/s", 1),
    Signal.PROMPT_TOKENS: ("Prompts", "tokens/s", 1),
    Signal.PREEMPTIONS: ("Preemptions", "/s", 1),
}


def counter_events(trace: Trace, run: Run) -> Blocks:
    for counter in _COUNTERS:
        yield from _sampled(trace, run, counter)
    time_ns, values = run.column(Metric, "time_ns"), run.column(Metric, "value")
    signals = run.column(Metric, "name")
    several = bool(Metrics(run).engines)
    for engine, own in groups(run.column(Metric, "engine")).items():
        whose = f", {engine_title(engine)}" * (several and bool(engine))
        for signal, places in groups(signals[own]).items():
            times_ns, read = time_ns[own[places]], values[own[places]]
            if signal in _SIGNALS:
                name, unit, scale = _SIGNALS[signal]
                drawn = read if signal in GAUGES else rates(times_ns, read)
                yield from trace.counter(ENGINE, name + whose, unit, times_ns, scale * drawn)
    of_host = np.flatnonzero(run.column(Pressure, "path") == "")
    time_ns, some_ns = (run.column(Pressure, name)[of_host] for name in ("time_ns", "some_ns"))
    for resource, rows in groups(run.column(Pressure, "resource")[of_host]).items():
        percent = rates(time_ns[rows], some_ns[rows]) * _NS_AS_PERCENT
        yield from trace.counter(_HOST, f"Pressure on {resource}", "%", time_ns[rows], percent)


def rates(time_ns: Ints, totals: Column) -> Floats:
    """From each reading until the next, and zero after the last."""
    return np.append(ratio(np.diff(totals).clip(min=0), np.diff(time_ns) / NS_PER_S), 0.0)


def _sampled(trace: Trace, run: Run, counter: _Counter) -> Blocks:
    time_ns, read = (run.column(counter.table, name) for name in ("time_ns", counter.column))
    known = np.flatnonzero(read >= 0)
    keys = run.column(counter.table, counter.key)[known] if counter.key else 0 * known
    for key, places in groups(keys).items():
        rows, name = known[places], counter.name.format(key)
        values = counter.scale * (
            rates(time_ns[rows], read[rows]) if counter.cumulative else read[rows]
        )
        if values.any():
            yield from trace.counter(counter.group, name, counter.unit, time_ns[rows], values)
