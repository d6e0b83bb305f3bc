"""Books the tokens that a long chat template adds to every prompt."""

import numpy as np
from msgspec import structs

from stallscope.floors.cost import Step
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.assumptions import TEMPLATE_TOKENS
from stallscope.timeline.costs.booking import ByPhase, with_loss
from stallscope.timeline.costs.expected import Expectation
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

# Some models' own templates have a system prompt of nearly this length.
_LONG_TEMPLATE_TOKENS = 100


def with_template(
    timeline: RequestTimeline,
    tokens: Floats,
    computed: Floats,
    expectation: Expectation | None,
    step: Step,
) -> RequestTimeline:
    """A template opens the prompt, so the prefix cache holds it before anything else."""
    if tokens.max() <= _LONG_TEMPLATE_TOKENS:
        return timeline
    cached = prompt_sizes(timeline.requests) - computed
    needless = (tokens - np.maximum(cached, TEMPLATE_TOKENS.value)).clip(min=0)
    shares = ByPhase(0.0, float(ratio(needless.sum(), computed.sum())))
    if expectation:
        # Every later token attends to it too.
        context = max(step.context_tokens - tokens.mean() + TEMPLATE_TOKENS.value, 0.0)
        pairs = (
            map(expectation.of_decode, (structs.replace(step, context_tokens=context), step)),
            (expectation.of_prefill(own, cached.mean()) for own in (computed - needless, computed)),
        )
        shares = ByPhase(*(1 - short.seconds / long.seconds for short, long in pairs))
    return with_loss(timeline, State.TEMPLATE, shares, assumed=TEMPLATE_TOKENS)
