"""Splits what the losses leave of each step into decode, prefill and heavy sampling."""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Flags, Floats, ratio
from stallscope.timeline.assumptions import SAMPLING_OPTIONS
from stallscope.timeline.state import State
from stallscope.timeline.stepcost import (
    BatchHints,
    Decoding,
    StepCost,
    cheapest_step_tokens,
    fit_step_cost,
)
from stallscope.timeline.steps.batches import Batches
from stallscope.timeline.steps.losses import Losses
from stallscope.timeline.steps.steps import Steps

_ENOUGH_PLAIN_STEPS = 20
_ENOUGH_PLAIN_S = 0.2
_LONG_SAMPLING_FACTOR = 3


@dataclass(frozen=True)
class Work:
    """Seconds in each step. PREFILL includes our long prompts.

    `our_prompts_s` is what our prompts add to a step that is launched anyway, for `floor_s`.
    """

    seconds: dict[State, Floats]
    cost: StepCost
    our_prompts_s: Floats
    floor_s: float
    # Whether steps without a heavy sequence were there to compare with.
    heavy_compared: bool


def split_work(
    steps: Steps, batches: Batches, losses: Losses, during: Flags, hints: BatchHints
) -> Work:
    """`during` marks the steps of the load."""
    net_s, decoding, with_heavy = losses.net_s, batches.decoding, batches.with_heavy
    plain = decoding & ~with_heavy
    enough = plain & during if _are_enough(plain & during, net_s) else plain
    if compared := _are_enough(enough, net_s) or not (decoding & with_heavy).any():
        cost = _fit(batches, net_s, enough, hints)
        # Heavy requests come with larger batches. Where those were never timed, as in a watch, only
        # what no batch can cost counts.
        guessed = cost.prior and not hints.short_prompts
        most = cost.with_slope(cost.slope_s + 2 * cost.slope_error_s) if guessed else cost
        heavy_s = _excess_s(
            net_s, most.work_s(decoding.astype(float), batches.streams), decoding & with_heavy
        )
    else:
        heavy_s = (
            np.minimum(_least_heavy_s(steps, batches, losses), net_s / 2) * decoding * with_heavy
        )
        cost = _fit(batches, net_s - heavy_s, decoding, hints)
    heavy_s += np.minimum(_long_sampling_s(steps), net_s) * ~decoding * with_heavy
    net_s = net_s - heavy_s

    usual_s = cost.work_s((batches.streams > 0).astype(float), batches.streams)
    stalled = decoding & Decoding(
        decoding.astype(float), batches.streams, net_s, 0 * net_s
    ).stalled(cost)
    unexplained_s = (net_s - np.maximum(usual_s, losses.device_s)).clip(min=0) * stalled
    prefilling = batches.prompt_tokens > 0
    decode_s = np.where(prefilling, np.minimum(net_s, usual_s), net_s - unexplained_s)
    prompts_s, ours = (net_s - decode_s) * prefilling, batches.our_tokens > 0
    our_share = ratio(batches.our_tokens, batches.prompt_tokens)
    # Our prefill alone would have made the step run without a full CUDA graph.
    ours_s = np.clip(losses.host_s - decode_s, prompts_s * our_share, prompts_s) * ours
    token_s = ratio(prompts_s - ours_s, batches.prompt_tokens - batches.our_tokens)
    seconds = {
        State.DECODE: decode_s * (batches.our_streams > 0),
        State.OTHER_CLIENT_DECODE: decode_s * (batches.our_streams == 0),
        State.PREFILL: ours_s,
        State.OTHER_CLIENT_PREFILL: token_s * batches.others_tokens,
        State.RECOMPUTING: token_s * batches.recomputed_tokens,
        State.HEAVY_SAMPLING: heavy_s + token_s * batches.heavy_tokens,
        State.UNEXPLAINED: unexplained_s,
    }
    if not steps.device:
        return Work(seconds, cost, ours_s, 0.0, compared)
    decoding_s = np.median(losses.device_s[decoding]) if decoding.any() else 0.0
    on_device_s = (losses.device_s - decoding_s * (batches.streams > 0)).clip(min=0) * our_share
    floor_s = float(np.median(np.minimum(losses.host_s, net_s)[ours])) if ours.any() else 0.0
    return Work(seconds, cost, np.minimum(on_device_s, ours_s), floor_s, compared)


def _are_enough(chosen: Flags, net_s: Floats) -> bool:
    return bool(chosen.sum() >= _ENOUGH_PLAIN_STEPS or net_s[chosen].sum() >= _ENOUGH_PLAIN_S)


def _fit(batches: Batches, net_s: Floats, chosen: Flags, hints: BatchHints) -> StepCost:
    if chosen.any():
        decoding = Decoding(chosen.astype(float), batches.streams, net_s, np.zeros_like(net_s))
        return fit_step_cost(decoding, ~chosen, hints)
    if not batches.streams.any():
        return StepCost(0.0, 1.0, 0.0, 0.0)
    # Every step had a prefill.
    batch = max(float(batches.streams[batches.streams > 0].mean()), 1.0)
    tokens = cheapest_step_tokens(on_cpu=not hints.on_accelerator).value + batch
    by_tokens_s = tokens * net_s.sum() / (batches.prompt_tokens + batches.streams).sum()
    return StepCost(min(float(by_tokens_s), float(net_s.mean())), batch, 0.0, 0.0, is_ceiling=True)


def _excess_s(net_s: Floats, usual_s: Floats, chosen: Flags) -> Floats:
    """Steps vary, so those above the usual count only as far as those below do not cancel them."""
    over_s = (net_s - usual_s) * chosen
    kept = ratio(max(over_s.sum(), 0.0), over_s.clip(min=0).sum())
    return np.asarray(over_s.clip(min=0) * kept)


def _sampling_s(steps: Steps) -> Floats:
    if not steps.launches:
        return np.zeros(len(steps))
    marks = filter(None, (steps.launches.host, steps.device))
    return np.asarray(np.max([mark.end_s - mark.launched_s for mark in marks], axis=0))


def _least_heavy_s(steps: Steps, batches: Batches, losses: Losses) -> Floats:
    """The scheduler's work for the further choices, and the sampler's for the options."""
    further = 1 - ratio(batches.streams, batches.decoding_sequences)
    return losses.between_s * further + _sampling_s(steps) * SAMPLING_OPTIONS.value


def _long_sampling_s(steps: Steps) -> Floats:
    """The logprobs of a prompt take the output layer through all of its tokens."""
    sampling_s = _sampling_s(steps)
    return (sampling_s - _LONG_SAMPLING_FACTOR * np.median(sampling_s)).clip(min=0)
