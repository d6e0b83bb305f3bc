"""What a larger batch would cost on a CPU, from what the tokens of prompts cost.

Smaller batches do not tell: vLLM took 65 ms for one sequence, and 120 for two or three. On a GPU
prompts do not tell either, since a short one takes as long as its launch.
"""

import math

import numpy as np

from stallscope.signals.series import Floats, Total
from stallscope.timeline.assumptions import SEQUENCE_AS_TOKENS
from stallscope.timeline.gauges.pace import Ticks
from stallscope.timeline.stepcost import StepCost

_LEAST_TICKS = 12
_NEARLY_FULL = 0.75


def scraped_cost(ticks: Ticks, edges: Floats, work_s: Floats) -> StepCost | None:
    """From the steps that prompts displaced between two scrapes, while the batch was full.

    None if that was too brief, or the prompts too few or too regular to tell.
    """
    took_s = Total.of_slices(edges, work_s).per_slice(ticks.time_s)
    inside = (ticks.time_s[:-1] >= edges[0]) & (ticks.time_s[1:] <= edges[-1])
    full = inside & (ticks.streams > 0) & (ticks.batch >= _NEARLY_FULL * ticks.batch.max())
    terms, steps = np.column_stack([took_s, ticks.prompt_tokens])[full], ticks.steps[full]
    if len(steps) < _LEAST_TICKS:
        return None
    (per_s, per_token), squares, rank, _ = np.linalg.lstsq(terms, steps)
    if rank < 2 or not per_s > 0:
        return None
    mean_s, batch = float(took_s[full].sum() / steps.sum()), float(ticks.batch[full].mean())
    step_s = min(1 / float(per_s), mean_s)
    variance = np.linalg.pinv(terms.T @ terms)[1, 1] * squares[0] / (len(steps) - rank)
    token_s, error_s = -step_s * float(per_token), step_s * math.sqrt(variance)
    if SEQUENCE_AS_TOKENS.value * error_s > step_s / batch:
        return None
    # A further sequence costs at least a prompt's token, and brings its own prefill.
    likely_s = min(SEQUENCE_AS_TOKENS.value * max(token_s, error_s), step_s / batch)
    least_s = min(max(token_s - 2 * error_s, 0), likely_s)
    slope_s = likely_s + (mean_s - step_s) / batch
    return StepCost(mean_s, batch, slope_s, (likely_s - least_s) / 2, prior=SEQUENCE_AS_TOKENS)
