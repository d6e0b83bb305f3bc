"""The run's usual decode step and mean prefill, each split into its terms."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stallscope.engines.stages import MODEL, Stage
from stallscope.floors.cost import Step
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.costs.booking import work_s
from stallscope.timeline.costs.code import CodeTime
from stallscope.timeline.costs.expected import Expectation, Expected
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.steps.kernels import DecodeKernels

_LEAST_STEPS = 4
_STANDS_OUT = 1.5
# Below this, the difference between two rounds' steps is mostly the machine's drift.
_LEAST_CONTEXT_SHARE = 0.15


@dataclass(frozen=True)
class Shape:
    """The load's work: its usual `step`, and the tokens that each prefill `computed`.

    `short_step_s` is that step with next to no context, if a trial timed it. The probe counts
    the `prefill_steps`, times a GPU's host in the usual decode step, and adds up what the launches
    of full graphs took too long.
    """

    step: Step
    computed: Floats
    has_media: bool
    has_drafts: bool
    kernels: DecodeKernels | None
    short_step_s: float | None
    prefill_steps: int
    host_s: float | None
    slow_launches_s: float


@dataclass(frozen=True)
class PhaseCost:
    """A decode step, or one prompt's prefill, which took `share` of the engine's work.

    `terms_s` splits what was measured, as far as that is known.
    """

    seconds: float
    expected: Expected | None
    share: float
    device_s: float | None
    terms_s: dict[str, float]

    @property
    def slowness(self) -> float:
        return float(ratio(self.seconds, self.expected.seconds)) if self.expected else 0.0

    @property
    def least_slowness(self) -> float:
        """Beside the slowest healthy build."""
        return self.slowness / self.expected.allowance if self.expected else 0.0

    @property
    def excess_share(self) -> float:
        return 1 - 1 / max(self.slowness, 1)

    @property
    def on_device(self) -> bool | None:
        """Whether most of the excess is a GPU's. None unless one was timed."""
        if self.device_s is None or not self.expected:
            return None
        over_s = self.device_s - self.expected.terms.device
        return over_s > (self.seconds - self.expected.seconds) / 2

    def slowest_term(self) -> str | None:
        """One that holds most of the excess, while the others are much nearer to normal."""
        for term, own_s in self.terms_s.items():
            if self.expected and term != "step" and (self.excess_in(term) or 0) >= 0.5:
                usual_s = getattr(self.expected.terms, term, 0.0)
                rest = ratio(self.seconds - own_s, self.expected.seconds - usual_s)
                return term if own_s >= _STANDS_OUT * rest * usual_s else None
        return None

    def excess_in(self, term: str) -> float | None:
        """That term's share of the excess."""
        if not self.expected or term not in self.terms_s or self.slowness <= 1:
            return None
        over_s = self.terms_s[term] - getattr(self.expected.terms, term, 0.0)
        return over_s / (self.seconds - self.expected.seconds)


def decode_steps(timeline: RequestTimeline) -> tuple[float, float]:
    """How many there were, and their mean number of sequences."""
    steps, streams = timeline.progress.per_slice(timeline.edges)
    ours = float(ratio(streams @ steps, steps.sum()))
    return float(steps.sum()), max(ours + timeline.others_in_batch, 1.0)


def cost_phases(
    timeline: RequestTimeline,
    first: RequestTimeline,
    expectation: Expectation | None,
    shape: Shape,
    code: Sequence[CodeTime],
) -> tuple[PhaseCost, PhaseCost]:
    """`timeline` may have lost some of the work that it had at `first`."""
    (decode_s, prefill_s), (steps, _) = work_s(timeline), decode_steps(timeline)
    # On a GPU, a request's `prefill_s` leaves out the host's launching of a step without a graph.
    first_s = work_s(first)[1].sum()
    prompt_s = max(first.prefill_s.sum(), first_s) / len(shape.computed)
    each_s = ratio(decode_s.sum(), steps), prompt_s * ratio(prefill_s.sum(), first_s)
    timed = steps >= _LEAST_STEPS and not (timeline.step_cost.is_ceiling or shape.has_drafts)
    cached = float((prompt_sizes(timeline.requests) - shape.computed).mean())
    expected = (
        expectation.of_decode(shape.step, shape.host_s) if expectation and timed else None,
        expectation.of_prefill(shape.computed, cached, timeline.admission.slot_s)
        if expectation and not shape.has_media
        else None,
    )
    found = []
    for phase, own_s in enumerate((decode_s, prefill_s)):
        seconds, device_s = float(each_s[phase]), None
        if isinstance(timeline.host_work_share, np.ndarray):
            device_s = seconds * (1 - float(ratio(timeline.host_work_share @ own_s, own_s.sum())))
        by_code = _by_term(code, phase, on_gpu=device_s is not None)
        if device_s is not None:
            terms_s = _beside_gpu(seconds, device_s, by_code, None if phase else shape.kernels)
        elif by_code and not timeline.on_gpu:
            terms_s = _scaled(by_code, seconds, "step")
        else:
            terms_s = _by_context(seconds, None if phase else shape.short_step_s)
        share = float(ratio(own_s.sum(), decode_s.sum() + prefill_s.sum()))
        found.append(PhaseCost(seconds, expected[phase], share, device_s, terms_s))
    return found[0], found[1]


def _beside_gpu(
    seconds: float, device_s: float, by_code: dict[str, float], kernels: DecodeKernels | None
) -> dict[str, float]:
    """The device's time by class of kernel, and the time for which it waited by stage."""
    by_class = (
        {n: kernels.as_ran_s(own) for n, own in kernels.by_class().items()} if kernels else {}
    )
    terms_s = _scaled(by_class, device_s, "device")
    # The engine's ordinary work overlaps the device's, so what it waited for is foreign code first.
    own = {term: s for term, s in by_code.items() if term in tuple(Stage)}
    foreign = {term: s for term, s in by_code.items() if s and term not in own}
    share = float(ratio(sum(foreign.values()), sum(by_code.values())))
    foreign_s = min(share * seconds, seconds - device_s)
    waited_s = _scaled(own, seconds - device_s - foreign_s, "host")
    for term, host_s in (_scaled(foreign, foreign_s, "host") | waited_s).items():
        terms_s[term] = terms_s.get(term, 0.0) + host_s
    return terms_s


def _by_context(seconds: float, short_s: float | None) -> dict[str, float]:
    if not short_s:
        return {"step": seconds}
    attention_s = (seconds - short_s) * (short_s < (1 - _LEAST_CONTEXT_SHARE) * seconds)
    return {"step": seconds - attention_s, "attention": attention_s}


def _by_term(code: Sequence[CodeTime], phase: int, *, on_gpu: bool) -> dict[str, float]:
    """While a GPU waits, the model's Python only launches kernels, which is no class of them."""
    terms_s: dict[str, float] = defaultdict(float)
    for one in (one for one in code if one.stage is not Stage.WAITING):
        launches = on_gpu and one.stage in MODEL
        terms_s[Stage.LAUNCHING.value if launches else one.term] += one.seconds[phase]
    return terms_s


def _scaled(parts: dict[str, float], whole_s: float, otherwise: str) -> dict[str, float]:
    total = sum(parts.values())
    return (
        {n: whole_s * part / total for n, part in parts.items()} if total else {otherwise: whole_s}
    )
