"""The sums of each replica of a watch, and their comparison period by period.

A replica that is slow for ten minutes would not show in the means of a week.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import msgspec
import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.causes.base.cause import Source
from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.accounts import Account
from stallscope.diagnosis.fleet.counted import causes_in
from stallscope.diagnosis.fleet.remarks import listed, with_remarks
from stallscope.diagnosis.fleet.totals import list_engines
from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.watch.totals import Period, WatchedReplica, WatchTotals, add_to
from stallscope.engines.engine import Signal
from stallscope.engines.prometheus import MOST_ENGINES
from stallscope.run.manifest import Ending, ServingRole
from stallscope.run.reader import Run
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import ratio
from stallscope.timeline.replicas.balance import Pool, find_roles, judge_replicas
from stallscope.timeline.replicas.counted import count_windows
from stallscope.timeline.replicas.data_parallel import add_up
from stallscope.timeline.replicas.differences import find_differences
from stallscope.timeline.replicas.speeds import SLOWER

# A period is judged once it has this many requests for each replica, or has lasted this long.
_ENOUGH_REQUESTS, _LONGEST_S = 30, 600.0
_COMPARED = {cause.id for cause in CAUSES.values() if cause.needs is Source.REPLICAS}
_Result = TypeVar("_Result", bound=Diagnosis)


def replica_runs(run: Run) -> dict[str, Run]:
    """Each over the time of the whole segment."""
    workload = run.manifest.workload
    return {
        one.part.replica: replace(
            one.run, manifest=msgspec.structs.replace(one.run.manifest, workload=workload)
        )
        for one in run.engines
    }


def enter_replicas(totals: WatchTotals, run: Run, at_s: float) -> None:
    """Notes who is there in this segment. A change ends the period before it."""
    there, runs = {part.replica: part for part in run.manifest.parts}, replica_runs(run)
    if runs.keys() != totals.period.keys():
        close_period(totals)
    if not totals.period:
        totals.period_at_s, totals.period = at_s, {name: Period() for name in runs}
    for name, own in totals.replicas.items():
        if own.listed and name not in there:
            # It was scaled down, and the list was late to say so.
            own.outages = max(own.outages - own.down, 0)
            own.listed, own.down, own.lost = False, False, ""
    for name, part in there.items():
        own = totals.replicas.setdefault(name, WatchedReplica())
        gone = name in runs and runs[name].manifest.ending is Ending.SERVER_GONE
        own.outages += gone
        own.down = gone or (own.down and name not in runs)
        own.listed, own.lost, own.weight = True, part.lost, part.weight
        own.role = part.role or own.role
    while len(totals.replicas) > MOST_ENGINES:
        cost_s = {
            n: sum(one.lost_s.values()) for n, one in totals.replicas.items() if n not in there
        }
        del totals.replicas[min(cost_s or totals.replicas, key=lambda name: cost_s.get(name, 0))]


def enter_counts(totals: WatchTotals, run: Run, metrics: Mapping[str, Metrics]) -> None:
    for name, own in metrics.items():
        replica, counted = totals.replicas[name], count_windows(own)
        restarted = own.server_changes() > 0
        replica.outages += restarted and not replica.down
        totals.period[name].whole &= not (restarted or replica.down)
        replica.totals, replica.counted = replica.totals + add_up(own), replica.counted + counted
        totals.period[name].counted += counted
    for name, role in find_roles({n: one.counted for n, one in totals.period.items()}).items():
        totals.replicas[name].role = totals.replicas[name].role or role
    roles: dict[ServingRole, dict[str, Run]] = {}
    for name, own_run in replica_runs(run).items():
        roles.setdefault(totals.replicas[name].role, {})[name] = own_run
    for alike in roles.values():
        servers = {name: one.manifest.server for name, one in alike.items()}
        for name, new in find_differences(servers, run.manifest.server).items():
            replica = totals.replicas[name]
            totals.period[name].odd = bool(new.model)
            replica.difference = replace(new, model=new.model or replica.difference.model)
    every = [one.counted for one in totals.period.values()]
    requests = sum(one.requests or one.seen_leaving for one in every)
    if requests >= _ENOUGH_REQUESTS * len(every) or any(c.period_s >= _LONGEST_S for c in every):
        close_period(totals)


def close_period(totals: WatchTotals) -> None:
    period, totals.period = totals.period, {}
    # While it was away, or without metrics, it would seem to get no requests.
    period = {
        n: one
        for n, one in period.items()
        if one.whole and one.counted.period_s and n in totals.replicas
    }
    every = {name: totals.replicas[name] for name in period}
    explained_s = {name: one.explained_s for name, one in period.items() if one.saw_host}
    for pool in judge_replicas(
        {name: one.counted for name, one in period.items()},
        weights={name: one.weight for name, one in every.items()},
        kinds={name: f"{one.role} {one.difference.kind}" for name, one in every.items()},
        odd=[name for name, one in period.items() if one.odd],
    ):
        behind = {pool.names[place] for place in np.flatnonzero(pool.slowness >= SLOWER)}
        for name, slowness in zip(pool.names, pool.slowness.tolist(), strict=True):
            if slowness > 0:
                every[name].judged_s += (seconds := period[name].counted.request_s)
                every[name].slowness_s += seconds * slowness
        for name, found in causes_in(pool, explained_s):
            _enter_candidate(totals, name, found)
            behind |= {name} if found.lost_s else set()
        _excuse_queues(totals, period, pool, behind)


def closed(totals: WatchTotals) -> WatchTotals:
    """With the open period judged too, though the watch may go on."""
    if totals.period:
        close_period(totals := copy.deepcopy(totals))
    return totals


def _enter_candidate(totals: WatchTotals, name: str, found: Candidate) -> None:
    if found.warning and not found.lost_s:
        totals.notes[found.cause] = f"{name}: " * bool(name) + found.warning
    if found.savings and (found.lost_s or found.ruled_out_reason):
        worded = replace(found, evidence=f"On {name}: {found.evidence}")
        account = totals.accounts.setdefault(found.cause, Account())
        account.add(worded, found.savings, totals.period_at_s)
        if name:
            add_to(totals.replicas[name].lost_s, found.cause, found.lost_s)


def _excuse_queues(
    totals: WatchTotals, period: Mapping[str, Period], pool: Pool, behind: set[str]
) -> None:
    """A slow or overloaded replica's queue is a symptom, as far as the others have none."""
    others = [period[name] for name in pool.names if name not in behind]
    others_s = sum(one.counted.request_s for one in others)
    for name in behind:
        for cause, left_s in period[name].queue_left_s.items():
            usual = ratio(sum(one.queue_left_s.get(cause, 0.0) for one in others), others_s)
            excess_s = max(left_s - float(usual) * period[name].counted.request_s, 0.0)
            account = totals.accounts[cause]
            account.queue_left_s = max(account.queue_left_s - excess_s, 0.0)


