"""Describes the requests and pauses that a finding or a stall blames."""

import numpy as np

from stallscope.run.probe_tables import Pause, PauseKind
from stallscope.run.reader import Run
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, Intervals, Ints, totals_by
from stallscope.timeline.steps.members import NOBODY, costly_options
from stallscope.timeline.steps.pauses import engine_pids, frontend_pids, pause_rows
from stallscope.timeline.steps.probed import ProbedSteps


def name_request(probed: ProbedSteps, requests: Requests | None, sequence: int) -> str:
    members = probed.members
    row, owner, choices = members.rows[sequence], members.owner[sequence], members.choices[sequence]
    facts = [f"{row.prompt_tokens:,} prompt tokens"] * (row.prompt_tokens > 0)
    facts += [f"n={choices}"] * int(choices > 1) + sorted(costly_options(row.options))
    if requests is None:
        who = f"request {row.name}"
    elif owner == NOBODY:
        who = f"another client's request {row.name}"
    elif requests.class_name[owner]:
        who = f"request {requests.id[owner]} of this load's class {requests.class_name[owner]}"
    else:
        who = f"request {requests.id[owner]} of this load"
    return f"{who} ({', '.join(facts)})" if facts else who


def name_costliest(
    probed: ProbedSteps, requests: Requests | None, blamed: Ints, cost_s: Floats
) -> str | None:
    """`blamed` has a sequence for each step. Others like the costliest are counted with it."""
    chosen = (blamed != NOBODY) & probed.during & (cost_s > 0)
    if not chosen.any():
        return None
    members = probed.members
    totals_s = np.bincount(blamed[chosen], cost_s[chosen])
    worst = int(totals_s.argmax())

    def kind(sequence: int) -> tuple[object, ...]:
        row = members.rows[sequence]
        size = max(row.prompt_tokens, 1).bit_length()
        return members.owner[sequence] == NOBODY, members.choices[sequence], row.options, size

    alike = {
        members.rows[s].name for s in np.flatnonzero(totals_s).tolist() if kind(s) == kind(worst)
    }
    others = f", and {len(alike) - 1} like it" * (len(alike) > 1)
    return name_request(probed, requests, worst) + others


def longest_pauses(
    run: Run, kind: PauseKind, from_s: float, until_s: float
) -> list[tuple[str, int, float]]:
    """The name, count and seconds of those in the span, the costliest first."""
    engines = engine_pids(run)
    length_s = Intervals.of_rows(run, Pause).clipped(from_s, until_s).length_s
    chosen = pause_rows(run, engines | frontend_pids(run), kind) & (length_s > 0)
    names, pids = (run.column(Pause, column)[chosen] for column in ("name", "pid"))
    if kind is PauseKind.GC:
        places = (f"{'the engine' if p in engines else 'the API server'} (pid {p})" for p in pids)
        names = np.array([f"{name} in {place}" for name, place in zip(names, places, strict=True)])
    return totals_by(names, length_s[chosen])
