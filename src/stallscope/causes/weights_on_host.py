"""Some weights are in the host's memory, so each step pulls them over PCIe or computes their layers
on the CPU. The GPU may look fully busy meanwhile.

[The steps are slow](method.md#step-costs), and the GPU receives 4 GB/s or more, or a flag or the
log says that weights are offloaded. The prediction is for all weights on the GPU.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence, LogEvidence
from stallscope.causes.base.logged import slowed
from stallscope.causes.base.overheads import overhead
from stallscope.engines.knobs import Feature
from stallscope.timeline.state import State
from stallscope.units import size

_ADVICE = (
    "Make room for all weights on the GPU: a smaller KV cache, a quantised model, or more GPUs."
)


def detect(seen: LoadEvidence) -> Candidate | None:
    return overhead(seen, State.HOST_WEIGHTS, _ADVICE)


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    own = seen.timeline.deployment
    if not own.host_share:
        return None
    layers = next((one.in_effect for one in seen.settings if one.name == "gpu_layers"), "")
    fact = f"{own.host_share:.0%} of the weights are in the host's memory."
    if "/" in layers and not own.host_share_unsure:
        fact = (
            f"Only {layers.replace('/', ' of ')} layers are on the GPU, and the CPU runs the rest."
        )
    elif any(one.name == "cuda" for one in seen.settings):
        fact = "CUDA failed to initialise, so the CPU runs every layer."
        return slowed(seen, State.HOST_WEIGHTS, fact, "Check the driver, and that it sees the GPU.")
    if own.context_tokens:
        cache = f" takes {size(own.kv_bytes)} of KV cache" if own.kv_bytes else " needs room too"
        fact += f" The context of {own.context_tokens:,.0f} tokens{cache}."
    return slowed(seen, State.HOST_WEIGHTS, fact, f"{_ADVICE} {seen.advice.all_on_gpu}".strip())


CAUSE = Cause(
    "weights-on-host",
    __doc__,
    Source.LOAD_AND_HOST,
    tested_on="vLLM on a GPU",
    detectors=(detect, detect_in_log),
    states=(State.HOST_WEIGHTS,),
    feature=Feature.WEIGHTS_ON_DEVICE,
)
