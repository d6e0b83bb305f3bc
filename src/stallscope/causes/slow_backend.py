"""The attention back end, the quantisation, a data type or an adapter has slower kernels on this
device than another would.

[The steps are slow](method.md#step-costs), and such a setting is the likeliest of those that differ
from the defaults. For llama.cpp on a CPU, so is a model whose weights have other than 8 bits. A
LoRA adapter is tried against its base model.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.overheads import overhead
from stallscope.engines.option_kinds import Kind
from stallscope.timeline.state import State

_CONVERT = "Convert the model to the reference's type, as llama-quantize does for llama.cpp. "


def detect(seen: LoadEvidence) -> Candidate | None:
    named = seen.account.excess.named if seen.account.excess else ()
    of_weights = any(one.kind is Kind.MATMUL and not one.option for one in named)
    advice = (
        _CONVERT * of_weights + "Check the answers afterwards, since other kernels round otherwise."
    )
    if seen.account.field_state is State.SLOW_BACKEND:
        advice = "Merge the adapter into the weights, if one adapter serves most requests."
    return overhead(seen, State.SLOW_BACKEND, advice)


CAUSE = Cause(
    "slow-backend",
    __doc__,
    Source.LOAD_AND_HOST,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect,),
    states=(State.SLOW_BACKEND,),
)
