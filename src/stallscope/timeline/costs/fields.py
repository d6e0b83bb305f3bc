"""Books what trials showed the requests' fields to cost."""

import numpy as np

from stallscope.engines.fields import ADAPTER, group_fields
from stallscope.engines.option_kinds import Kind, kind_of
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.series import ratio
from stallscope.timeline.costs.booking import ByPhase, with_loss, with_outside_loss
from stallscope.timeline.costs.trials import FieldCost
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.steps.probed import ProbedSteps

_BUSIER = 1.2


def field_state(cost: FieldCost) -> State:
    if cost.fields == (ADAPTER,):
        return State.SLOW_BACKEND
    constrained = all(Kind.GRAMMAR in map(kind_of, group) for group in group_fields(cost.fields))
    return State.GRAMMAR if constrained else State.HEAVY_SAMPLING


def with_fields(
    timeline: RequestTimeline, cost: FieldCost, probed: ProbedSteps | None
) -> RequestTimeline:
    """The client timed the rounds, so part of their difference may lie outside the engine."""
    state = field_state(cost)
    before_s = timeline.lost_s(state).sum()
    timeline = with_outside_loss(timeline, state, [State.DELIVERY], (1.0, 1.0))
    if probed:
        spans = cost.spans(0), cost.spans(1)
        with_s, without_s = (
            probed.frontend.stuck_s(one.start_s, one.end_s).mean() for one in spans
        )
        # A backlog of tokens forms only near saturation, so a little less work ends it.
        share = 2 * (float(ratio(with_s - without_s, with_s)))
        shares = share, float(with_s > _BUSIER * without_s)
        timeline = with_outside_loss(timeline, state, [State.FRONTEND, State.GC], shares)
    outside_s = timeline.lost_s(state).sum() - before_s
    step_s, bare_step_s = cost.mean("step_s")
    decode_s = timeline.spent_s(State.DECODE).sum()
    decode = (
        1 - ratio(bare_step_s, step_s) * ratio(decode_s + outside_s, decode_s) if step_s else 0.0
    )

    # Rounds may have had shorter prompts. The cost lies between a fixed one and a proportional one.
    prefill_s, bare_s = (seconds / cost.rounds[0][0].streams for seconds in cost.mean("prefill_s"))
    tokens, bare_tokens = cost.mean("prompt_tokens")
    own_s = float(timeline.prefill_s.mean())
    own_tokens = prompt_sizes(timeline.requests).mean() - (tokens - bare_tokens)
    likely = 1 - ratio(bare_s * ratio(own_tokens, bare_tokens), own_s)
    proportional = 1 - ratio(bare_s, prefill_s)
    prefill = min(max(likely, ratio(prefill_s - bare_s, own_s)), proportional)
    on_host = state is not State.SLOW_BACKEND and not timeline.on_cpu
    shares = ByPhase(float(decode), float(prefill))
    return with_loss(timeline, state, shares, on_host=on_host and _is_host_bound(timeline))


def _is_host_bound(timeline: RequestTimeline) -> bool:
    decode_s = timeline.seconds[State.DECODE]
    return bool(np.sum(timeline.host_work_share * decode_s) > decode_s.sum() / 2)
