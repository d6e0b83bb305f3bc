"""Tracing, verbose logging, extra checks or a profiler is left on, such as `VLLM_TRACE_FUNCTION` or
`CUDA_LAUNCH_BLOCKING`.

The probe's stacks show Python's logging and tracing. A switch that acts below Python is named if
the launch of a graph or one of the engine's stages takes too long, or if
[the steps are slow](method.md#step-costs) and no other setting fits as well. A switch that costs no
time is no finding.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence, LogEvidence
from stallscope.causes.base.logged import slowed
from stallscope.causes.base.overheads import overhead
from stallscope.timeline.sources.logs import debugging
from stallscope.timeline.state import State

_ADVICE = "Turn it on only while you look for a fault."


def detect(seen: LoadEvidence) -> Candidate | None:
    return overhead(seen, State.DEBUGGING, _ADVICE)


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    if not (names := ", ".join(debugging(seen.settings))):
        return None
    return slowed(seen, State.DEBUGGING, f"{names} is on.", f"Unset it. {_ADVICE}", names)


CAUSE = Cause(
    "debug-mode",
    __doc__,
    Source.LOAD_AND_HOST,
    tested_on="vLLM on a CPU and a GPU",
    detectors=(detect, detect_in_log),
    states=(State.DEBUGGING,),
)
