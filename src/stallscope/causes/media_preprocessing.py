"""The API server takes long to decode, resize and hash images, video or audio before the engine
gets a request.

The probe's stacks show it, in the event loop or in its thread pool. The encoder's own work in the
prefill is not counted. The prediction is for no preprocessing at all, so it is a ceiling.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.overheads import overhead
from stallscope.timeline.state import State

_ADVICE = (
    "Send smaller media, lower the resolution that the processor makes (--mm-processor-kwargs "
    "in vLLM), or run more API servers."
)


def detect(seen: LoadEvidence) -> Candidate | None:
    return overhead(seen, State.MEDIA, _ADVICE)


CAUSE = Cause(
    "media-preprocessing",
    __doc__,
    Source.LOAD_AND_PROBE,
    tested_on="vLLM on a CPU, with SmolVLM cut to a few layers",
    detectors=(detect,),
    states=(State.MEDIA,),
)
