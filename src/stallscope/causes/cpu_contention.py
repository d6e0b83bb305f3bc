"""The engine is ready to run, but waits while other processes use its CPUs.

The loss is its unthrottled wait in the run queue, and the evidence names the busiest of those
processes. A thread that is often switched out also computes more slowly. Only the probe on a GPU
counts that, so the real gain can be larger.
"""

from collections import Counter

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.cpu import widen_for_cold_caches
from stallscope.causes.base.evidence import HistoryEvidence, LiveEvidence
from stallscope.run.history import HostSignal
from stallscope.run.tables import CgroupCpu, Neighbour
from stallscope.signals.series import run_seconds
from stallscope.timeline.host import Host
from stallscope.timeline.state import State

_NAMED_NEIGHBOURS = 3
_NOTABLE_SHARE = 0.02


def detect(seen: LiveEvidence) -> Candidate | None:
    if not (host := seen.timeline.host):
        return None
    thread, share = host.main_thread, seen.timeline.busy_share(State.CPU_WAIT)
    neighbours = _neighbours(seen, host)
    cgroup_seen = len(seen.run.tables[CgroupCpu])
    quota = "not throttled" if cgroup_seen else "or for a CPU limit that could not be seen"
    return Candidate(
        f"The engine (thread {thread.tid}, {thread.name}) waited {share:.0%} of its busy "
        f"time for CPU {thread.allowed_cpus}, {quota}, while other processes ran there"
        + (f": {neighbours}." if neighbours else "; they are not visible from here."),
        "Stop those processes or move them to other CPUs (taskset, a cpuset), or give the "
        "engine CPUs of its own.",
        ruled_out_reason=f"the engine waited for other processes {share:.0%} of its busy time",
        uncertainty=lambda gain: (
            widen_for_cold_caches(gain, host, share) if host.uses_accelerator else gain
        ),
        culprit=neighbours or None,
    )


def _neighbours(seen: LiveEvidence, host: Host) -> str:
    """The busiest on the engine's CPUs, over the scans that fell into the load."""
    edges = seen.timeline.edges
    used_ns: Counter[tuple[int, str]] = Counter()
    scans = set()
    for row in seen.run.rows(Neighbour):
        since_s, until_s = run_seconds(seen.run, [row.since_ns, row.time_ns])
        if edges[0] < until_s and since_s < min(until_s, edges[-1]):
            scans.add((row.since_ns, row.time_ns))
            used_ns[row.pid, row.name] += row.run_ns * (row.cpu in host.cpus)
    scanned_ns = sum(until_ns - since_ns for since_ns, until_ns in scans)
    shares = [(who, run_ns / scanned_ns) for who, run_ns in used_ns.most_common() if run_ns]
    named = [(who, share) for who, share in shares[:_NAMED_NEIGHBOURS] if share >= _NOTABLE_SHARE]
    parts = [f"{name} (pid {pid}, {share:.0%} of a CPU)" for (pid, name), share in named]
    rest = shares[len(named) :]
    if (share := sum(share for _, share in rest)) >= 2 * _NOTABLE_SHARE:
        (pid, name), _ = rest[0]
        parts.append(
            f"{len(rest)} that each used little, such as {name} (pid {pid}), {share:.0%} in all"
        )
    return ", ".join(parts)


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not seen.change_with(State.CPU_WAIT):
        return None
    host, evidence = seen.timeline.on_host, []
    if host.rise(HostSignal.NODE_BUSY) > 0:
        evidence.append(
            f"Its host had {host.now[HostSignal.NODE_BUSY]:.1f} of "
            f"{host.now.get(HostSignal.NODE_CPUS, 0):.0f} CPUs busy, and normally "
            f"{host.normal[HostSignal.NODE_BUSY]:.1f}."
        )
    now, normal = host.others_cpus()
    if now > normal:
        evidence.append(f"Other processes used {now - normal:.1f} CPUs more than normally.")
    pressures = {HostSignal.CPU_WAITING: "Its container", HostSignal.NODE_WAITING: "Tasks there"}
    for signal in [one for one in pressures if host.rise(one) > 0][:1]:
        evidence.append(f"{pressures[signal]} waited for a CPU {host.now[signal]:.0%} of the time.")
    return Candidate(
        " ".join(evidence),
        "Find what else ran on that host, and move it or give the engine CPUs of its own (a "
        "cpuset; CPU requests in Kubernetes).",
        culprit="other processes on its host",
    )


CAUSE = Cause(
    "cpu-contention",
    __doc__,
    Source.HOST,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect, detect_in_history),
    states=(State.CPU_WAIT,),
)
