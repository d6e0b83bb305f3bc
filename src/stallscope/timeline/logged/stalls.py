"""Reports in which output fell: for preemptions, for a prefill, or to nothing."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.served import Deployment
from stallscope.signals.series import Flags, Floats
from stallscope.timeline.assumptions import LONGEST_STEP_S, USUAL_STEP_S, Assumption
from stallscope.timeline.budget import Phase
from stallscope.timeline.logged.expectation import Expected, by_reference
from stallscope.timeline.logged.ledger import Ledger
from stallscope.timeline.logged.work import Work, before, runs_of
from stallscope.timeline.preemption import KV_FULL
from stallscope.timeline.state import State

_THRASHING, _INTERFERING = 2.0, 3.0
_NEARLY_FULL, _FREED = 0.8, 0.02
# Prompts that can hold the other streams up: their tokens, and those for each one of output.
_LONG_PROMPTS, _MOSTLY_PROMPTS = 2048, 10


@dataclass(frozen=True)
class Stalls:
    """`preempted` has the count of each row, as logged or as the gauges show it."""

    preempted: Floats
    full: Flags
    thrashing: Flags
    prefilling: Flags
    # What a token took where the engine only decoded.
    better_s: Floats
    assumed: tuple[Assumption, ...] = ()


def book_stalls(
    work: Work, ledger: Ledger, deployment: Deployment, expected: Expected | None
) -> Stalls:
    own = work.columns
    running, waiting, kv = own["running"], own["waiting"], own["kv_usage"]
    follows = own["follows"] > 0
    highest = np.maximum(kv, np.where(follows, before(kv), 0))
    # Most releases log no preemption. It shows as a request that leaves the batch for the queue,
    # or as cache that is freed though no request ended or began.
    moved = (running < before(running)) & (waiting > before(waiting))
    freed = (running >= before(running)) & (kv <= before(kv) - _FREED) & (work.prompts == 0)
    shown = (moved & (highest >= _NEARLY_FULL)) | (freed & (highest >= KV_FULL))
    preempted = np.maximum(own["preemptions"], follows & shown)
    full = (highest >= KV_FULL) | (preempted > 0)
    thrashing = np.zeros_like(full)
    for run in runs_of(full | (waiting > 0)):
        thrashing[run] = preempted[run].any()
    better_s = by_reference(work, work, work.plain, 1 / 16, with_prompts=False)
    usual_s, assumed = _without_preemptions(work, deployment, expected, preempted)
    thrashing &= work.busy & (work.token_s >= _THRASHING * np.minimum(better_s, usual_s))
    if not (usual_s < better_s)[thrashing].any():
        assumed = ()
    better_s = np.where(thrashing, np.minimum(better_s, usual_s), better_s)
    at_most_s = (
        better_s if deployment.platform == "cpu" else np.minimum(better_s, LONGEST_STEP_S.value)
    )
    prefilling = _held_by_prompts(work, work.token_s >= _INTERFERING * at_most_s) & ~thrashing
    better_s = np.where(prefilling, at_most_s, better_s)
    halved = work.busy & (work.token_s >= _THRASHING * better_s)
    thrashing |= (
        halved & full & (waiting > 0) & (work.prompts == 0) & ~prefilling & (work.tokens > 0)
    )
    slow = thrashing | prefilling
    lost_s = (
        slow * work.running_s * (1 - np.where(slow, better_s, 0) / np.maximum(work.token_s, 1e-9))
    )
    ledger.book(Phase.RUNNING, State.RECOMPUTING, lost_s * thrashing)
    # One of the running requests is the one in prefill.
    ledger.book_with_queue(
        Phase.RUNNING, State.LONG_PREFILL, lost_s * prefilling * (1 - 1 / work.batch)
    )
    stuck = work.busy & ~slow & (work.tokens + work.prompts == 0) & (kv == before(kv))
    for run in runs_of(stuck):
        stuck[run] = run.stop - run.start >= 2
    ledger.book_with_queue(Phase.RUNNING, State.UNEXPLAINED, work.running_s * stuck)
    return Stalls(preempted, full, thrashing, prefilling, better_s, assumed)


def _without_preemptions(
    work: Work, deployment: Deployment, expected: Expected | None, preempted: Floats
) -> tuple[Floats, tuple[Assumption, ...]]:
    """For an excerpt that has no better time. A setting that slows every step goes first."""
    never = np.full(len(preempted), np.inf)
    if not expected or deployment.slow_kernels or deployment.host_share or preempted.sum() < 2:
        return never, ()
    if expected.bytes_per_s:
        return expected.usual_s, expected.assumed
    return np.where(work.prompts > 0, expected.usual_s, USUAL_STEP_S.value), (USUAL_STEP_S,)


def _held_by_prompts(work: Work, slow: Flags) -> Flags:
    """A long prompt may be counted only in the report after those that it slowed."""
    slow = slow & work.busy & (work.batch >= 2)
    for run in runs_of(slow):
        prompts = work.prompts[run.start : run.stop + 1].sum()
        slow[run] = prompts >= max(
            _LONG_PROMPTS * work.weight, _MOSTLY_PROMPTS * work.tokens[run].sum()
        )
    return slow
