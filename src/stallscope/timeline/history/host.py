"""What changed on a replica's host in a period in which its steps were slow."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.history import HostSignal as Host
from stallscope.signals.scrapes import Slices, over
from stallscope.signals.series import Flags
from stallscope.timeline.state import State

_MORE_THROTTLED = 0.25
_LEAST_CLOCK_FALL = 1.15
_SATURATED, _MORE_CPUS, _MORE_PRESSURE = 0.9, 0.25, 0.15
_LEAST_FAULTS_PER_S, _FAULTS_RISE, _LONGEST_FAULT_S = 20, 5, 0.01
# cAdvisor lists these only while there is a quota.
_ZERO_IF_MISSING = (Host.PERIODS, Host.THROTTLED_PERIODS, Host.THROTTLED)

Medians = dict[Host, float]


@dataclass(frozen=True)
class HostChange:
    """Medians, since a cause must last for most of the period. What was not read is missing."""

    now: Medians
    normal: Medians

    def rise(self, signal: Host) -> float:
        """NaN unless both are known, so that every comparison fails."""
        return self.now.get(signal, np.nan) - self.normal.get(signal, np.nan)

    def others_cpus(self) -> tuple[float, float]:
        """What all but the engine's container used, now and normally. NaN if not known."""
        now, normal = (
            one.get(Host.NODE_BUSY, np.nan) - one.get(Host.CPU_USED, np.nan)
            for one in (self.now, self.normal)
        )
        return now, normal

    @property
    def faults(self) -> Host:
        return Host.MAJOR_FAULTS if Host.MAJOR_FAULTS in self.now else Host.NODE_MAJOR_FAULTS


def throttled_share(medians: Medians) -> float:
    return over(medians.get(Host.THROTTLED_PERIODS, 0), medians.get(Host.PERIODS, 0))


def medians_of(slices: Slices, chosen: Flags) -> Medians:
    medians = {}
    for signal in (one for one in Host if one in slices.scrapes.columns):
        values = slices.values(signal, chosen)
        if signal in _ZERO_IF_MISSING and len(values):
            medians[signal] = float(np.median(np.nan_to_num(values)))
        elif len(known := values[np.isfinite(values)]):
            medians[signal] = float(np.median(known))
    return medians


def state_on_host(
    host: HostChange, slowness: float, busy_share: float, busier: float, *, restarted: bool
) -> State | None:
    """The first whose signal rose by enough to account for much of the engine's lost time.

    The engine is `busier` times as much of the time at work as normally. A start has page faults
    and threads of its own.
    """
    lost = (1 - 1 / slowness) * busy_share
    throttled = throttled_share(host.now) - throttled_share(host.normal)
    if throttled >= _MORE_THROTTLED and not host.rise(Host.THROTTLED) < lost / 4:
        return State.THROTTLED
    clock_fall = over(host.normal.get(Host.GPU_CLOCK, 0), host.now.get(Host.GPU_CLOCK, 0))
    if clock_fall >= max(_LEAST_CLOCK_FALL, slowness**0.5):
        return State.GPU_THROTTLED
    if over(host.rise(Host.NODE_STOLEN), host.now.get(Host.NODE_CPUS, 0)) >= lost / 3:
        return State.STOLEN
    if _is_crowded(host, busier) or (not restarted and _is_under_pressure(host, lost)):
        return State.CPU_WAIT
    more = host.rise(host.faults)
    least = max(_LEAST_FAULTS_PER_S, lost / 2 / _LONGEST_FAULT_S)
    if not restarted and more >= least and more >= _FAULTS_RISE * host.normal[host.faults]:
        return State.PAGING
    return None


def _is_crowded(host: HostChange, busier: float) -> bool:
    """No CPU is free, and not because of the engine itself."""
    busy, cpus = (host.now.get(one, np.nan) for one in (Host.NODE_BUSY, Host.NODE_CPUS))
    now, normal = host.others_cpus()
    more = now - normal
    if np.isnan(more):
        more = busy - max(busier, 1) * host.normal.get(Host.NODE_BUSY, np.nan)
    return bool(busy >= _SATURATED * cpus and more >= max(_MORE_CPUS, _MORE_CPUS * cpus))


def _is_under_pressure(host: HostChange, lost: float) -> bool:
    """A quota makes tasks wait too, but leaves the host no busier."""
    now, normal = host.others_cpus()
    more = host.rise(Host.NODE_BUSY) if np.isnan(now - normal) else now - normal
    if Host.CPU_WAITING in host.now:
        return bool(host.rise(Host.CPU_WAITING) >= lost / 2 and not more < _MORE_CPUS)
    return bool(host.rise(Host.NODE_WAITING) >= _MORE_PRESSURE and more >= _MORE_CPUS)
