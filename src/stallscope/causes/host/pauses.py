"""The server was stopped from outside: by a signal, a debugger or the cgroup freezer."""

from collections import Counter

from stallscope.causes.host.scene import Charge, HostScene
from stallscope.run.tables import Process, ThreadState
from stallscope.timeline.state import Activity
from stallscope.timeline.thread_states import frozen_rows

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


def process_paused(scene: HostScene) -> Charge:
    run, rows = scene.run, scene.host.sightings.rows[Activity.PAUSED]
    pids, states = (run.column(ThreadState, name)[rows] for name in ("pid", "state"))
    if not len(pids):
        return Charge("process-paused", Activity.PAUSED, "", "", "no thread was seen stopped")
    how = Counter(map(_how, states, frozen_rows(run)[rows])).most_common(1)[0][0]
    names = {process.pid: process.name for process in run.rows(Process)}
    who = ", ".join(f"{names.get(pid, '?')} (pid {pid})" for pid in sorted(set(pids.tolist()))[:3])
    seen_s = scene.gained(scene.host.sightings.seconds[Activity.PAUSED])
    return Charge(
        "process-paused",
        Activity.PAUSED,
        evidence=f"The engine was {_HOW[how][0]} for about {seen_s:.1f} s, in which it neither ran "
        f"nor waited for a CPU: {who}.",
        advice=_HOW[how][1],
        alibi=f"the engine was stopped for {scene.share(Activity.PAUSED):.0%} of its busy time",
        culprit=who,
    )


def _how(state: str, frozen: bool) -> str:
    return "freezer" if frozen else "tracer" if state == "t" else "signal"
