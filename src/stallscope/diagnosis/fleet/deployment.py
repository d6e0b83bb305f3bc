"""Joins the diagnoses of several engines, and adds what only a comparison of them shows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.causes.base.evidence import (
    AffinityEvidence,
    ReplicaEvidence,
    RouterEvidence,
    SpeedEvidence,
)
from stallscope.causes.base.registry import CAUSES, detect_all
from stallscope.diagnosis.engine.analysis import EngineAnalysis
from stallscope.diagnosis.findings import Remedy, RuledOut
from stallscope.diagnosis.fleet import sentences
from stallscope.diagnosis.fleet.model import FleetModel, mean_request_s
from stallscope.diagnosis.fleet.remarks import with_remarks
from stallscope.diagnosis.fleet.totals import fleet_budget, list_replicas, list_unread
from stallscope.diagnosis.rank import rank, ruled_out_by_all
from stallscope.diagnosis.results import Diagnosis, Finding
from stallscope.diagnosis.verdict import Assessment, Speed
from stallscope.run.reader import Run
from stallscope.signals.requests import Requests, ends_s, prompt_sizes
from stallscope.timeline.replicas.affinity import Affinity
from stallscope.timeline.replicas.balance import batch_elasticity
from stallscope.timeline.replicas.counted import count_windows
from stallscope.timeline.replicas.differences import Difference, find_differences
from stallscope.timeline.replicas.replicas import Fleet
from stallscope.timeline.replicas.routing import Routing, blind_share
from stallscope.timeline.replicas.speeds import SLOWER, among_peers, step_slowness
from stallscope.timeline.state import OF_A_RANK, State
from stallscope.units import duration
from stallscope.whatif.fleet import FleetReplay, Plan
from stallscope.whatif.scenario import Scenario

# With more of the requests in no known place, nothing is said of the router.
MOST_UNPLACED = 0.1
# Longer contexts make longer steps.
_LIKE_PROMPTS = 1.5


class Deployment:
    """`engines` are by their place among the fleet's replicas. The result's details are of the
    `focus`; without one, no engine served a request, and only `located` may be called.
    """

    def __init__(
        self,
        run: Run,
        fleet: Fleet,
        engines: Mapping[int, EngineAnalysis],
        sent: Requests,
        shared: bool,
        affinity: Affinity | None,
    ) -> None:
        self._affinity = affinity
        self._run, self._fleet, self._engines, self._shared = run, fleet, engines, shared
        self._hosts = [host.name for host in run.manifest.hosts] or [""]
        self.focus: EngineAnalysis | None = None
        self._slowness: dict[int, float | None] = {}
        self._sent, self._recorded_apart = sent, bool(run.manifest.parts)
        servers = {one.part.replica: one.run.manifest.server for one in reversed(run.engines)}
        servers = dict(reversed(servers.items())) if self._recorded_apart else {}
        self._differences = find_differences(servers, run.manifest.server)
        if not engines:
            return
        load = sent.load()
        ok, pinned = load.where(load.ok), bool(load.engine.any())
        placed = np.concatenate([one.served.id for one in engines.values()])
        unplaced = ok.where(~np.isin(ok.id, placed))
        mostly_placed = len(unplaced) <= MOST_UNPLACED * len(ok)
        self._whole = mostly_placed and all(replica.whole for replica in fleet.replicas)
        other = {name for name, own in self._differences.items() if own.model or own.kind}
        timelines = [one.seen.timeline for one in engines.values()]
        odd = [fleet.replicas[place].name in other for place in engines]
        elasticity = batch_elasticity([count_windows(e.seen.metrics) for e in engines.values()])
        slowness = among_peers(
            partial(step_slowness, elasticity=elasticity), timelines, odd
        ).tolist()
        self._slowness |= {
            p: None if np.isnan(s) else s for p, s in zip(engines, slowness, strict=True)
        }
        self.budget = fleet_budget(engines.values(), unplaced)
        self.warnings: tuple[str, ...] = ()
        self._rank(ok, routed=self._whole and len(fleet.replicas) > 1 and not pinned)
        self.warnings += (
            *self.ranking.warnings,
            *sentences.warnings(fleet, engines, len(ok), pinned=pinned),
        )

    @property
    def speed(self) -> Speed:
        """The worst replica's."""
        speeds = [one.speed for one in self._engines.values()]
        if not self._whole:
            speeds.append(Speed(Assessment.UNKNOWN, "not every request was seen on a replica"))
        return min(speeds, key=lambda speed: speed.assessment is Assessment.HEALTHY)

    def located(self, result: Diagnosis) -> Diagnosis:
        """With the replica, host and rank of each finding, and a row for each replica."""
        fleet, engines = self._fleet, self._engines
        findings = tuple(map(self._locate, result.findings))
        causes = {
            p: tuple(f.cause for f in findings if p in self._model.found[f.cause]) for p in engines
        }
        rows = list_replicas(fleet.replicas, engines, self._hosts, causes, self._slowness)
        result = msgspec.structs.replace(
            result,
            findings=findings,
            not_seen=tuple(sentences.not_seen(self._run.manifest, fleet, engines)),
            replicas=(*rows, *list_unread(self._run.manifest)),
        )
        if not self.focus:
            return with_remarks(result, self._differences)
        whereabouts = sentences.whereabouts(fleet, engines, next(iter(findings), None))
        result = msgspec.structs.replace(
            result,
            verdict=" ".join([result.verdict, *whereabouts]),
            remedies=self._remedies(result),
            ruled_out=(*result.ruled_out, *self._ruled_out_on_each(result, self.focus)),
            limit=None if findings or not self._whole else result.limit,
            detailed_replica=self._focused.name,
        )
        return with_remarks(result, self._differences)

    def findings_on(self, place: int) -> list[Candidate]:
        """The findings of the whole that cost time on that replica, as they were found there."""
        every = (self._model.found[one.cause] for one in self.ranking.confirmed)
        return [found[place] for found in every if place in found]

    def _rank(self, ok: Requests, *, routed: bool) -> None:
        engines, places = self._engines, range(len(self._fleet.replicas))
        timelines = [engines[p].seen.timeline if p in engines else None for p in places]
        got = np.array([(len(t.request_s), t.total_s) if t else (0, 0) for t in timelines], float)
        weights = np.array([replica.parts[0].part.weight for replica in self._fleet.replicas])
        rows = np.isin(self._sent.id, ok.id) & (self._fleet.placement.replica >= 0)
        times_s = self._sent.sent_s[rows], ends_s(self._run, self._sent)[rows]
        blind = blind_share(self._fleet.placement.replica[rows], *times_s)
        self._routing = routing = Routing(got[:, 0], got[:, 1], weights, blind)
        sound = [place for place in engines if self._is_sound(place)]
        workload = self._run.manifest.workload
        replay = FleetReplay(
            timelines, workload, shared=self._shared, whole=self._whole, sound=sound
        )
        self.replay_error = replay.outlook(Plan()).e2e_s / mean_request_s(engines.values()) - 1
        total_s = float((ok.last_s - ok.scheduled_s).sum())
        self._model = model = FleetModel(engines, replay, total_s, shared=self._shared)
        by_cause: dict[str, dict[int, Candidate]] = defaultdict(dict)
        for place in engines:
            for found in self._resolved(place, self._of_replica(place)):
                by_cause[found.cause][place] = found
        if moved := self._moved_conversations(total_s):
            for cause in [c for c in by_cause if State.PREFIX_MISS in CAUSES[c].states]:
                del by_cause[cause]
            by_cause[next(iter(moved.values())).cause] = moved
        candidates = [model.join(own, routed=routed) for own in by_cause.values()]
        if routed:
            even = Plan({0: Scenario(even_routing=True)})
            names = [replica.name for replica in self._fleet.replicas]
            seen = RouterEvidence(
                routing, names, self._slowness, total_s, lambda: model.speedup_of(even)
            )
            for found in detect_all(seen):
                busiest = routing.overloaded
                acted = found.lost_s and busiest is not None
                candidates.append(
                    model.join({busiest or 0: found}, routed=True) if acted else found
                )
        self.ranking = rank(candidates, model)
        first = [self._worst_place(one.cause) for one in self.ranking.confirmed[:1]]
        place = max(engines, key=lambda p: (p in first, engines[p].total_s))
        self.focus, self._focused = engines[place], self._fleet.replicas[place]

    def _is_sound(self, place: int) -> bool:
        """Nothing shows that it would serve a load otherwise than the rest."""
        own = self._differences.get(self._fleet.replicas[place].name, Difference())
        found = (
            one.candidate
            for one in self._engines[place].ranking.ranked
            if one.share >= NOTICEABLE_SHARE
        )
        return (
            own == Difference()
            and (self._slowness[place] or 1) < SLOWER
            and not any(one.scenario.removed & OF_A_RANK for one in found)
        )

    def _of_replica(self, place: int) -> list[Candidate]:
        """Its own findings, and then each cause that compares it with the usual replica."""
        engine, replica, every = self._engines[place], self._fleet.replicas[place], self._engines
        others = [rank.lost_share for rank in replica.ranks if rank is not replica.straggler]
        # What every rank loses is not the odd one's.
        odd_share = 2 * float(np.median(others)) if replica.straggler else np.inf
        found = []
        for one in engine.ranking.ranked:
            own = one.share >= odd_share and bool(one.candidate.scenario.removed & OF_A_RANK)
            found.append(replace(one.candidate, on_straggler=own))
        seen = ReplicaEvidence(
            replica,
            engine.seen.timeline,
            found,
            _usual(self._fleet.replicas[p].round_trip_s for p in every),
        )
        for cause in CAUSES.values():
            found += filter(None, [cause.detect(seen)])
        for slow in self._if_slow(place, found):
            self.warnings += (f"{replica.name}: {slow.warning}",) * bool(slow.warning)
            found += [slow] * bool(slow.lost_s)
        return found

    def _if_slow(self, place: int, found: Sequence[Candidate]) -> list[Candidate]:
        prompts = {p: prompt_sizes(one.seen.requests).mean() for p, one in self._engines.items()}
        slowness, timeline = self._slowness[place], self._engines[place].seen.timeline
        own = self._differences.get(self._fleet.replicas[place].name)
        longer = prompts[place] > _LIKE_PROMPTS * _usual(prompts.values())
        if slowness is None or longer or (own and own.kind):
            return []
        of_host = (one for one in found if one.on_straggler or one.scenario.removed & OF_A_RANK)
        seen = SpeedEvidence(
            slowness=slowness,
            allowance=self._routing.allowance(place),
            total_s=timeline.total_s,
            on_host_s=sum(one.lost_s for one in of_host),
            known_s=sum(one.lost_s for one in found if State.WAITING not in one.scenario.removed),
            saw_host=bool(timeline.host),
            saw_metrics=bool(timeline.traffic.seen),
        )
        return detect_all(seen)

    def _moved_conversations(self, total_s: float) -> dict[int, Candidate]:
        """By place, if the router is why the prefix caches missed."""
        if not (affinity := self._affinity):
            return {}
        return {
            place: found
            for place, one in self._engines.items()
            if (lost_s := float(one.seen.timeline.lost_s(State.PREFIX_MISS).sum()))
            for found in detect_all(AffinityEvidence(affinity, lost_s, total_s))
        }

    def _resolved(self, place: int, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """An error in a clock moves each end of a request's time in the engine by as much."""
        replica, requests = self._fleet.replicas[place], len(self._engines[place].served)
        for found in candidates:
            if found.lost_s > 2 * replica.error_s * requests:
                yield found
            else:
                self.warnings += (
                    f"{found.cause} on {replica.name} is left out: the clocks cannot resolve "
                    f"{duration(found.lost_s / requests)} a request.",
                )

    def _worst_place(self, cause: str) -> int:
        return next(iter(self._model.found[cause]))

    def _locate(self, finding: Finding) -> Finding:
        place = self._worst_place(finding.cause)
        replica, found = self._fleet.replicas[place], self._model.found[finding.cause][place]
        return msgspec.structs.replace(
            finding,
            replica=replica.name,
            host=self._hosts[replica.shown.part.host] or None,
            rank=replica.straggler.number if replica.straggler and found.on_straggler else None,
        )

    def _remedies(self, result: Diagnosis) -> tuple[Remedy, ...]:
        """Data-parallel engines have one command, and other replicas each their own."""
        if not self._shared:
            return result.remedies
        gains = {f.cause: f.predicted_speedup for f in result.findings}
        return tuple(
            msgspec.structs.replace(one, predicted_speedup=gains[one.cause])
            if one.metric == "e2e_ms"
            else one
            for one in result.remedies
            if one.cause in gains and not self._recorded_apart
        )

    def _ruled_out_on_each(self, result: Diagnosis, focus: EngineAnalysis) -> Iterator[RuledOut]:
        settled = {one.cause for one in result.findings} | {one.cause for one in result.ruled_out}
        replica, host = self._focused, self._hosts[self._focused.shown.part.host]
        of_one_rank = host and (len(replica.parts) > 1 or replica.straggler is not None)
        for one in ruled_out_by_all([e.ranking for e in self._engines.values()], focus.ranking):
            if one.cause not in settled:
                here = of_one_rank and OF_A_RANK.intersection(CAUSES[one.cause].states)
                yield RuledOut(one.cause, f"on {host}, " * bool(here) + one.reason)


def _usual(values: Iterable[float | None]) -> float:
    """Of two, the lesser."""
    known = [value for value in values if value is not None]
    return float(np.quantile(known, 0.5, method="lower")) if known else 0.0
