"""The engine has more working threads than CPUs, so they spend their time waiting for each other.

It is looked for in an engine that computes on the CPU. The wait itself is not the loss, since some
thread computes meanwhile: the loss is estimated from their time in the kernel. A pool that never
sleeps or yields spins away its time slices. Under a load, what [the steps](method.md#step-costs)
still take beyond their expectation counts too; without one, the gain is a floor.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Proposal, Source
from stallscope.causes.base.evidence import LiveEvidence, LoadEvidence, LogEvidence
from stallscope.causes.base.knob_values import propose, thread_counts
from stallscope.causes.base.logged import slowed
from stallscope.engines.knobs import Knobs, Settings
from stallscope.timeline.assumptions import SPINNING, SWITCH_COST
from stallscope.timeline.state import State
from stallscope.units import counted


def detect(seen: LiveEvidence) -> Candidate | None:
    host, share = seen.timeline.host, seen.timeline.busy_share(State.OVERSUBSCRIBED)
    if not host or host.uses_accelerator:
        return None
    if not (pool := host.pool):
        return Candidate(ruled_out_reason="each working thread has a CPU")
    crowd = f"{pool.threads} working threads share {counted(len(host.cpus), 'CPU')}"
    how = (
        "None sleeps or yields, so each spins at a barrier until its time slice ends."
        if pool.spins
        else f"They switch {pool.switches_per_s:,.0f} times a second, and spend "
        f"{pool.system_share:.0%} of their CPU time in the kernel for it, and more in spinning."
    )
    return Candidate(
        f"{crowd} and wait for each other, not for other processes. {how}",
        f"Run {counted(len(host.cpus), 'thread')}: {seen.advice.fewer_threads}. Or allow it more "
        "CPUs.",
        ruled_out_reason=f"{crowd}, which wastes {share:.0%} of its time",
        # Spinning looks like work, so it is estimated.
        uncertainty=lambda gain: gain.widened(10.0 if pool.spins else 1.4),
        assumed=(SPINNING if pool.spins else SWITCH_COST,),
        culprit=f"{pool.threads} threads on CPU {host.main_thread.allowed_cpus}",
    )


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    own = seen.timeline.deployment
    threads = max(own.threads or 0, own.prefill_threads or 0)
    if own.platform not in (None, "cpu") or not own.cpus or threads <= own.cpus:
        return None
    name = "n_threads" if threads == own.threads else "n_threads_batch"
    return slowed(
        seen,
        State.OVERSUBSCRIBED,
        f"It runs {threads} threads ({name}) on a host with {counted(own.cpus, 'CPU')}.",
        f"Run at most one thread for each core: {seen.advice.fewer_threads}.",
        f"{'--threads' if threads == own.threads else '--threads-batch'} {threads}",
    )


def remedy(seen: LoadEvidence, knobs: Knobs, settings: Settings) -> Proposal:
    counts = thread_counts(len(seen.timeline.host.cpus)) if seen.timeline.host else []
    return Proposal(propose(knobs.threads, [(count, 1.0) for count in counts], settings).changes)


CAUSE = Cause(
    "thread-oversubscription",
    __doc__,
    Source.HOST,
    tested_on="llama.cpp",
    detectors=(detect, detect_in_log),
    states=(State.OVERSUBSCRIBED,),
    remedy=remedy,
)