def slows_a_replica(totals: WatchTotals, cause: str) -> bool:
    """It is enough to make one replica slow, and that one is."""
    return any(
        one.slowness_s >= SLOWER * one.judged_s > 0
        and one.lost_s.get(cause, 0.0) >= (1 - 1 / SLOWER) * one.counted.request_s
        for one in totals.replicas.values()
    )


def outages(totals: WatchTotals) -> Iterator[str]:
    if names := [name for name, one in totals.replicas.items() if one.outages]:
        yield f"{listed(names)} went away or restarted."


def located(result: _Result, totals: WatchTotals) -> _Result:
    """With the replica of each finding, and a row for each replica."""
    every = totals.replicas

    def worst(cause: str) -> str:
        return max(every, key=lambda name: every[name].lost_s.get(cause, 0.0))

    findings = tuple(
        msgspec.structs.replace(one, replica=name) if one.cause in every[name].lost_s else one
        for one in result.findings
        for name in [worst(one.cause)]
    )
    rows = []
    engines = list_engines({name: one.totals for name, one in every.items()})
    served = {name: one.counted.requests or one.counted.seen_leaving for name, one in every.items()}
    total_s = sum(one.counted.request_s for one in every.values())
    for row, (name, own) in zip(engines, every.items(), strict=True):
        least_s = max(NOTICEABLE_SHARE * own.counted.request_s, 1e-9)
        causes = (
            f.cause for f in findings if f.replica == name or own.lost_s.get(f.cause, 0) > least_s
        )
        row = msgspec.structs.replace(
            row,
            name=name,
            requests=round(min(served[name], 2**62)),
            request_share=float(ratio(served[name], sum(served.values()))),
            time_share=float(ratio(own.counted.request_s, total_s)),
            tpot_ms=1000 * own.counted.token_gap_s or None,
            step_slowness=own.slowness_s / own.judged_s if own.judged_s else None,
            causes=tuple(causes),
            role=own.role or None,
            kv_transfer_ms=_between_ms(own),
            lost=own.lost or None,
        )
        rows.append(row)
    first = next((one for one in findings[:1] if one.replica), None)
    left = [name for name, one in every.items() if not one.listed]
    brief = (
        f"At times, {cause} cost {account.lost_s:,.0f} s in all. {account.evidence}"
        for cause, account in totals.accounts.items()
        if cause in _COMPARED and account.lost_s >= 1
        if all(one.cause != cause for one in findings)
    )
    warnings = [*totals.notes.values(), *brief, *[f"{listed(left)} left the list."] * bool(left)]
    result = msgspec.structs.replace(
        result,
        verdict=result.verdict
        + (f" The first cause is {first.cause}, {first.where}." if first else ""),
        findings=findings,
        replicas=tuple(rows),
        warnings=(*result.warnings, *warnings),
    )
    shown = {n: one.difference for n, one in every.items() if one.listed or one.difference.model}
    return with_remarks(result, shown)


def _between_ms(own: WatchedReplica) -> float | None:
    """vLLM's decode server keeps a request in its queue until the KV cache has come."""
    timed_s = own.totals.mean(Signal.KV_TRANSFER_S)
    if timed_s is None and own.role == "decode":
        timed_s = own.totals.mean(Signal.QUEUE_S)
    return 1000 * timed_s if own.role and timed_s is not None else None
