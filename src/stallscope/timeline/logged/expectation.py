"""What a token should take: by the model and the device, or by the engine's own better times."""

from dataclasses import dataclass

import numpy as np

from stallscope.floors.bandwidths import bandwidth_of
from stallscope.floors.devices import least_bandwidth_with
from stallscope.run.served import Deployment
from stallscope.signals.series import Flags, Floats
from stallscope.timeline.assumptions import (
    BANDWIDTH_REACHED,
    BATCH_COST_ON_CPU,
    BATCH_COST_ON_GPU,
    BATCH_PRIOR_ON_GPU,
    FREE_TOKENS_ON_GPU,
    KV_TOKEN_KB,
    LONGEST_STEP_S,
    SLOWEST_CPU_GBS,
    SLOWEST_GPU_GBS,
    SLOWEST_IGPU_GBS,
    STEP_OVERHEAD_MS,
    Assumption,
)
from stallscope.timeline.logged.work import Kind, Work

_GB = 1e9
# Attention, the embedding and shared experts are read for every token.
_DENSE_PART = 0.15
# The all-reduces of a step, over PCIe, in fixed costs of a step.
_COLLECTIVES = 2
_SEQUENCE_S, _CPU_STEP_S = 1.5e-4, 0.02
# Attention reads the cache at half the speed of the weights.
_KV_READINGS = 2
_MOST_REFERENCES, _FEW_TOKENS = 128, 4096


@dataclass(frozen=True)
class Expected:
    """A healthy engine takes from `quick_s` to `usual_s`, and none takes under `floor_s`.

    `bytes_per_s` is the bandwidth of a `device` that is known, and else the least that it may be.
    """

    usual_s: Floats
    assumed: tuple[Assumption, ...]
    bytes_per_s: float = 0
    device: str | None = None
    quick_s: Floats | None = None
    floor_s: float = 0


def expect(work: Work, deployment: Deployment) -> Expected | None:
    load = work.batch - 1 + work.step_prompts / 2
    if deployment.platform == "cpu":
        return _on_cpu(work, deployment, load)
    if not deployment.platform and work.kind is not Kind.REPORTS:
        return None
    longest_s = LONGEST_STEP_S.value * (1 + load / FREE_TOKENS_ON_GPU.value)
    if not (deployment.platform and (weight_bytes := deployment.weight_bytes)):
        return Expected(longest_s, (LONGEST_STEP_S,))
    device, least, most, assumed = _bandwidth(deployment, work.kind)
    reached, fixed_s = BANDWIDTH_REACHED.value, STEP_OVERHEAD_MS.value / 1000
    fewest, every = _shares_read(deployment, work.batch + work.step_prompts)
    ranks, cache_bytes = deployment.tensor_parallel, _cache_bytes(work, deployment)
    read = weight_bytes * every * (1 + BATCH_COST_ON_GPU.value * load)
    guessed = work.held * KV_TOKEN_KB.value * 1000 / ranks
    read += guessed if cache_bytes is None else _KV_READINGS * cache_bytes
    usual_s = read / (reached * least) + _SEQUENCE_S * work.batch
    usual_s += fixed_s * (1 + _COLLECTIVES * (ranks > 1))
    assumed = (*assumed, BANDWIDTH_REACHED, STEP_OVERHEAD_MS)
    if not (device and fewest) or deployment.weights_estimated:
        return Expected(np.minimum(usual_s, longest_s), assumed, least, device)
    quick = weight_bytes * fewest * (1 + BATCH_PRIOR_ON_GPU.value * load)
    quick_s = (quick + (0 if cache_bytes is None else cache_bytes)) / (reached * most) + fixed_s / 2
    return Expected(usual_s, assumed, least, device, quick_s, weight_bytes * fewest / most)


def _on_cpu(work: Work, deployment: Deployment, load: Floats) -> Expected | None:
    if not (weight_bytes := deployment.weight_bytes):
        return None
    bytes_per_s = SLOWEST_CPU_GBS.value * _GB
    read = weight_bytes * (1 + BATCH_COST_ON_CPU.value * load)
    read += _KV_READINGS * work.held * KV_TOKEN_KB.value * 1000 * (work.kind is Kind.REQUESTS)
    return Expected(read / bytes_per_s + _CPU_STEP_S, (SLOWEST_CPU_GBS,), bytes_per_s)


def bandwidth_named(deployment: Deployment) -> tuple[float, float] | None:
    """The least and the most, if each of its devices is known."""
    if given := deployment.device_bytes_per_s:
        return given, given
    known = list(filter(None, map(bandwidth_of, deployment.devices)))
    if not known or len(known) < len(deployment.devices):
        return None
    return min(low for low, _ in known), max(high for _, high in known)


def _bandwidth(
    deployment: Deployment, kind: Kind
) -> tuple[str | None, float, float, tuple[Assumption, ...]]:
    """Engines that log each request also run on integrated GPUs."""
    if known := bandwidth_named(deployment):
        return " and ".join(deployment.devices) or "the device", *known, ()
    if by_size := least_bandwidth_with(deployment.device_memory_bytes or 0):
        return None, by_size, 0, ()
    slowest = SLOWEST_IGPU_GBS if kind is Kind.REQUESTS else SLOWEST_GPU_GBS
    return None, slowest.value * _GB, 0, (slowest,)


def _shares_read(deployment: Deployment, tokens: Floats) -> tuple[float, Floats]:
    """Of the weights, in a step: the least, which is 0 if it is not known, and the most."""
    if deployment.has_experts and (active := deployment.active_share):
        return active, np.minimum(1 - (1 - active) ** tokens + _DENSE_PART, 1)
    return float(deployment.has_experts is False), np.ones_like(tokens)


def _cache_bytes(work: Work, deployment: Deployment) -> Floats | None:
    tokens = deployment.kv_tokens or deployment.context_tokens
    return work.held * deployment.kv_bytes / tokens if deployment.kv_bytes and tokens else None


def by_reference(
    work: Work, reference: Work, rows: Flags, quantile: float, *, with_prompts: bool
) -> Floats:
    """What each row would take at the pace of the reference's `rows`, or infinity without two.

    A step is taken to grow in proportion to its tokens or its context, which none exceeds.
    """
    chosen = np.flatnonzero(rows)
    if len(chosen := chosen[:: len(chosen) // _MOST_REFERENCES + 1]) < 2:
        return np.full(len(work.seconds), np.inf)
    ours, theirs = (one.batch + one.step_prompts * with_prompts for one in (work, reference))
    contexts = (work.held + _FEW_TOKENS)[:, None] / (reference.held[chosen] + _FEW_TOKENS)
    growth = np.maximum(np.maximum(ours[:, None] / theirs[chosen], contexts), 1)
    times_s = np.sort(growth * reference.most_token_s[chosen], axis=1)
    return np.asarray(times_s[:, max(int(quantile * len(chosen)), 1)])
