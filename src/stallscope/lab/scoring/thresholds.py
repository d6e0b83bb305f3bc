"""A baseline to compare with: a dashboard's threshold alerts. The first that fires counts."""

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S
from stallscope.run.memory_tables import Disk
from stallscope.run.reader import Run
from stallscope.run.tables import CgroupCpu, CpuTime, Row, ThreadState
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import read_requests
from stallscope.signals.series import groups, ratio


def alerts(run: Run) -> list[str]:
    load, metrics = read_requests(run)[0].answered_load(), Metrics(run)
    shared = float(load.shared_tokens.sum())
    found = max(float(np.nansum(load.cached_tokens)), metrics.gained(Signal.CACHE_HIT_TOKENS))
    throttled, periods = (
        _rates(run, CgroupCpu, "path", n) for n in ("throttled_periods", "periods")
    )
    switches = _rates(run, ThreadState, "tid", "involuntary_switches")
    busy = _rates(run, CpuTime, "cpu", "busy_ns")
    rules = {
        "cpu-quota": (ratio(throttled, periods) > 0.25).any(),
        "process-paused": (run.column(ThreadState, "state") == "T").any(),
        "page-faults": sum(_rates(run, ThreadState, "tid", "major_faults")) > 50,
        "storage-latency": max(_rates(run, Disk, "name", "wait_ns"), default=0) > 0.2 * NS_PER_S,
        "thread-oversubscription": sum(switches) > 10_000,
        "kv-preemption": metrics.gained(Signal.PREEMPTIONS) > 0,
        "queueing": _mean(metrics, Signal.WAITING) > 0.5,
        "prefix-cache-miss": found < 0.5 * shared,
        "speculation-loss": np.nansum(load.accepted_tokens) < 0.5 * np.nansum(load.draft_tokens),
        "client-saturated": np.mean(load.sent_s - load.scheduled_s) > 0.1,
        "prefill-interference": np.fmax.reduce(load.longest_gap_s) > 1.0,
        "cpu-contention": bool(busy) and np.mean(busy) > 0.8 * NS_PER_S,
    }
    return [cause for cause, fired in rules.items() if fired]


def _rates(run: Run, table: type[Row], key: str, counter: str) -> list[float]:
    times_s, values = run.column(table, "time_ns") / NS_PER_S, run.column(table, counter)
    return [
        float(ratio(np.ptp(values[rows]), np.ptp(times_s[rows])))
        for rows in groups(run.column(table, key)).values()
    ]


def _mean(metrics: Metrics, gauge: Signal) -> float:
    return float(metrics.series[gauge].values.mean()) if gauge in metrics.series else 0.0
