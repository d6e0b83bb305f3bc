"""Books the Python code that sampled stacks show to be needless, or far too slow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stallscope.engines.option_kinds import Kind, is_native
from stallscope.engines.stages import MODEL, Stage
from stallscope.floors.calibration import reference_for
from stallscope.run.reader import Run
from stallscope.signals.series import Intervals, Total, ratio
from stallscope.timeline.costs.booking import (
    ByPhase,
    stalls_as_work,
    with_loss,
    with_outside_loss,
    work_s,
)
from stallscope.timeline.costs.code import CodeTime, Samples
from stallscope.timeline.costs.phases import PhaseCost, Shape, decode_steps
from stallscope.timeline.costs.suspects import changed_of_kind
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

# A healthy step has none of these.
_NEEDLESS = {
    Stage.FOREIGN: State.HOST_CODE,
    Stage.DEBUGGING: State.DEBUGGING,
    Stage.GRAMMAR: State.GRAMMAR,
    Stage.KV_TRANSFER: State.KV_TRANSFER,
    Stage.MEDIA: State.MEDIA,
}
# A request's fields act in these, so a trial of them has timed these already.
OF_FIELDS = (Stage.GRAMMAR, Stage.SAMPLING, Stage.OUTPUTS, Stage.INPUTS)
# Of the steps on a CPU: what a stage outside the model usually takes, and what is too much.
_USUAL_STAGE_SHARE, _SLOW_STAGE_SHARE = 0.03, 0.15
_LEAST_SHARE = 0.02
# Outside the model, a prefill takes a GPU's host up to this many times what a decode step does.
_PREFILL_HOST = 4
# Launches are timed. Samples only show that it was not other code around them.
_SAMPLING_ERROR = 1.5
# Errors, as shares: of a measured host's expectation, and of samples, which miss short calls since
# the sampler gets the GIL at the next call that releases it.
_HOST_ERROR, _SAMPLING_BIAS = 0.15, 0.05
_MOST_ERRORS = 2.5


@dataclass(frozen=True)
class CodeCost:
    """`share` is of the steps, or for the API server of the requests' way into the engine."""

    state: State
    code: CodeTime
    share: float
    in_frontend: bool = False


def engine_code(timeline: RequestTimeline, samples: Samples | None) -> list[CodeTime]:
    """By decode, prefill, I/O, and the time in which the engine slept for no known reason."""
    if not samples:
        return []
    seconds = timeline.seconds
    asleep_s = seconds[State.STORAGE] + seconds[State.PAGING], seconds[State.UNEXPLAINED]
    # While a GPU is the slower one, its host waits or spins, in whatever call it has got to.
    exposed = timeline.host_work_share
    counts = exposed > _LEAST_SHARE if isinstance(exposed, np.ndarray) else True
    working_s = (s * counts for s in work_s(timeline))
    measures = [Total.of_slices(timeline.edges, s) for s in (*working_s, *asleep_s)]
    found = samples.by_term(samples.in_engine & ~samples.in_pool, *measures)
    # The samples may end before a long load does.
    working = Total.of_slices(timeline.edges, timeline.busy_s)
    seen = float(ratio(working.at(samples.end_s.max()), working.values[-1])) or 1.0
    return [replace(one, seconds=tuple(s / seen for s in one.seconds)) for one in found]


def _in_io_s(timeline: RequestTimeline) -> float:
    return float((timeline.seconds[State.STORAGE] + timeline.seconds[State.PAGING]).sum())


def with_sleep_as_work(timeline: RequestTimeline, samples: Samples | None) -> RequestTimeline:
    """Code that sleeps in a step has been booked as a stall without a reason."""
    code = (one for one in engine_code(timeline, samples) if one.stage in _NEEDLESS)
    asleep_s = sum(sum(one.seconds) for one in code) - _in_io_s(timeline)
    if asleep_s < _LEAST_SHARE * timeline.busy_s.sum():
        return timeline
    return stalls_as_work(
        timeline, float(ratio(asleep_s, timeline.seconds[State.UNEXPLAINED].sum()))
    )


def with_step_time(
    code: Sequence[CodeTime], timeline: RequestTimeline, samples: Samples, decode: PhaseCost
) -> list[CodeTime]:
    """A step's excess is a second measure of the foreign code that holds it up.

    A short load has few samples, so the two are weighted by their errors.
    """
    foreign = [one for one in code if one.stage is Stage.FOREIGN]
    if not (foreign and decode.expected and decode.on_device is False):
        return list(code)
    decode_s, first = work_s(timeline)[0], foreign[0]
    whole_s, decoding = float(decode_s.sum()), Total.of_slices(timeline.edges, decode_s)
    count = int(np.count_nonzero(samples.where(samples.in_engine & ~samples.in_pool).of(decoding)))
    sampled = float(ratio(sum(one.seconds[0] for one in code if one.stage in _NEEDLESS), whole_s))
    variance = max(sampled * (1 - sampled), 0.0) / max(count, 1) + _SAMPLING_BIAS**2
    if first.seconds[0] < _MOST_ERRORS * (error := math.sqrt(variance)) * whole_s:
        return list(code)
    weight = variance / (variance + (_HOST_ERROR * (1 - decode.excess_share)) ** 2)
    more = weight * min(max(decode.excess_share - sampled, -error), _MOST_ERRORS * error)
    seconds = first.seconds[0] + more * whole_s, *first.seconds[1:]
    return [replace(one, seconds=seconds) if one is first else one for one in code]


