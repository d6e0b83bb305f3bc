"""Books what makes every step of a load slow, the best evidence first: trials of the requests'
fields, then sampled stacks, and then what is left beyond the expectation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stallscope.run.reader import Run
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.timeline.assumptions import GRAPH_LAUNCH_US, LIKE_REFERENCE
from stallscope.timeline.costs import code_losses, trials
from stallscope.timeline.costs.booking import with_loss
from stallscope.timeline.costs.code import Samples, read_samples
from stallscope.timeline.costs.code_losses import CodeCost
from stallscope.timeline.costs.excess import Excess, Seen, find_excess
from stallscope.timeline.costs.expected import Expectation, find_expectation, usual_step
from stallscope.timeline.costs.fields import field_state, with_fields
from stallscope.timeline.costs.phases import PhaseCost, Shape, cost_phases, decode_steps
from stallscope.timeline.costs.template import with_template
from stallscope.timeline.costs.trials import FieldCost
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.steps.device import SLOW_LAUNCH_S
from stallscope.timeline.steps.probed import ProbedSteps
from stallscope.timeline.waste.prefix_misses import PrefixReuse


@dataclass(frozen=True)
class Account:
    """`phases` are the decode step and the prefill as they ran, and `left` without the losses that
    trials and stacks timed. `expectation` may be the reason why there is none. `before` is the
    timeline before any of this was booked.
    """

    expectation: Expectation | str
    phases: tuple[PhaseCost, PhaseCost]
    left: tuple[PhaseCost, PhaseCost]
    fields: FieldCost | None
    code: Sequence[CodeCost]
    template_tokens: float
    excess: Excess | None
    samples: Samples | None
    before: RequestTimeline

    @property
    def field_state(self) -> State | None:
        return field_state(self.fields) if self.fields and self.fields.is_costly else None


def account_for_steps(
    run: Run,
    timeline: RequestTimeline,
    sent: Requests,
    probed: ProbedSteps | None,
    reuse: PrefixReuse | None,
) -> tuple[RequestTimeline, Account]:
    requests, found = timeline.requests, find_expectation(run, timeline)
    expectation = None if isinstance(found, str) else found
    rounds, samples = trials.read_rounds(run, sent), read_samples(run)
    timeline = first = code_losses.with_sleep_as_work(timeline, samples)
    shape = _shape(run, first, probed, reuse, rounds)
    fields, code = trials.cost_fields(rounds, requests), code_losses.engine_code(first, samples)
    if samples and expectation and expectation.host_slowness:
        decode = cost_phases(first, first, expectation, shape, code)[0]
        code = code_losses.with_step_time(code, first, samples, decode)
    if costly := fields if fields and fields.is_costly else None:
        timeline = with_fields(timeline, costly, probed)
    timeline, costs = code_losses.with_code(run, timeline, first, code, shape, tried=bool(costly))
    if samples and probed:
        timeline, in_frontend = code_losses.with_frontend_code(timeline, samples)
        costs += in_frontend

    booked = {one.code.term for one in costs}.union(code_losses.OF_FIELDS if costly else ())
    rest = [one for one in code if one.term not in booked]
    left, excess = cost_phases(timeline, first, expectation, shape, rest), None
    if expectation:
        seen = Seen(left, rest, shape.kernels, fields, is_probed=probed is not None)
        excess = find_excess(run, timeline, expectation, seen)
    if excess:
        timeline = with_loss(
            timeline, excess.state, excess.shares, on_host=excess.on_host, assumed=LIKE_REFERENCE
        )
    template = trials.template_tokens(rounds, requests, has_media=shape.has_media)
    # Without a round for it, tools among the fields would pass for the template.
    if rounds or not any(spec.sampling for spec in run.manifest.workload.classes):
        timeline = with_template(timeline, template, shape.computed, expectation, shape.step)
    phases = cost_phases(first, first, expectation, shape, code)
    longest = float(template.max())
    return timeline, Account(found, phases, left, fields, costs, longest, excess, samples, first)


def _shape(
    run: Run,
    timeline: RequestTimeline,
    probed: ProbedSteps | None,
    reuse: PrefixReuse | None,
    rounds: Sequence[trials.Round],
) -> Shape:
    requests, step = timeline.requests, usual_step(run, timeline, decode_steps(timeline)[1])
    cached = reuse.cached if reuse else np.nan_to_num(requests.cached_tokens)
    return Shape(
        step,
        computed=prompt_sizes(requests) - cached,
        has_media=_may_hold_media(run),
        has_drafts=run.manifest.server.speculates,
        kernels=probed.slowdown.kernels if probed else None,
        short_step_s=trials.short_step_s(rounds, step.sequences),
        prefill_steps=int((probed.during & (probed.batches.our_tokens > 0)).sum()) if probed else 0,
        host_s=_host_s(probed) if probed and probed.device else None,
        slow_launches_s=_slow_launches_s(probed) if probed else 0.0,
    )


def _host_s(probed: ProbedSteps) -> float | None:
    each_s = probed.losses.host_s[probed.during & probed.batches.decoding]
    return float(each_s.mean()) if len(each_s) else None


def _slow_launches_s(probed: ProbedSteps) -> float:
    if not (launches := probed.steps.launches):
        return 0.0
    took_s = launches.host.launched_s - launches.host.forward_s
    slow = probed.during & launches.full_graph & (took_s > SLOW_LAUNCH_S)
    return float((took_s - GRAPH_LAUNCH_US.value / 1e6)[slow].sum())


def _may_hold_media(run: Run) -> bool:
    """An encoder's work would count as prefill, and the model's shape leaves it out."""
    model, classes = run.manifest.model, run.manifest.workload.classes
    stated = [spec.dataset.has_media for spec in classes if spec.dataset]
    stated += [spec.images > 0 for spec in classes]
    return any(stated) or bool(None in stated and model and model.skipped_parameters)
