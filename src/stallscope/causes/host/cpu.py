"""The engine was ready to run and had no CPU: held back by a quota, or crowded out."""

import math
from collections import Counter
from dataclasses import replace

from stallscope.causes.host.scene import Charge, HostScene
from stallscope.run.tables import CgroupCpu, Neighbour
from stallscope.signals.quotas import Quota
from stallscope.signals.series import run_seconds
from stallscope.timeline.host import Host
from stallscope.timeline.state import Activity
from stallscope.whatif.gains import Gain

_NAMED_NEIGHBOURS = 3
_NOTABLE_SHARE = 0.02


def cpu_quota(scene: HostScene) -> Charge | None:
    host = scene.host
    if not len(scene.run.tables[CgroupCpu]):
        return None
    if not host.quotas:
        return Charge(
            "cpu-quota", Activity.THROTTLED, "", "", "no cgroup of the engine has a quota"
        )
    quota = host.quotas[0]
    whose = "an ancestor of the engine's cgroup" if quota.inherited else "the engine's cgroup"
    throttling = f"was throttled in {quota.throttled_periods_share:.0%} of periods"
    return Charge(
        "cpu-quota",
        Activity.THROTTLED,
        evidence=f"{quota.path}, {whose}, allows {quota.cpus:g} CPU and {throttling}. "
        f"The engine stood throttled for {scene.share(Activity.THROTTLED):.0%} of its busy time.",
        advice=_raise_quota(scene, host, quota),
        alibi=f"{quota.path} has a quota of {quota.cpus:g} CPU, and {throttling}",
        doubt=lambda gain: _widen(gain, host, scene.share(Activity.THROTTLED)),
        culprit=f"the cgroup {quota.path}",
    )


def cpu_contention(scene: HostScene) -> Charge | None:
    host = scene.host
    thread, share = host.main_thread, scene.share(Activity.CPU_WAIT)
    neighbours = _neighbours(scene, host)
    seen = len(scene.run.tables[CgroupCpu])
    quota = "not throttled" if seen else "or for a CPU limit that could not be seen"
    return Charge(
        "cpu-contention",
        Activity.CPU_WAIT,
        evidence=f"The engine (thread {thread.tid}, {thread.name}) waited {share:.0%} of its busy "
        f"time for CPU {thread.allowed_cpus}, {quota}, while other processes ran there"
        + (f": {neighbours}." if neighbours else "; they are not visible from here."),
        advice="Stop those processes or move them to other CPUs (taskset, a cpuset), or give the "
        "engine CPUs of its own.",
        alibi=f"the engine waited for other processes {share:.0%} of its busy time",
        doubt=lambda gain: _widen(gain, host, share) if host.uses_accelerator else gain,
        culprit=neighbours or None,
    )


def thread_oversubscription(scene: HostScene) -> Charge | None:
    host, cause = scene.host, "thread-oversubscription"
    if host.uses_accelerator:
        return None
    if not (pool := host.pool):
        return Charge(cause, Activity.OVERSUBSCRIBED, "", "", "each working thread has a CPU")
    crowd = f"{pool.threads} working threads share {len(host.cpus)} CPU(s)"
    how = (
        "None sleeps or yields, so each spins at a barrier until its time slice ends."
        if pool.spins
        else f"They switch {pool.switches_per_s:,.0f} times a second, and spend "
        f"{pool.system_share:.0%} of their CPU time in the kernel for it, and more in spinning."
    )
    return Charge(
        cause,
        Activity.OVERSUBSCRIBED,
        evidence=f"{crowd} and wait for each other, not for other processes. {how}",
        advice=f"Run {len(host.cpus)} thread(s): {scene.advice.fewer_threads}. Or allow it more "
        "CPUs.",
        alibi=f"{crowd}, which wastes {scene.share(Activity.OVERSUBSCRIBED):.0%} of its time",
        # Spinning looks like work, so it is estimated.
        doubt=lambda gain: gain.widened(10.0 if pool.spins else 1.4),
        culprit=f"{pool.threads} threads on CPU {host.main_thread.allowed_cpus}",
    )


def _raise_quota(scene: HostScene, host: Host, quota: Quota) -> str:
    unthrottled = max(1 - scene.share(Activity.THROTTLED), 0.01)
    needed = min(math.ceil(quota.cpus / unthrottled - 0.05), len(host.cpus) + 1)
    setting = "cpu.cfs_quota_us" if quota.version == 1 else "cpu.max"
    return (
        f"Raise the CPU limit to {max(needed, math.floor(quota.cpus) + 1)} or more, or remove it "
        f"({setting} of {quota.path}; docker update --cpus; resources.limits.cpu in Kubernetes)."
    )


def _neighbours(scene: HostScene, host: Host) -> str:
    """The busiest on the engine's CPUs, over the scans that fell into the load."""
    edges = scene.edges
    used_ns: Counter[tuple[int, str]] = Counter()
    scans = set()
    for row in scene.run.rows(Neighbour):
        since_s, until_s = run_seconds(scene.run, [row.since_ns, row.time_ns])
        if edges[0] < until_s and since_s < min(until_s, edges[-1]):
            scans.add((row.since_ns, row.time_ns))
            used_ns[row.pid, row.name] += row.run_ns * (row.cpu in host.cpus)
    scanned_ns = sum(until_ns - since_ns for since_ns, until_ns in scans)
    seen = [(who, run_ns / scanned_ns) for who, run_ns in used_ns.most_common() if run_ns]
    named = [(who, share) for who, share in seen[:_NAMED_NEIGHBOURS] if share >= _NOTABLE_SHARE]
    parts = [f"{name} (pid {pid}, {share:.0%} of a CPU)" for (pid, name), share in named]
    rest = seen[len(named) :]
    if (share := sum(share for _, share in rest)) >= 2 * _NOTABLE_SHARE:
        (pid, name), _ = rest[0]
        parts.append(
            f"{len(rest)} that each used little, such as {name} (pid {pid}), {share:.0%} in all"
        )
    return ", ".join(parts)


def _widen(gain: Gain, host: Host, lost_share: float) -> Gain:
    # A thread that is throttled, or drives a GPU and is often switched out, was seen to need up to
    # twice the CPU time for a step. That time is booked as computing, so the gain can be larger.
    high = gain.high / math.sqrt(max(1 - lost_share, 0.1))
    # Without a reading of the device, all of the wait may have overlapped its work.
    blind = host.uses_accelerator and host.gpu_busy_s is None
    return replace(gain, high=high, low=1.0 if blind else gain.low)
