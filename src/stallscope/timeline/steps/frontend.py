"""When the API server's event loop kept requests and tokens waiting, and with what."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import LoopTick, PauseKind
from stallscope.run.reader import Run
from stallscope.run.tables import TICK_S
from stallscope.signals.series import Floats, Level, Total, ratio, row_times_s
from stallscope.timeline.state import State
from stallscope.timeline.steps.members import NOBODY, Members
from stallscope.timeline.steps.pauses import frontend_pids, paused_s
from stallscope.timeline.thread_states import time_stopped

_SATURATED = 0.8
_LATE_S = 0.003
_OWN_WORK_S = 0.005
# Tokenising takes up to about this long for a token, and a prompt this long makes others wait.
_TOKENISING_S = 5e-6
_SLOW_TO_TOKENISE = 2000
# A token with this many logprobs was seen to cost the loop as much as one more token.
_LOGPROBS_PER_TOKEN = 10


@dataclass(frozen=True)
class Frontend:
    """The event loop was late: either saturated (`working`) or `blocked` off its CPU.

    `heavy_share` is the part of its work that heavy sequences add.
    """

    working: Total
    blocked: Total
    in_gc: Total
    paused: Total
    running: Total
    heavy_share: float
    # When the engine got other clients' long prompts, in order, and their tokens.
    long_prompts: tuple[Floats, Floats]

    @property
    def heavy_saturates(self) -> bool:
        """Without them the loop would not be saturated, and no backlog would form."""
        return self.heavy_share > 1 - _SATURATED

    def stuck_s(self, starts_s: Floats, ends_s: Floats) -> Floats:
        return self.working.between(starts_s, ends_s) + self.blocked.between(starts_s, ends_s)

    def delays(self, starts_s: Floats, ends_s: Floats) -> dict[State, Floats]:
        """The loop's work for the request itself is no loss: the shortest transit, if short."""
        took_s = ends_s - starts_s
        gc_s = self.in_gc.between(starts_s, ends_s)
        blocked_s = np.minimum(self.blocked.between(starts_s, ends_s), took_s - gc_s).clip(min=0)
        left_s = took_s - gc_s - blocked_s
        own_s = min(left_s.min(), _OWN_WORK_S)
        working_s = np.minimum(self.working.between(starts_s, ends_s) - gc_s, left_s - own_s)
        working_s = working_s.clip(min=0)
        to_heavy = self.heavy_saturates
        # A sample stands for one tick, and the pause may have begun up to a tick before it.
        stopped = self.paused.between(starts_s - TICK_S, ends_s + TICK_S) > 0
        return {
            State.GC: gc_s,
            State.PAUSED: blocked_s * stopped,
            State.FRONTEND: blocked_s * ~stopped + working_s * (not to_heavy),
            State.HEAVY_SAMPLING: working_s * to_heavy,
        }

    def inbound_delays(self, sent_s: Floats, arrived_s: Floats) -> dict[State, Floats]:
        """Prompts are tokenised in turn, so a long one that arrived first delayed this one."""
        delays = self.delays(sent_s, arrived_s)
        received_s, tokens = self.long_prompts
        first, end = np.searchsorted(received_s, [sent_s, arrived_s], side="right")
        so_far_s = np.append(0, np.cumsum(tokens)) * _TOKENISING_S
        behind_s = np.minimum(
            so_far_s[end] - so_far_s[first], np.append(0, received_s)[end] - sent_s
        )
        left_s = arrived_s - sent_s - sum(delays.values())
        # An engine that is stopped while it is idle notes the arrival only when it runs again.
        stopped_s = self.paused.between(sent_s, arrived_s) - delays[State.PAUSED]
        stopped_s = np.minimum(stopped_s, left_s - min(left_s.min(), _OWN_WORK_S)).clip(min=0)
        delays[State.PAUSED], left_s = delays[State.PAUSED] + stopped_s, left_s - stopped_s
        return delays | {State.OTHER_PREFILL: np.minimum(behind_s, left_s).clip(min=0)}


def read_frontend(run: Run, members: Members) -> Frontend:
    since_s, time_s = (row_times_s(run, LoopTick, n) for n in ("since_ns", "time_ns"))
    late_s, run_s = (run.column(LoopTick, name) / NS_PER_S for name in ("late_ns", "run_ns"))
    length_s = (time_s - since_s).clip(min=0)
    # What made a timer late began, on average, some way before it was due.
    stuck_s = np.where(late_s >= _LATE_S, late_s + np.minimum(late_s, (length_s - late_s) / 2), 0)
    stuck_s = np.where(run_s >= _SATURATED * length_s, length_s, stuck_s).clip(0, length_s)
    on_cpu = np.minimum(ratio(run_s, _SATURATED * stuck_s), 1)
    pids = frontend_pids(run)

    tokens = np.array([row.prompt_tokens for row in members.rows]) / members.choices
    long = np.flatnonzero((members.owner == NOBODY) & (tokens >= _SLOW_TO_TOKENISE))
    long = long[np.argsort(members.arrived_s[long])]

    # Each API server has a loop of its own. A request is charged no more than its transit took,
    # so one that was on another loop than the blocked one loses next to nothing here.
    blocked, working = (
        Level.of_intervals(time_s - stuck_s, time_s, share) for share in (1 - on_cpu, on_cpu)
    )
    blocked_share = blocked.levels.clip(max=1)
    mean_load = ratio(run_s, length_s) / max(len(pids), 1)
    return Frontend(
        working=Level(working.times, np.minimum(working.levels, 1 - blocked_share)).integral(),
        blocked=Level(blocked.times, blocked_share).integral(),
        in_gc=paused_s(run, pids, PauseKind.GC),
        paused=time_stopped(run),
        running=Level.of_intervals(time_s - length_s, time_s, mean_load).integral(),
        heavy_share=_heavy_share(members),
        long_prompts=(members.arrived_s[long], tokens[long]),
    )


def _heavy_share(members: Members) -> float:
    spans = members.spans
    tokens = np.bincount(spans.sequence, spans.steps * ~spans.prefill)
    logprobs = np.array([_logprobs(row.options) for row in members.rows])
    work = tokens * (1 + logprobs / _LOGPROBS_PER_TOKEN)
    return float(ratio(((work - tokens / members.choices) * members.heavy).sum(), work.sum()))


def _logprobs(options: str) -> int:
    values = [word.partition("=")[2] for word in options.split() if word.startswith("logprobs=")]
    return int(values[0]) if values and values[0].isdecimal() and len(values[0]) < 9 else 0
