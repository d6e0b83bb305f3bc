"""The engine's cgroup, such as a container with a CPU limit, uses up its CPU time for a period. The
kernel then throttles the engine until the next.

An ancestor's quota counts too. A quota that never throttles is ruled out, but still caps the gain
predicted for other fixes. Inside a container, a quota above its own cgroup cannot be read, and the
wait is unexplained: run stallscope on the host. A throttled engine also computes more slowly in the
rest of each period. That counts as computing, so the prediction is low, and the interval allows for
it.
"""

import math

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.cpu import widen_for_cold_caches
from stallscope.causes.base.evidence import HistoryEvidence, LiveEvidence
from stallscope.run.history import HostSignal
from stallscope.run.tables import CgroupCpu
from stallscope.signals.quotas import Quota
from stallscope.timeline.history.host import throttled_share
from stallscope.timeline.host import Host
from stallscope.timeline.state import State


def detect(seen: LiveEvidence) -> Candidate | None:
    host, share = seen.timeline.host, seen.timeline.busy_share(State.THROTTLED)
    if not host or not len(seen.run.tables[CgroupCpu]):
        return None
    if not host.quotas:
        return Candidate(ruled_out_reason="no cgroup of the engine has a quota")
    quota = host.quotas[0]
    whose = "an ancestor of the engine's cgroup" if quota.inherited else "the engine's cgroup"
    throttling = f"was throttled in {quota.throttled_periods_share:.0%} of periods"
    return Candidate(
        f"{quota.path}, {whose}, allows {quota.cpus:g} CPU and {throttling}. "
        f"The engine was throttled for {share:.0%} of its busy time.",
        _raise_quota(seen, host, quota),
        ruled_out_reason=f"{quota.path} has a quota of {quota.cpus:g} CPU, and {throttling}",
        uncertainty=lambda gain: widen_for_cold_caches(gain, host, share),
        culprit=f"the cgroup {quota.path}",
    )


def _raise_quota(seen: LiveEvidence, host: Host, quota: Quota) -> str:
    unthrottled = max(1 - seen.timeline.busy_share(State.THROTTLED), 0.01)
    needed = min(math.ceil(quota.cpus / unthrottled - 0.05), len(host.cpus) + 1)
    setting = "cpu.cfs_quota_us" if quota.version == 1 else "cpu.max"
    return (
        f"Raise the CPU limit to {max(needed, math.floor(quota.cpus) + 1)} or more, or remove it "
        f"({setting} of {quota.path}; docker update --cpus; resources.limits.cpu in Kubernetes)."
    )


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not seen.change_with(State.THROTTLED):
        return None
    host = seen.timeline.on_host
    limit = host.now.get(HostSignal.CPU_LIMIT)
    return Candidate(
        f"Its container was throttled in {throttled_share(host.now):.0%} of periods, and normally "
        f"in {throttled_share(host.normal):.0%}.",
        "Raise the container's CPU limit, or remove it (docker update --cpus; resources.limits.cpu "
        "in Kubernetes).",
        culprit="its container's CPU limit" + (f" of {limit:.3g}" if limit else ""),
    )


CAUSE = Cause(
    "cpu-quota",
    __doc__,
    Source.HOST,
    tested_on="llama.cpp, vLLM on a CPU",
    detectors=(detect, detect_in_history),
    states=(State.THROTTLED,),
)
