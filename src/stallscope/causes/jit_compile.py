"""Triton or torch compiles code for a case that it has not met before, while requests wait.

The warm-up does not count, unless `--warmup 0` leaves it out. The prediction is for the same load
again.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.causes.base.pauses import python_pauses
from stallscope.run.probe_tables import PauseKind
from stallscope.timeline.state import State


def detect(seen: LiveEvidence) -> Candidate | None:
    advice = (
        "Warm the server with every kind of request and batch size before it takes traffic, and "
        f"{seen.advice.keep_compile_cache}. Each kernel compiles once, so the prediction is for "
        "the same requests again."
    )
    return python_pauses(seen, PauseKind.COMPILE, "Compiling", advice)


CAUSE = Cause(
    "jit-compile",
    __doc__,
    Source.PROBE,
    tested_on="vLLM on a GPU",
    detectors=(detect,),
    states=(State.COMPILING,),
)
