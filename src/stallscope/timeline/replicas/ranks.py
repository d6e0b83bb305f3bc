"""How the ranks of one engine compare: what each one's host took, and which is the straggler."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import EngineSetting, Execution, Setting
from stallscope.run.reader import EnginePart, Run
from stallscope.run.schema import text_array
from stallscope.run.tables import Process, Role, Row
from stallscope.signals.gpus import throttled_share
from stallscope.signals.series import Floats, Intervals, Level, Total
from stallscope.timeline.host import explain_host
from stallscope.timeline.state import State
from stallscope.timeline.steps.steps import forward_began_s

_SLICE_S = 0.1
# A rank is a straggler if it loses twice what the usual one does, and this share of the time more.
_STRAGGLER_MARGIN = 0.05
# These have no cause, and a healthy rank's threads also wait for each other.
_NO_CAUSE = (State.UNEXPLAINED, State.OWN_THREADS)


@dataclass(frozen=True)
class Rank:
    """Its `number` is known with the probe. The shares are of the engine's busy time.

    `late_s` is for how long it alone had not begun a step, less the clocks' errors.
    """

    part: EnginePart
    pid: int
    number: int | None
    lost_share: float
    late_share: float | None
    late_s: Total


def compare_ranks(parts: Sequence[EnginePart], busy: Level) -> list[Rank]:
    """Empty for an engine that has one. `busy` is 1 while it has a request of ours."""
    members = [(part, pid) for part in parts for pid in _rank_pids(part.run)]
    if len(members) < 2 or len(busy.times) < 2:
        return []
    edges = np.append(np.arange(busy.times[0], busy.times[-1], _SLICE_S), busy.times[-1])
    busy_s = busy.integral().per_slice(edges)
    total_s, lateness, ranks = max(float(busy_s.sum()), 1e-9), _lateness(members), []
    for place, (part, pid) in enumerate(members):
        host = explain_host(replace(part.run, tables=tables_of(part, pid)), edges, busy_s)
        loss = host.loss if host else {}
        lost_s = sum(s.sum() for state, s in loss.items() if state not in _NO_CAUSE)
        numbers = part.run.column(Execution, "rank")[part.run.column(Execution, "pid") == pid]
        late_s = lateness[place] if lateness else Total(np.zeros(0), np.zeros(0))
        late_share = float(late_s.between(edges[0], edges[-1]) / total_s) if lateness else None
        number = int(numbers[0]) if len(numbers) else None
        ranks.append(Rank(part, pid, number, float(lost_s / total_s), late_share, late_s))
    return sorted(ranks, key=lambda rank: (rank.number is None, rank.number))


def find_straggler(ranks: Sequence[Rank]) -> Rank | None:
    """Ranks run in lockstep, so the worst sets the pace of all."""
    if not ranks:
        return None
    losses = np.array([rank.lost_share + (rank.late_share or 0.0) for rank in ranks])
    losses += [throttled_share(rank.part.run).max(initial=0) for rank in ranks]
    worst = int(losses.argmax())
    usual = np.median(np.delete(losses, worst))
    return ranks[worst] if losses[worst] >= 2 * usual + _STRAGGLER_MARGIN else None


def tables_of(part: EnginePart, pid: int) -> dict[type[Row], pa.Table]:
    """With this rank as the engine. Else a process that spins while it waits would seem to be."""
    roles = np.where(part.run.column(Process, "pid") == pid, Role.WORKER.value, Role.HELPER.value)
    return part.run.tables | {Process: processes_as(part.run, roles.tolist())}


def processes_as(run: Run, roles: list[str]) -> pa.Table:
    processes = run.tables[Process]
    return processes.set_column(processes.column_names.index("role"), "role", text_array(roles))


def _rank_pids(run: Run) -> list[int]:
    """An engine without workers has its ranks in its schedulers, if it has several."""
    rows = run.rows(Process)
    workers = {row.pid for row in rows if row.role == Role.WORKER}
    workers |= set(np.unique(run.column(Execution, "pid")).tolist())
    schedulers = {row.pid for row in rows if row.role == Role.ENGINE}
    return sorted(workers or (schedulers if len(schedulers) > 1 else ()))


def _lateness(members: list[tuple[EnginePart, int]]) -> list[Total]:
    """Empty unless the probe saw all of them, in the same steps and not as a pipeline."""
    settings = (row for part, _ in members for row in part.run.rows(EngineSetting))
    if any(row.name == Setting.PIPELINE_STAGES and row.value > 1 for row in settings):
        return []
    each = [_began_s(part.run, pid) for part, pid in members]
    steps = np.array(sorted(set.intersection(*(set(began_s) for began_s in each))))
    if not len(steps):
        return []
    began_s = np.array([[of_rank[step] for step in steps.tolist()] for of_rank in each])
    hosts = np.array([part.part.host for part, _ in members])
    error_s = np.array([part.clock.error_ns / NS_PER_S for part, _ in members])
    totals = []
    for place, own_s in enumerate(began_s):
        unsure_s = (error_s + error_s[place]) * (hosts != hosts[place])
        others_s: Floats = np.delete(began_s + unsure_s[:, None], place, axis=0).max(axis=0)
        late = own_s > others_s
        totals.append(Intervals(others_s[late], own_s[late]).covered())
    return totals


def _began_s(run: Run, pid: int) -> dict[int, float]:
    rows = run.column(Execution, "pid") == pid
    steps, began_s = run.column(Execution, "step")[rows], forward_began_s(run)[rows]
    return dict(zip(steps.tolist(), began_s.tolist(), strict=True))
