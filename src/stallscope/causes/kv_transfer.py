"""A KV connector or an offloaded KV cache holds up the steps while it saves and loads blocks.

The probe's stacks show the connector's code on the critical path, or [the steps are
slow](method.md#step-costs) on a server with such a flag. The prediction leaves out the prefills
that the connector may spare on other traffic.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.overheads import overhead
from stallscope.timeline.state import State

_ADVICE = (
    "Use a connector that copies in the background, give it faster storage, or drop it if few "
    "prompts are read back."
)


def detect(seen: LoadEvidence) -> Candidate | None:
    return overhead(seen, State.KV_TRANSFER, _ADVICE)


CAUSE = Cause(
    "kv-transfer",
    __doc__,
    Source.LOAD_AND_HOST,
    tested_on="vLLM on a CPU, where it cost too little for a finding",
    detectors=(detect,),
    states=(State.KV_TRANSFER,),
)
