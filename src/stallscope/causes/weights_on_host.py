"""Some weights are in the host's memory, so each step pulls them over PCIe or computes their layers
on the CPU. The GPU may look fully busy meanwhile.

[The steps are slow](method.md#step-costs), and the GPU receives 4 GB/s or more, or a flag or the
log says that weights are offloaded. The prediction is for all weights on the GPU.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.overheads import overhead
from stallscope.engines.knobs import Feature
from stallscope.timeline.state import State

_ADVICE = (
    "Make room for all weights on the GPU: a smaller KV cache, a quantised model, or more GPUs."
)


def detect(seen: LoadEvidence) -> Candidate | None:
    return overhead(seen, State.HOST_WEIGHTS, _ADVICE)


CAUSE = Cause(
    "weights-on-host",
    __doc__,
    Source.LOAD_AND_HOST,
    tested_on="vLLM on a GPU",
    detectors=(detect,),
    states=(State.HOST_WEIGHTS,),
    feature=Feature.WEIGHTS_ON_DEVICE,
)
