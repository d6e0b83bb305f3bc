"""The cgroup CPU quotas that apply to the engine, and how much each one throttled."""

from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import CgroupCpu
from stallscope.signals.series import Ints, Total, groups, row_times_s


@dataclass(frozen=True)
class Quota:
    """`throttled_s` adds up all CPUs, so with several threads it can grow faster than time."""

    path: str
    version: int
    inherited: bool
    cpus: float
    cpus_over_time: Total
    throttled_periods_share: float
    throttled_s: Total


def find_quotas(run: Run, engine_cgroups: set[str], from_s: float, until_s: float) -> list[Quota]:
    """Those of the engine's own cgroups and their ancestors, the most throttled first."""
    with_ancestors = {
        str(path)
        for cgroup in map(PurePosixPath, engine_cgroups)
        for path in (cgroup, *cgroup.parents)
    }
    times_s = row_times_s(run, CgroupCpu)
    quota_us, period_us = run.column(CgroupCpu, "quota_us"), run.column(CgroupCpu, "period_us")
    limited = (quota_us > 0) & (period_us > 0)
    cpus = np.where(limited, quota_us / np.maximum(period_us, 1), run.manifest.hardware.cpus)

    def total(column: str, rows: Ints) -> Total:
        return Total(times_s[rows], run.column(CgroupCpu, column)[rows].astype(float))

    quotas = []
    for path, rows in groups(run.column(CgroupCpu, "path")).items():
        if path not in with_ancestors or not limited[rows].any():
            continue
        periods = float(total("periods", rows).between(from_s, until_s))
        throttled = float(total("throttled_periods", rows).between(from_s, until_s))
        throttled_ns = total("throttled_ns", rows)
        quotas.append(
            Quota(
                path=path,
                version=int(run.column(CgroupCpu, "version")[rows[0]]),
                inherited=path not in engine_cgroups,
                cpus=float(cpus[rows][limited[rows]].min()),
                cpus_over_time=Total(times_s[rows], cpus[rows]),
                throttled_periods_share=throttled / periods if periods > 0 else 0.0,
                throttled_s=Total(throttled_ns.times, throttled_ns.values / NS_PER_S),
            )
        )
    return sorted(quotas, key=lambda quota: -float(quota.throttled_s.between(from_s, until_s)))
