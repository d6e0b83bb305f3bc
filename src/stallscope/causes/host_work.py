"""Python code on the engine's critical path makes every step longer: a plugin, a logits processor
or a hook, or a stage of the engine that takes far more than it should.

[Sampled stacks](method.md#step-costs) name the function and its package. Code that is neither the
engine's nor of a library that it is built on counts in full, also while it sleeps. A stage of the
engine counts from 15% of the steps on a CPU, and on a GPU once it alone takes longer than all host
work should. On a GPU, only the time for which the device waited counts.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.overheads import overhead
from stallscope.timeline.state import State

_ADVICE = (
    "Make that function cheaper, call it less often, or move it out of the engine's step. The "
    "prediction is for it taking no time."
)


def detect(seen: LoadEvidence) -> Candidate | None:
    return overhead(seen, State.HOST_CODE, _ADVICE)


CAUSE = Cause(
    "host-work",
    __doc__,
    Source.LOAD_AND_PROBE,
    tested_on="vLLM on a CPU and a GPU, SGLang on a CPU",
    detectors=(detect,),
    states=(State.HOST_CODE,),
)
