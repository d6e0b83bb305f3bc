"""Python's garbage collector stops one of the server's processes, and the requests that need that
process wait.

Collections in the engine, a worker and the API server count. One inside a compilation is part of
the compilation.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.causes.base.pauses import python_pauses
from stallscope.run.probe_tables import PauseKind
from stallscope.timeline.state import State


def detect(seen: LiveEvidence) -> Candidate | None:
    advice = (
        "Find what keeps so many Python objects alive there, such as a cache in a plugin. Call "
        "gc.freeze() once it is filled, or raise gc.set_threshold."
    )
    return python_pauses(seen, PauseKind.GC, "Garbage collection", advice)


CAUSE = Cause(
    "gc-pause",
    __doc__,
    Source.PROBE,
    tested_on="vLLM on a CPU and a GPU",
    detectors=(detect,),
    states=(State.GC,),
)
