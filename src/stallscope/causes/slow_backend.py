"""The attention back end, the quantisation, a data type or an adapter has slower kernels on this
device than another would.

[The steps are slow](method.md#step-costs), and such a setting is the likeliest of those that differ
from the defaults. For llama.cpp on a CPU, so is a model whose weights have other than 8 bits. A
LoRA adapter is tried against its base model.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence, LogEvidence
from stallscope.causes.base.logged import slowed
from stallscope.causes.base.overheads import overhead
from stallscope.engines.option_kinds import Kind, kind_of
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


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    own = seen.timeline.deployment
    if not (settings := [one for one in seen.settings if one.name in own.slow_kernels]):
        return None
    facts, steps = [], []
    for one in settings:
        flag = f"--{one.name.replace('_', '-')}"
        if kind_of(one.name) is Kind.ATTENTION:
            on = "an Intel GPU" if own.platform == "xpu" else "a GPU"
            facts.append(f"Attention runs on {one.in_effect}, which is slow on {on}.")
            steps.append(f"Choose the device's own back end with {flag}, or leave that unset.")
        elif one.asked:
            facts.append(f"{flag} {one.asked} forces slower kernels than the engine would choose.")
            steps.append(f"Drop {flag}, so that it uses {one.asked}_marlin.")
        else:
            facts.append(f"The engine says that its {one.in_effect} kernels are slow.")
            steps.append("Use a checkpoint in a format that has fast kernels on this device.")
    culprit = ", ".join(f"--{one.name.replace('_', '-')} {one.in_effect}" for one in settings)
    return slowed(seen, State.SLOW_BACKEND, " ".join(facts), " ".join(steps), culprit)


CAUSE = Cause(
    "slow-backend",
    __doc__,
    Source.LOAD_AND_HOST,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect, detect_in_log),
    states=(State.SLOW_BACKEND,),
)
