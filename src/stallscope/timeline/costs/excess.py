"""What is left of the steps beyond what they should take, once every timed loss is out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stallscope.engines.option_kinds import Kind
from stallscope.engines.stages import Stage
from stallscope.run.reader import Run
from stallscope.signals.gpus import mean_counter
from stallscope.timeline.costs.booking import ByPhase, work_s
from stallscope.timeline.costs.code import CodeTime
from stallscope.timeline.costs.expected import Expectation
from stallscope.timeline.costs.phases import PhaseCost, decode_steps
from stallscope.timeline.costs.suspects import SPINNING, Suspect, Symptoms, likeliest, rank_suspects
from stallscope.timeline.costs.trials import FieldCost
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import HOST_LOSSES, State
from stallscope.timeline.steps.kernels import DecodeKernels

# Times what is expected. A healthy server on a shared machine was seen up to the first.
_SLOW_WITH_SUSPECT, _SLOW_ALONE, _SLOW_BESIDE = 1.55, 1.9, 1.15
# Those limits are wider for the host of a GPU, whose speed may change; for another engine or
# CPU than the reference's; and where other losses leave cold caches or an unknown batch.
_FOR_HOST, _FOR_OTHER_REFERENCE, _FOR_DISTURBED = 1.3, 1.5, 1.6
_DISTURBED_SHARE = 0.1
_LINK_BYTES_PER_S = 4e9
_HOT_SHARE = 0.1
IN_STACKS = (Kind.DEBUG, Kind.GRAMMAR, Kind.KV_TRANSFER, Kind.SAMPLING)

STATES = {
    Kind.DEBUG: State.DEBUGGING,
    Kind.KV_TRANSFER: State.KV_TRANSFER,
    Kind.OFFLOAD: State.HOST_WEIGHTS,
    Kind.GRAMMAR: State.GRAMMAR,
    Kind.CHUNKS: State.SMALL_CHUNKS,
    Kind.SAMPLING: State.HEAVY_SAMPLING,
    Kind.ATTENTION: State.SLOW_BACKEND,
    Kind.MATMUL: State.SLOW_BACKEND,
}


@dataclass(frozen=True)
class Seen:
    """`phases` and `code` are without what was booked already."""

    phases: tuple[PhaseCost, PhaseCost]
    code: Sequence[CodeTime]
    kernels: DecodeKernels | None
    fields: FieldCost | None
    is_probed: bool


@dataclass(frozen=True)
class Excess:
    """`shares` are of what was left of each phase. `term` holds most of it, if one is known to."""

    state: State
    shares: ByPhase
    decode: PhaseCost
    prefill: PhaseCost
    suspects: Sequence[Suspect]
    named: Sequence[Suspect]
    on_host: bool
    term: str | None
    kernel: str | None
    link_bytes_per_s: float | None


def find_excess(
    run: Run, timeline: RequestTimeline, expectation: Expectation, seen: Seen
) -> Excess | None:
    decode, prefill = seen.phases
    worst = max(seen.phases, key=lambda one: one.share * (1 - 1 / max(one.least_slowness, 1)))
    if not worst.expected or worst.least_slowness < _SLOW_WITH_SUSPECT:
        return None
    link = mean_counter(run, "pcie_received_bytes_per_s", *timeline.span_s) or 0.0
    symptoms = _symptoms(timeline, seen, worst, over_link=link >= _LINK_BYTES_PER_S)
    suspects = rank_suspects(run, expectation, symptoms)
    named = likeliest(suspects)
    is_pool = named == [SPINNING]
    states = (
        {State.OVERSUBSCRIBED}
        if is_pool
        else {STATES.get(one.kind, State.SLOW_STEPS) for one in named}
    )
    limit = _SLOW_WITH_SUSPECT if named else _SLOW_ALONE
    fits = expectation.reference.fits(run.manifest.server.engine, run.manifest.hardware.cpu_model)
    limit *= 1 if fits else _FOR_OTHER_REFERENCE
    # More of a loss that is certain needs no more room for doubt.
    debugs = states == {State.DEBUGGING} and expectation.host_slowness
    if not (is_pool or (debugs and timeline.busy_share(State.DEBUGGING) >= _DISTURBED_SHARE)):
        limit *= _FOR_HOST if worst.expected.is_host_bound and not worst.on_device else 1
        limit *= _FOR_DISTURBED if _is_disturbed(timeline, seen.fields) else 1
    # Without the probe, what other clients ask of the same steps is not known.
    shared = timeline.traffic.seen and not (timeline.traffic.alone or seen.is_probed)
    if worst.least_slowness < limit or (shared and not named and timeline.others_in_batch >= 0.5):
        return None
    term, kernel = worst.slowest_term(), None
    if seen.kernels and worst is decode and worst.on_device:
        names = seen.kernels.by_class().get(term or "")
        kernel = seen.kernels.longest(names) if names else None
    unnamed = State.SLOW_KERNEL if kernel else State.SLOW_STEPS
    state = states.pop() if len(states) == 1 else unnamed
    return Excess(
        state=state,
        shares=ByPhase(
            *(one.excess_share * (one.least_slowness >= _SLOW_BESIDE) for one in seen.phases)
        ),
        decode=decode,
        prefill=prefill,
        suspects=suspects,
        named=named,
        # Fewer steps spare both the host and the device.
        on_host=worst.on_device is False and state is not State.SMALL_CHUNKS,
        term=term,
        kernel=kernel,
        link_bytes_per_s=link if symptoms.over_link else None,
    )


def _symptoms(
    timeline: RequestTimeline, seen: Seen, worst: PhaseCost, *, over_link: bool
) -> Symptoms:
    (decode, prefill), code = seen.phases, seen.code
    least_s = _HOT_SHARE * sum(sum(one.seconds) for one in code)
    hot = [one for one in code if sum(one.seconds) >= least_s and one.stage is not Stage.WAITING]
    return Symptoms(
        decode=max(decode.slowness - 1, 0.0),
        prefill=max(prefill.slowness - 1, 0.0),
        prompt_tokens=float(np.nan_to_num(timeline.requests.prompt_tokens).mean()),
        sequences=decode_steps(timeline)[1],
        on_gpu=timeline.on_gpu,
        on_device=worst.on_device,
        attention=(worst if "attention" in worst.terms_s else decode).excess_in("attention"),
        over_link=over_link,
        cleared=IN_STACKS if code and not worst.on_device else (),
        hot=" ".join(one.function.lower() for one in hot if not worst.on_device),
        fields_tried=seen.fields is not None,
        oversubscribed=timeline.busy_share(State.OVERSUBSCRIBED) >= _DISTURBED_SHARE,
    )


def _is_disturbed(timeline: RequestTimeline, fields: FieldCost | None) -> bool:
    others = (State.OTHER_CLIENT_PREFILL, State.OTHER_CLIENT_DECODE, State.HEAVY_SAMPLING)
    losses = {*HOST_LOSSES, *others, State.GPU_SHARED, State.SPECULATING} - {State.OWN_THREADS}
    lost_s = sum(timeline.seconds[state].sum() for state in sorted(losses))
    costly = lost_s >= _DISTURBED_SHARE * np.sum(work_s(timeline)) or (fields and fields.is_costly)
    return bool(costly or timeline.others_in_batch >= 0.5)
