"""One replica serves another model than the rest, so an answer depends on where it was sent.

The name, the last part of the weights' path and, on llama.cpp, their size are compared. Other
weights under the same name and path are missed. This is the one finding that needs no seconds
lost; if the other model is slower, that is a finding of its own. A second model that the URL itself
lists is taken as meant.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.timeline.replicas.differences import Difference


def detect(seen: Difference) -> Candidate | None:
    if not seen.model:
        return None
    return Candidate(
        f"I{seen.model[1:]}.",
        "Start it with the others' model, or take it out of the router's list.",
    )


CAUSE = Cause(
    "different-model",
    __doc__,
    Source.REPLICAS,
    tested_on="llama.cpp behind nginx",
    detectors=(detect,),
)
