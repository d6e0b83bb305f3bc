"""Whether an engine's steps are slow, and which of the logged settings can be why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from stallscope.run.served import Deployment
from stallscope.signals.series import Flags, Floats, ratio
from stallscope.timeline.assumptions import (
    HOST_GBS,
    PROMPT_TOKEN_COST,
    THREAD_TURN_MS,
    USUAL_GPU_GBS,
    Assumption,
)
from stallscope.timeline.budget import Phase
from stallscope.timeline.logged.expectation import Expected, bandwidth_named, by_reference
from stallscope.timeline.logged.ledger import Ledger
from stallscope.timeline.logged.work import Kind, Work, runs_of
from stallscope.timeline.state import State

# So many times the expectation is slow: with a setting that can be why, and without one. Where
# the device is not known, the expectation is that of the slowest already.
_SUSPECT, _DECLARED = 1.5, 1.15
_ON_KNOWN_DEVICE, _ON_ANY_DEVICE = 2.5, 1.6
_BESIDE_PEERS, _BESIDE_ITSELF, _WITH_DRAFTS = 1.5, 3.0, 5.0
_NORMAL = 1.5
# A slow host adds this much to a step. Launching its kernels one by one adds no more than that.
_LEAST_EXCESS_S, _MOST_LAUNCH_S = 0.015, 0.12
_FEW_ACCEPTED, _FEW_LAYERS = 0.25, 0.05
# Whatever runs on the CPU, answers that come sooner than this are not held up by it.
_QUICK_TOKEN_S, _QUICK_REQUEST_S = 0.04, 5.0
# Of a prompt: its least tokens, and their least cost in decoded ones.
_SUSPECT_PREFILL, _ANY_PREFILL = (16, 0.5), (128, 1.0)
_FEW_STEP_TOKENS = 32


class Basis(Enum):
    DEVICE = auto()
    PEERS = auto()
    ITSELF = auto()
    LAYERS = auto()
    PREFILL = auto()
    THREADS = auto()


@dataclass(frozen=True)
class Slowness:
    """A token took `token_s`, which is `times` what the `basis` gives."""

    state: State
    basis: Basis
    times: float
    token_s: float = 0
    batch: float = 1
    assumed: tuple[Assumption, ...] = ()


@dataclass(frozen=True)
class Pace:
    """The medians of the rows that can be judged. `is_normal` only on a device that is known."""

    token_s: float
    batch: float
    is_normal: bool


@dataclass(frozen=True)
class SpeedCheck:
    """`rows` are those whose time no other cause has."""

    work: Work
    deployment: Deployment
    expected: Expected | None
    rows: Flags
    debugging: bool

    @property
    def judged(self) -> Flags:
        """Requests that ran alone say most. One report may be of a request's first moments."""
        work, rows = self.work, self.work.measured & self.rows
        if work.kind is Kind.REQUESTS and (rows & work.plain).any():
            return rows & work.plain
        return rows & (rows.sum() >= 2 or work.kind is not Kind.REPORTS)

    @property
    def pace(self) -> Pace | None:
        work, rows, expected = self.work, self.judged, self.expected
        if not rows.any():
            return None
        token_s, normal = float(np.median(work.most_token_s[rows])), False
        if expected and expected.quick_s is not None and self.deployment.accepted_share is None:
            times = work.most_token_s[rows] / expected.quick_s[rows]
            normal = bool(np.quantile(times, 0.9) <= _NORMAL and token_s >= 0.8 * expected.floor_s)
        return Pace(token_s, float(np.median(work.batch[rows])), normal)

    def book(self, ledger: Ledger, peers: Sequence[Work]) -> Slowness | None:
        return (
            self._beside_device(ledger)
            or self._by_layers(ledger)
            or self._of_prefills(ledger)
            or self._by_threads(ledger)
            or self._beside_peers(ledger, peers)
            or self._beside_itself(ledger)
        )

    def _suspect(self, token_s: float) -> tuple[State, float]:
        """With how slow the steps must be to name it."""
        own, named = self.deployment, bool(self.expected and self.expected.device)
        if own.host_share:
            return State.HOST_WEIGHTS, _SUSPECT
        if self.debugging:
            return State.DEBUGGING, _SUSPECT
        if self._has_too_many(own.prefill_threads if self.work.batch.mean() >= 2 else own.threads):
            return State.OVERSUBSCRIBED, _DECLARED
        if own.slow_kernels:
            return State.SLOW_BACKEND, _SUSPECT if named else _DECLARED
        if own.accepted_share is not None and own.accepted_share < _FEW_ACCEPTED:
            return State.SPECULATING, _SUSPECT
        if own.without_graphs and own.platform not in (None, "cpu") and token_s <= _MOST_LAUNCH_S:
            return State.LAUNCHING, _SUSPECT
        return State.SLOW_STEPS, _ON_KNOWN_DEVICE if named else _ON_ANY_DEVICE

    def _has_too_many(self, threads: int | None) -> bool:
        own = self.deployment
        return own.platform in (None, "cpu") and (threads or 0) > (own.cpus or np.inf)

    def _beside_device(self, ledger: Ledger) -> Slowness | None:
        if not (self.expected and (pace := self.pace)):
            return None
        (state, least), usual_s = self._suspect(pace.token_s), self.expected.usual_s
        if state is State.SLOW_STEPS:
            least = max(least, 1 + _LEAST_EXCESS_S / float(np.median(usual_s[self.judged])))
        return self._if_slow(ledger, state, usual_s, least, self.expected.assumed)

    def _beside_peers(self, ledger: Ledger, peers: Sequence[Work]) -> Slowness | None:
        work = self.work
        each_s = [by_reference(work, p, p.measured, 0.5, with_prompts=True) for p in peers]
        if not ((each_s := [s for s in each_s if np.isfinite(s).all()]) and (pace := self.pace)):
            return None
        usual_s = np.quantile(each_s, 0.5, axis=0, method="lower")
        found = self._if_slow(ledger, self._suspect(pace.token_s)[0], usual_s, _BESIDE_PEERS, ())
        return found and replace(found, basis=Basis.PEERS)

    def _if_slow(
        self,
        ledger: Ledger,
        state: State,
        usual_s: Floats,
        least: float,
        assumed: tuple[Assumption, ...],
    ) -> Slowness | None:
        """Even in its quicker rows. The rows that cannot be judged are taken to be like those."""
        work, rows = self.work, self.judged
        times = work.token_s / usual_s
        if np.quantile(times[rows], 0.25) < least:
            return None
        usual, token_s = float(np.median(times[rows])), float(np.median(work.token_s[rows]))
        decode_s = work.decode_s if work.decode_s.any() else work.tokens * token_s
        lost_s = np.where(
            rows,
            work.tokens * (work.token_s - usual_s),
            np.minimum(decode_s, work.running_s) * (1 - 1 / usual),
        )
        ledger.book_with_queue(ledger.decoding, state, lost_s)
        batch = float(np.median(work.batch[rows]))
        return Slowness(state, Basis.DEVICE, usual, token_s, batch, assumed)

    def _by_layers(self, ledger: Ledger) -> Slowness | None:
        """Where the log cannot show what a token should take, or times only whole requests."""
        work, own, pace = self.work, self.deployment, self.pace
        if own.host_share < _FEW_LAYERS or own.host_share_unsure:
            return None
        known = bandwidth_named(own)
        gpu = sum(known) / 2 if known else USUAL_GPU_GBS.value * 1e9
        times = 1 + own.host_share * max(gpu / (HOST_GBS.value * 1e9) - 1, 0)
        if pace:
            is_quick = pace.token_s < _QUICK_TOKEN_S or bool(known and own.weight_bytes)
        else:
            requests = len(work.seconds) * work.weight
            is_quick = bool(work.running_s.sum() < _QUICK_REQUEST_S * requests or work.tokens.any())
        if is_quick or times < _SUSPECT:
            return None
        lost_s = (work.decode_s if pace and work.decode_s.any() else work.running_s) * (
            1 - 1 / times
        )
        ledger.book_with_queue(ledger.decoding, State.HOST_WEIGHTS, lost_s)
        assumed = (HOST_GBS, *[USUAL_GPU_GBS] * (not known))
        return Slowness(
            State.HOST_WEIGHTS, Basis.LAYERS, times, pace.token_s if pace else 0, 1, assumed
        )

    def _of_prefills(self, ledger: Ledger) -> Slowness | None:
        """On any device, a batch of prompt tokens costs far less than decoding as many."""
        work, own = self.work, self.deployment
        if work.kind is not Kind.REQUESTS or own.accepted_share is not None or own.host_share:
            return None
        state, (tokens, least) = State.SLOW_STEPS, _ANY_PREFILL
        if self._has_too_many(own.prefill_threads):
            state, (tokens, least) = State.OVERSUBSCRIBED, _SUSPECT_PREFILL
        elif (own.step_tokens or np.inf) < _FEW_STEP_TOKENS:
            state, (tokens, least) = State.SMALL_CHUNKS, _SUSPECT_PREFILL
        prefilled = work.columns["prefilled_tokens"] * work.weight
        rows = work.measured & (prefilled >= tokens * work.weight)
        each_s = ratio(work.prefill_s, prefilled * work.batch)
        if not rows.any() or np.quantile(cost := ratio(each_s, work.token_s)[rows], 0.25) < least:
            return None
        times = float(np.median(cost)) / PROMPT_TOKEN_COST.value
        ledger.book_with_queue(Phase.PREFILL, state, work.prefill_s * (1 - 1 / times))
        token_s = float(np.median(each_s[rows]))
        return Slowness(state, Basis.PREFILL, times, token_s, 1, (PROMPT_TOKEN_COST,))

    def _by_threads(self, ledger: Ledger) -> Slowness | None:
        """No log says how fast its CPU is, but threads that share one take turns at each barrier.

        A step of several tokens has the threads of a prefill.
        """
        work, own = self.work, self.deployment
        if not (work.kind is Kind.REQUESTS and own.platform == "cpu" and own.cpus and own.threads):
            return None
        lone_s, batched_s = (
            THREAD_TURN_MS.value / 1000 * max(threads / own.cpus - 1, 0)
            for threads in (own.threads, own.prefill_threads or own.threads)
        )
        added_s = np.where(work.batch >= 2, batched_s, lone_s)
        rows = work.measured & self.rows & (work.token_s >= _QUICK_TOKEN_S)
        if not (rows := rows & (added_s > 0) & (added_s < work.token_s)).any():
            return None
        ledger.book_with_queue(Phase.DECODE, State.OVERSUBSCRIBED, work.tokens * added_s * rows)
        ledger.book_with_queue(
            Phase.PREFILL, State.OVERSUBSCRIBED, np.where(rows, batched_s * work.weight, 0)
        )
        columns = ratio(work.token_s, work.token_s - added_s), work.token_s, work.batch
        times, token_s, batch = (float(np.median(column[rows])) for column in columns)
        return Slowness(
            State.OVERSUBSCRIBED, Basis.THREADS, times, token_s, batch, (THREAD_TURN_MS,)
        )

    def _beside_itself(self, ledger: Ledger) -> Slowness | None:
        work = self.work
        rows = work.measured & work.busy
        better_s = by_reference(work, work, rows, 1 / 16, with_prompts=True)
        least = _BESIDE_ITSELF if self.deployment.accepted_share is None else _WITH_DRAFTS
        slow = rows & self.rows & (work.token_s >= least * better_s)
        # Rows that cannot be judged do not end a slow stretch.
        for run in runs_of(slow | ~rows):
            slow[run] &= slow[run].sum() >= 2
        if not slow.any():
            return None
        lost_s = work.tokens * (work.token_s - np.where(slow, better_s, work.token_s))
        ledger.book_with_queue(ledger.decoding, State.SLOW_STEPS, lost_s)
        columns = work.token_s / better_s, work.token_s, work.batch
        times, token_s, batch = (float(np.median(column[slow])) for column in columns)
        return Slowness(State.SLOW_STEPS, Basis.ITSELF, times, token_s, batch)
