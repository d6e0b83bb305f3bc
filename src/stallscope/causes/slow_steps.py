"""Steps take much longer than this model should take on this device, and nothing that was seen
shows why.

[Step costs](method.md#step-costs) has the limits. The finding lists the settings that may account
for it, and the one step that would show more. Its gain is for steps as fast as the reference's.
"""

from dataclasses import replace

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import HistoryEvidence, LoadEvidence, LogEvidence
from stallscope.causes.base.logged import slowed
from stallscope.causes.base.overheads import overhead
from stallscope.timeline.state import State
from stallscope.units import long_duration


def detect(seen: LoadEvidence) -> Candidate | None:
    found = overhead(seen, State.SLOW_STEPS, _next_step(seen))
    if found or isinstance(seen.account.expectation, str) or seen.account.excess:
        return found
    judged = [one.slowness for one in seen.account.left if one.expected]
    reason = f"steps take up to {max(judged, default=0):.1f}x what they should"
    return Candidate(ruled_out_reason=reason) if judged else None


def _next_step(seen: LoadEvidence) -> str:
    excess, unlock = seen.account.excess, seen.advice.start_probe
    if not seen.timeline.traffic.seen:
        return f"Other clients may share the steps. To see them, {seen.advice.enable_metrics}."
    if unlock and not (seen.probed or seen.account.samples):
        return f"To see where a step's time goes, {unlock}; or add --deep, as root."
    if seen.timeline.on_gpu and seen.probed and not seen.probed.slowdown.kernels:
        return "To see which kernels take the time, add --kernels after."
    if excess and any(one.option for one in excess.suspects):
        return "--prove tries each of them."
    return "To see which native code takes the time, run `perf top` on the engine's process."


def detect_in_log(seen: LogEvidence) -> Candidate:
    advice = (
        "The log does not show why. To see a CPU quota, a busy neighbour or a throttled GPU, run "
        "`stallscope diagnose URL` on the server's host."
    )
    listed = ", ".join(f"{one.name} {one.in_effect}" for one in seen.settings)
    fact = listed and f"These settings may have a part in it: {listed}."
    return replace(slowed(seen, State.SLOW_STEPS, fact, advice), warning=None)


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not (change := seen.change_with(State.SLOW_STEPS)):
        return None
    evidence = (
        f"Steps took at least {change.least_slowness:.1f} times what their batch and prompts "
        "normally take."
    )
    if change.now.silent_s:
        evidence += f" For {long_duration(change.now.silent_s)} requests ran and got no token."
    if seen.restart:
        advice = "Compare the two starts' commands and logs; `stallscope bisect` finds the setting."
    else:
        evidence += " No series shows why."
        advice = "To see the cause next time, leave `stallscope watch URL` running on its host."
    return Candidate(evidence, advice, culprit=seen.restart)


CAUSE = Cause(
    "slow-steps",
    __doc__,
    Source.LOAD_AND_HOST,
    tested_on="llama.cpp, vLLM and SGLang on a CPU; vLLM on a GPU",
    detectors=(detect, detect_in_log, detect_in_history),
    states=(State.SLOW_STEPS,),
)
