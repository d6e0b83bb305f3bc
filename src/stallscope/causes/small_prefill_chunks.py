"""A step may hold so few tokens that a prompt takes many steps, each of which reads all weights and
does the host's work again.

[Prefills are slow](method.md#step-costs), and the limit is under half a prompt, and under 1,024
tokens on a GPU or 256 on a CPU. Larger chunks make running streams wait longer for each.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence, LogEvidence
from stallscope.causes.base.logged import slowed
from stallscope.causes.base.overheads import overhead
from stallscope.timeline.state import State
from stallscope.units import counted

_ADVICE = "Running streams will then wait longer for each chunk."


def detect(seen: LoadEvidence) -> Candidate | None:
    return overhead(seen, State.SMALL_CHUNKS, _ADVICE)


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    if not (found := seen.timeline.slowness) or found.state is not State.SMALL_CHUNKS:
        return None
    fact = f"A step holds at most {counted(seen.timeline.deployment.step_tokens or 0, 'token')}."
    return slowed(
        seen, State.SMALL_CHUNKS, fact, f"Raise --batch-size and --ubatch-size. {_ADVICE}"
    )


CAUSE = Cause(
    "small-prefill-chunks",
    __doc__,
    Source.LOAD_AND_HOST,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect, detect_in_log),
    states=(State.SMALL_CHUNKS,),
)
