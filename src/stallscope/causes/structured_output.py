"""A JSON schema, a grammar or a list of tools makes requests slower: the engine compiles it, masks
the vocabulary in every step, or prefills its text.

[Trials](method.md#trials) without the field measure the gain. Without them, it shows in the probe's
stacks, or as slow decode steps on a server or load that has such a setting.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.overheads import overhead, unless_tried
from stallscope.engines.option_kinds import Kind
from stallscope.timeline.state import State

_ADVICE = (
    "Ask for it only where the answer must have that form, simplify the schema, or try the "
    "engine's other grammar back end. The prediction is for requests without it."
)


def detect(seen: LoadEvidence) -> Candidate | None:
    return unless_tried(seen, overhead(seen, State.GRAMMAR, _ADVICE), Kind.GRAMMAR)


CAUSE = Cause(
    "structured-output",
    __doc__,
    Source.LOAD,
    tested_on="vLLM on a GPU",
    detectors=(detect,),
    states=(State.GRAMMAR,),
)
