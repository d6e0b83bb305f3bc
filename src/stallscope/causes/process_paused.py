"""The engine's process is stopped: by a signal, by a debugger, or in a frozen cgroup.

Threads are sampled about ten times a second, and time that is known to be lost is named by the
states seen near it.
"""

from collections import Counter

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.run.tables import Process, ThreadState
from stallscope.timeline.state import State
from stallscope.timeline.thread_states import frozen_rows, paused_rows, time_stopped

_HOW = {
    "signal": (
        "stopped by a signal (state T)",
        "Find what sends it SIGSTOP, such as cpulimit, a job scheduler or a checkpoint script.",
    ),
    "tracer": (
        "stopped by a tracer (state t)",
        "Detach the debugger or profiler that TracerPid in /proc/PID/status names; give py-spy "
        "--nonblocking.",
    ),
    "freezer": (
        "in a frozen cgroup",
        "Find what writes to its cgroup.freeze or freezer.state, such as docker pause, systemctl "
        "freeze, a checkpoint or a platform that suspends idle containers.",
    ),
}


def detect(seen: LiveEvidence) -> Candidate | None:
    run, timeline, rows = seen.run, seen.timeline, paused_rows(seen.run)
    # Threads that are stopped throughout do not show which of them is the engine.
    if not (timeline.host or timeline.seconds[State.PAUSED].any()):
        return None
    pids, states = (run.column(ThreadState, name)[rows] for name in ("pid", "state"))
    if not len(pids):
        return Candidate(ruled_out_reason="no thread was seen stopped")
    how, advice = _HOW[Counter(map(_how, states, frozen_rows(run)[rows])).most_common(1)[0][0]]
    names = {process.pid: process.name for process in run.rows(Process)}
    who = ", ".join(f"{names.get(pid, '?')} (pid {pid})" for pid in sorted(set(pids.tolist()))[:3])
    stopped_s = time_stopped(run).between(*timeline.edges[[0, -1]])
    return Candidate(
        f"The engine was {how} for about {stopped_s:.1f} s, in which it neither ran nor waited "
        f"for a CPU: {who}.",
        advice,
        f"the engine was stopped for {timeline.busy_share(State.PAUSED):.0%} of its busy time",
        culprit=who,
    )


def _how(state: str, frozen: bool) -> str:
    return "freezer" if frozen else "tracer" if state == "t" else "signal"


CAUSE = Cause(
    "process-paused",
    __doc__,
    Source.HOST,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect,),
    states=(State.PAUSED,),
)
