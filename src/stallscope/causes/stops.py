"""Python stopped serving: to collect garbage, to compile, or in the API server's event loop."""

from stallscope.causes.suspect import Case, Suspect
from stallscope.run.probe_tables import LoopTick, PauseKind
from stallscope.signals.series import Floats
from stallscope.timeline.budget import held_up_s, spent_s
from stallscope.timeline.steps.culprits import longest_pauses
from stallscope.timeline.steps.pauses import frontend_pids
from stallscope.timeline.timeline import Activity, Holdup
from stallscope.whatif.replay import Fix

_NAMED = 3


def gc_pause(case: Case) -> Suspect | None:
    lost_s = spent_s(case.timeline, Activity.GC) + held_up_s(case.timeline, Holdup.GC)
    advice = (
        "Find what keeps so many Python objects alive there, such as a cache in a plugin. Call "
        "gc.freeze() once it is filled, or raise gc.set_threshold."
    )
    return _paused(case, "gc-pause", Fix.NO_GC, PauseKind.GC, lost_s, "Garbage collection", advice)


def jit_compile(case: Case) -> Suspect | None:
    lost_s = spent_s(case.timeline, Activity.COMPILING)
    advice = (
        "Warm the server with every kind of request and batch size before it takes traffic, and "
        f"{case.advice.keep_compile_cache}. Each kernel compiles once, so the prediction is for "
        "running this load again."
    )
    kind = PauseKind.COMPILE
    return _paused(case, "jit-compile", Fix.NO_COMPILING, kind, lost_s, "Compiling", advice)


def frontend_bound(case: Case) -> Suspect | None:
    if not case.inside or not len(case.run.tables[LoopTick]):
        return None
    frontend, (from_s, until_s) = case.inside.frontend, case.span_s
    lost_s = held_up_s(case.timeline, Holdup.BUSY)
    working, blocked, running = (
        float(total.between(from_s, until_s)) / (until_s - from_s)
        for total in (frontend.working, frontend.blocked, frontend.running)
    )
    pids = ", ".join(map(str, sorted(frontend_pids(case.run))))
    if blocked > working:
        state = f"stood still off its CPU for {blocked:.0%} of the time"
        advice = (
            "Look for a blocking call in a middleware or a log handler (py-spy dump on that "
            "process shows it), and check that the process gets a CPU."
        )
    else:
        state = f"ran flat out for {working:.0%} of the time"
        advice = (
            f"One core cannot keep up with the requests and tokens: {case.advice.more_frontends}."
        )
    return Suspect(
        "frontend-bound",
        Fix.FREE_FRONTEND,
        lost_s,
        evidence=f"The API server's event loop {state}, and used {running:.0%} of a CPU in all. "
        f"A request and its last token waited {lost_s.mean() * 1000:.0f} ms for it on average.",
        advice=advice,
        alibi=f"waiting for the API server's event loop took {case.share(lost_s):.0%}",
        culprit=f"the API server (pid {pids})",
    )


def _paused(
    case: Case, cause: str, fix: Fix, kind: PauseKind, lost_s: Floats, what: str, advice: str
) -> Suspect | None:
    if not case.inside:
        return None
    pauses = longest_pauses(case.run, kind, *case.span_s)
    listed = "; ".join(f"{name}, {n} time(s), {s:.2f} s" for name, n, s in pauses[:_NAMED])
    return Suspect(
        cause,
        fix,
        lost_s,
        evidence=f"{what} stopped the server for {sum(s for _, _, s in pauses):.2f} s: {listed}.",
        advice=advice,
        alibi=f"{what.lower()} took {case.share(lost_s):.0%} of request time",
        culprit=pauses[0][0] if pauses else None,
    )