def with_code(
    run: Run,
    timeline: RequestTimeline,
    first: RequestTimeline,
    code: Sequence[CodeTime],
    shape: Shape,
    *,
    tried: bool,
) -> tuple[RequestTimeline, list[CodeCost]]:
    """Its waits for storage stay what they are."""
    costs, whole_s, in_io_s = [], float(np.sum(work_s(first))), _in_io_s(first)
    for one, state, needless_s in _needless(run, first, code, shape, tried):
        of_io_s = min(in_io_s, needless_s)
        in_io_s, lost_s = in_io_s - of_io_s, needless_s - of_io_s
        if lost_s < _LEAST_SHARE * whole_s:
            continue
        before_s = timeline.seconds[state].sum()
        phases_s = lost_s * ratio(one.seconds[:2], sum(one.seconds[:2]))
        shares = ByPhase(*ratio(phases_s, np.sum(work_s(timeline), axis=1)).tolist())
        timeline = with_loss(timeline, state, shares, on_host=True)
        booked = float(ratio(timeline.seconds[state].sum() - before_s, whole_s))
        costs += [CodeCost(state, one, booked)] * (booked >= _LEAST_SHARE)
    return timeline, costs


def _needless(
    run: Run, timeline: RequestTimeline, code: Sequence[CodeTime], shape: Shape, tried: bool
) -> Iterator[tuple[CodeTime, State, float]]:
    usual_s, slow_s = np.sum(work_s(timeline)) * np.array([_USUAL_STAGE_SHARE, _SLOW_STAGE_SHARE])
    reference = reference_for(run.manifest.server.engine, None, on_gpu=True)
    if timeline.on_gpu and reference:
        # One stage alone takes longer than all of the host's work should.
        steps, sequences = decode_steps(timeline)
        decode = reference.decode.on_host(reference.slowness_of(run.manifest.hardware) or 1.0)
        slow_s = steps * (decode.host_ms + decode.sequence_ms * sequences) / 1000
        slow_s += shape.prefill_steps * _PREFILL_HOST * decode.host_ms / 1000
        usual_s = slow_s / 2
    # Without the device's own times, a host that works beside it would count as holding it up.
    if timeline.on_gpu and not isinstance(timeline.host_work_share, np.ndarray):
        return
    # Other requests' sampling has a state of its own already.
    beside_heavy = timeline.busy_share(State.HEAVY_SAMPLING) >= _LEAST_SHARE
    debugging = (one for one in changed_of_kind(run, Kind.DEBUG) if is_native(one.name))
    slow_code = State.DEBUGGING if any(debugging) else State.HOST_CODE
    for one in code:
        if (tried or beside_heavy) and one.stage in OF_FIELDS:
            continue
        if state := _NEEDLESS.get(one.stage):
            yield one, state, sum(one.seconds[:3])
        elif one.stage is Stage.LAUNCHING:
            yield one, slow_code, min(one.seconds[0] * _SAMPLING_ERROR, shape.slow_launches_s)
        elif one.stage not in (*MODEL, Stage.WAITING) and sum(one.seconds[:2]) > slow_s:
            state = State.HEAVY_SAMPLING if one.stage is Stage.SAMPLING else slow_code
            yield one, state, sum(one.seconds[:2]) - usual_s


def with_frontend_code(
    timeline: RequestTimeline, samples: Samples
) -> tuple[RequestTimeline, list[CodeCost]]:
    """Foreign code that blocks the event loop stays with the front end, whose finding names it."""
    inbound = Intervals(timeline.requests.sent_s, timeline.admission.arrived_s).covered()
    costs, left = [], 1.0
    for one in samples.by_term(~samples.in_engine, inbound):
        share = min(float(ratio(one.seconds[0], inbound.values[-1])), left)
        if (state := _NEEDLESS.get(one.stage)) and state is not State.HOST_CODE and share >= 0.2:
            sources = State.TRANSIT, State.FRONTEND
            timeline = with_outside_loss(timeline, state, sources, (share / left, 0.0))
            costs.append(CodeCost(state, one, share, in_frontend=True))
            left -= share
    return timeline, costs
