"""The API server, which parses, tokenises and streams on one event loop, cannot keep up. Requests
and tokens wait in it, outside the engine.

Requests or last tokens waited while the event loop was late or over 80% busy. A busy loop that
delays nobody does not count. A watch has no client's times, so it takes the loop's lateness for the
wait, and the gain is a floor. Under a load, sampled stacks name the function.
"""

from dataclasses import replace

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence, LoadEvidence
from stallscope.engines.stages import Stage
from stallscope.run.probe_tables import LoopTick
from stallscope.timeline.state import State
from stallscope.timeline.steps.pauses import frontend_pids


def detect(seen: LiveEvidence) -> Candidate | None:
    if not seen.probed or not len(seen.run.tables[LoopTick]):
        return None
    frontend, (from_s, until_s) = seen.probed.frontend, seen.timeline.span_s
    share = seen.timeline.share(State.FRONTEND)
    each_s = share * seen.timeline.total_s / len(seen.probed.long_prompt)
    working, blocked, running = (
        float(total.between(from_s, until_s)) / (until_s - from_s)
        for total in (frontend.working, frontend.blocked, frontend.running)
    )
    pids = ", ".join(map(str, sorted(frontend_pids(seen.run))))
    if blocked > working:
        state = f"was blocked off its CPU for {blocked:.0%} of the time"
        advice = (
            "Look for a blocking call in a middleware or a log handler (py-spy dump on that "
            "process shows it), and check that the process gets a CPU."
        )
    else:
        state = f"was saturated for {working:.0%} of the time"
        advice = (
            f"One core cannot keep up with the requests and tokens: {seen.advice.more_frontends}."
        )
    return Candidate(
        f"The API server's event loop {state}, and used {running:.0%} of a CPU in all. "
        f"A request and its last token waited {each_s * 1000:.0f} ms for it on average.",
        advice,
        ruled_out_reason=f"waiting for the API server's event loop took {share:.0%}",
        culprit=f"the API server (pid {pids})",
    )


def detect_under_load(seen: LoadEvidence) -> Candidate | None:
    found, samples = detect(seen), seen.account.samples
    if not (found and samples and seen.probed):
        return found
    stuck = seen.probed.frontend.working, seen.probed.frontend.blocked
    terms = samples.by_term(~samples.in_engine & ~samples.in_pool, *stuck)
    if not (code := next((one for one in terms if one.stage is not Stage.WAITING), None)):
        return found
    share = sum(code.seconds) / sum(sum(one.seconds) for one in terms)
    whose = f"the package {code.package}" if code.package else f"the stage `{code.stage}`"
    where = f"{share:.0%} of that was in {whose}, above all in {code.function}."
    return replace(
        found,
        evidence=f"{found.evidence} {where}",
        culprit=f"{code.function} in {found.culprit}",
    )


CAUSE = Cause(
    "frontend-bound",
    __doc__,
    Source.PROBE,
    tested_on="vLLM on a CPU and a GPU",
    detectors=(detect, detect_under_load),
    states=(State.FRONTEND,),
)
