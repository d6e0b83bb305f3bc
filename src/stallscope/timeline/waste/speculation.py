"""What speculative decoding makes a token cost, against a plain step."""

from dataclasses import dataclass, replace

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.chunks import Gaps
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Intervals, ratio
from stallscope.timeline.assumptions import PLAIN_SAMPLING_MS, Assumption
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.stepcost import time_short_prompts
from stallscope.timeline.steps.probed import ProbedSteps

_SAME_STEP_S = 0.001
# A drafted token is made and checked, each for at most a plain step.
_MOST_STEPS_PER_DRAFT = 2
# An engine's speed drifts by this much between the load and the probes.
_DRIFT = 1.1


@dataclass(frozen=True)
class Drafts:
    drafted: float
    accepted: float


@dataclass(frozen=True)
class Speculation:
    """Each stream gets a token every `token_s`, and would without drafts every `plain_s`."""

    drafts: Drafts
    token_s: float
    plain_s: float | None
    lost_share: float
    assumed: Assumption | None = None


def count_drafts(requests: Requests, metrics: Metrics) -> Drafts | None:
    own = Drafts(
        float(np.nansum(requests.draft_tokens)), float(np.nansum(requests.accepted_tokens))
    )
    return own if own.drafted > 0 else _counted_drafts(metrics)


def _counted_drafts(metrics: Metrics) -> Drafts | None:
    drafted, accepted = map(metrics.gained, (Signal.DRAFT_TOKENS, Signal.ACCEPTED_TOKENS))
    return Drafts(drafted, accepted) if drafted > 0 else None


def by_step(gaps: Gaps) -> Gaps:
    """The tokens that one step accepted come in a row of chunks, which become one."""
    gaps = gaps.where(np.lexsort((gaps.end_s, gaps.request)))
    new_request = np.diff(gaps.request, prepend=-1) != 0
    opens = np.flatnonzero((gaps.length_s > _SAME_STEP_S) | new_request)
    if not len(opens):
        return gaps
    ends_s, tokens = np.maximum.reduceat(gaps.end_s, opens), np.add.reduceat(gaps.tokens, opens)
    return replace(gaps.where(opens), end_s=ends_s, tokens=tokens)


def _from_steps_s(probed: ProbedSteps) -> float | None:
    """On a GPU, the part of a step before its sampler and drafter start, with plain sampling."""
    steps, chosen = probed.steps, probed.during & probed.batches.decoding
    if not (probed.device and steps.launches and chosen.any()):
        return None
    host_s = steps.launches.host.launched_s - steps.start_s + steps.delivered_s - steps.done_s
    device_s = probed.device.inputs_s + probed.device.forward_s
    return float(
        max(np.median(host_s[chosen]), np.median(device_s[chosen])) + PLAIN_SAMPLING_MS.value / 1000
    )


def measure_speculation(
    timeline: RequestTimeline,
    sent: Requests,
    metrics: Metrics,
    output_layer_share: float | None,
    probed: ProbedSteps | None,
) -> Speculation | None:
    if not (drafts := count_drafts(timeline.requests, metrics)):
        return None
    requests, decode_s = timeline.requests, float(timeline.seconds[State.DECODE].sum())
    decoding = Intervals(timeline.times.first_s, timeline.times.left_s)
    streams = float(ratio(decoding.length_s.sum(), decoding.covered().values[-1]))
    steps = float(ratio(requests.later_tokens.sum(), streams))
    token_s = float(ratio(decode_s, steps))
    drafting_s = token_s * float(ratio(steps, steps - drafts.accepted / max(streams, 1)))
    stepped_s = _from_steps_s(probed) if probed else None
    plain_s = stepped_s or _from_prompts_s(sent, streams, output_layer_share, drafting_s)
    found = _compare(drafts, decode_s, steps, plain_s if timeline.traffic.alone else None)
    return replace(found, assumed=PLAIN_SAMPLING_MS) if stepped_s else found


def measure_speculation_in_steps(probed: ProbedSteps, metrics: Metrics) -> Speculation | None:
    """Each step gives each of its streams one token, and its share of the accepted drafts."""
    if not (drafts := _counted_drafts(metrics)):
        return None
    streams, decode_s = probed.batches.streams, float(probed.seconds[State.DECODE].sum())
    steps = np.count_nonzero(streams) * (1 + float(ratio(drafts.accepted, streams.sum())))
    found = _compare(drafts, decode_s, steps, _from_steps_s(probed))
    return replace(found, assumed=PLAIN_SAMPLING_MS)


def _compare(drafts: Drafts, decode_s: float, steps: float, plain_s: float | None) -> Speculation:
    """`steps` is how many plain steps would have made the same tokens."""
    token_s = float(ratio(decode_s, steps))
    if not plain_s:
        return Speculation(drafts, token_s, None, 0.0)
    lost_s = min(decode_s - plain_s * steps, _MOST_STEPS_PER_DRAFT * drafts.drafted * plain_s)
    share = float(ratio(lost_s, decode_s)) if token_s > _DRIFT * plain_s else 0.0
    return Speculation(drafts, token_s, plain_s, share)


def _from_prompts_s(
    sent: Requests, streams: float, output_layer_share: float | None, drafting_s: float
) -> float | None:
    """A prompt of a few tokens is never drafted for, so it shows a plain step.

    Whatever else is in its time only makes the loss seem smaller. On a GPU that is most of it, and
    a prompt that takes longer than a step with drafts, `drafting_s`, shows nothing.
    """
    if not (timed := time_short_prompts(sent)):
        return None
    if not timed.timed_by_server and timed.single_s > _DRIFT * drafting_s:
        return None
    slope_s = timed.per_token_s / (1 - (output_layer_share or 0.0))
    return timed.single_s + slope_s * max(streams - 1, 0)
