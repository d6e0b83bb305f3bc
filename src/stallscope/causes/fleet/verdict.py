"""From a run that spans hosts to one result. Each replica is examined as a single server is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from stallscope.analysis.budget import BudgetLine, Phase, State
from stallscope.analysis.fleet.replay import FleetReplay, Plan
from stallscope.analysis.fleet.replicas import Replica, split_replicas
from stallscope.analysis.fleet.routing import Routing
from stallscope.analysis.fleet.speeds import step_slowness
from stallscope.analysis.overview.whole import Overview
from stallscope.analysis.requests import Requests
from stallscope.causes import caveats
from stallscope.causes.findings import RuledOut
from stallscope.causes.fleet import charges
from stallscope.causes.fleet.charges import Examined
from stallscope.causes.fleet.ranking import FleetRanking
from stallscope.causes.fleet.results import RankResult, ReplicaResult
from stallscope.causes.results import Diagnosis, Finding, Measurement, Remedy
from stallscope.causes.verdict import Examination, format_duration, sentence
from stallscope.run.reader import Run
from stallscope.run.tables import Purpose

# With more of the requests in no known place, nothing is said of the router.
_MOST_UNPLACED = 0.1
_SLOWER = 1.3


class FleetExamination(Examination):
    """With one replica that served it all, `run`, `case` and the overview are that replica's."""

    def __init__(self, run: Run, name: str) -> None:
        super().__init__(run, name)
        self._hosts = [host.name for host in run.manifest.hosts]
        self.fleet = split_replicas(run, self.sent, self.streams)
        self._ok = self.sent.sent_for(Purpose.LOAD) & self.sent.ok
        replicas, placed = self.fleet.replicas, self.fleet.placement.replica[self._ok] >= 0
        self._shared = len(replicas) > 1 or not placed.all()
        self._sole = None if self._shared else Examination(replicas[0].run, name)
        if self._sole:
            self.run, self.metrics = self._sole.run, self._sole.metrics

    def diagnose(self) -> Diagnosis:
        measured = self.measure()
        if not (examined := list(self._examine())):
            return self._undiagnosed(measured)
        _charge(examined)
        ok, replicas = self.sent.where(self._ok), self.fleet.replicas
        total_s = float((ok.last_s - ok.scheduled_s).sum())
        unplaced = ok.where(~np.isin(ok.id, np.concatenate([_served(one).id for one in examined])))
        whole = all(r.whole for r in replicas) and len(unplaced) <= _MOST_UNPLACED * len(ok)
        by_place = {one.place: one for one in examined}
        every = [by_place.get(place) for place in range(len(replicas))]
        timelines = [one.timeline if one else None for one in every]
        replay = FleetReplay(
            timelines, self._recorded.manifest.workload, shared=self._shared, whole=whole
        )
        routing = Routing(
            *np.array([(o.requests, o.total_s) if o else (0, 0) for o in every], float).T
        )
        routed = routing if whole and len(replicas) > 1 else None
        ranking = FleetRanking(examined, replicas, routed, replay, total_s)
        findings = ranking.findings(self._hosts)
        named = findings[0].replica if findings else None
        focus = max(examined, key=lambda one: (one.replica.name == named, one.total_s))
        if self._sole:
            self.case = self._sole.case
            findings = _with_own_gains(findings, focus.diagnosis.findings)
        budget = _budget(examined, unplaced)
        nameless = caveats.nameless_losses(_budget(examined, unplaced.where(unplaced.id < 0)))
        error = replay.outlook(Plan({})).e2e_s * routing.requests.sum() / routing.seconds.sum() - 1
        joint, seen = ranking.joint_speedup(), all(one.timeline.host for one in examined)
        own = {
            "verdict": sentence(total_s / len(ok), joint, findings, nameless, host_seen=seen)
            + self._whereabouts(findings, examined),
            "warnings": (
                *measured.warnings,
                *self._doubts(len(unplaced), len(ok)),
                *caveats.replay_warnings(error),
                *ranking.warnings,
                *self._of_each([(one.replica, one.examination.doubts) for one in examined]),
            ),
            "budget": budget,
            "findings": tuple(findings),
            "remedies": () if self._shared else focus.diagnosis.remedies,
            "ruled_out": (
                *ranking.ruled_out,
                *_ruled_out(
                    examined, focus, self._hosts[focus.replica.shown.part.host], findings, ranking
                ),
            ),
            "limit": None if findings or not whole else focus.diagnosis.limit,
            "not_seen": self._not_seen(by_place),
            "unexplained_share": sum(b.seconds for b in budget if b.state is State.UNEXPLAINED)
            / total_s,
            "replay_error": abs(float(error)),
            "joint_speedup": joint,
            "steps": sum(one.diagnosis.steps for one in examined),
            "replicas": tuple(
                self._result(replica, one, routing, ranking.causes_of(place))
                for place, (replica, one) in enumerate(zip(replicas, every, strict=True))
            ),
            "detailed_replica": focus.replica.name,
        }
        return msgspec.structs.replace(focus.diagnosis, **(msgspec.structs.asdict(measured) | own))

    def hunches(self) -> list[Remedy]:
        return self._sole.hunches() if self._sole else []

    def overview(self) -> Overview | None:
        return self._sole.overview() if self._sole else super().overview()

    def _examine(self) -> Iterator[Examined]:
        load = self.sent.answered_load()
        for place, replica in enumerate(self.fleet.replicas):
            examination = self._sole or Examination(replica.run, self._name, share_of=load)
            diagnosis = examination.diagnose()
            if examination.case:
                yield Examined(place, replica, examination, diagnosis, examination.case.timeline)

    def _undiagnosed(self, measured: Measurement) -> Diagnosis:
        verdict = "No request finished, so there is nothing to diagnose."
        if self._ok.any():
            verdict = "No request that finished was seen on a replica, so none is diagnosed."
        nothing = Routing(*np.zeros((2, 1)))
        return Diagnosis(
            **msgspec.structs.asdict(measured),
            verdict=verdict,
            not_seen=self._not_seen({}),
            replicas=tuple(self._result(r, None, nothing, ()) for r in self.fleet.replicas),
        )

    def _whereabouts(self, findings: Sequence[Finding], examined: list[Examined]) -> str:
        slowest = max(examined, key=lambda one: one.total_s / one.requests)
        one = next(
            (o for o in examined if findings and o.replica.name == findings[0].replica), slowest
        )
        others = [other for other in examined if other is not one]
        own_s, times, text = one.total_s / one.requests, "", ""
        others_s = sum(o.total_s for o in others) / max(sum(o.requests for o in others), 1)
        if others and own_s >= _SLOWER * others_s:
            times = f", where they take {format_duration(own_s)}"
            times += f" against {format_duration(others_s)} elsewhere"
        if findings and (self._shared or one.replica.ranks):
            text = f" The first cause is {findings[0].cause}, {findings[0].where}{times}."
        elif times:
            text = f" The slowest replica is {one.replica.name}{times}."
        if broken := [replica.name for replica in self.fleet.replicas if not replica.whole]:
            text += f" Not seen to the end: {', '.join(broken)}."
        return text

    def _doubts(self, unplaced: int, ok: int) -> Iterator[str]:
        if self.fleet.assumed:
            name = self.fleet.replicas[0].name
            yield f"No request was seen to reach {name}, the only replica. All are taken as its."
        if idle := self.fleet.bystanders:
            yield f"{len(idle)} engine(s), such as {idle[0]}, got no request and are left out."
        if unplaced:
            yield (
                f"{unplaced} of {ok} requests were not seen on a replica, and their time counts as "
                "unexplained: they went to a host that was not recording, or were too short."
            )

    def _not_seen(self, examined: dict[int, Examined]) -> tuple[str, ...]:
        lines = [
            (
                replica,
                one.diagnosis.not_seen
                if (one := examined.get(place))
                else caveats.not_seen(replica.run, None, None),
            )
            for place, replica in enumerate(self.fleet.replicas)
        ]
        lost = [
            f"{f'the replica {part.replica}' if part.replica else f'worker {part.worker}'} on "
            f"{self._hosts[part.host]}, once it was lost ({part.lost}; see the warnings)"
            for part in self._recorded.manifest.parts
            if part.lost
        ]
        return (*lost, *self._of_each(lines))

    def _of_each(self, lines: Sequence[tuple[Replica, Sequence[str]]]) -> Iterator[str]:
        """A line names its replicas, unless it holds for all."""
        whose = defaultdict(list)
        for replica, own in lines:
            for line in own:
                whose[line].append(replica.name)
        for line, names in whose.items():
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            yield line if len(names) == len(self.fleet.replicas) else f"{names[0]}{more}: {line}"

    def _result(
        self, replica: Replica, one: Examined | None, routing: Routing, causes: tuple[str, ...]
    ) -> ReplicaResult:
        served = _served(one) if one else None
        paced = served.tpot_s[served.tpot_s >= 0] if served else ()
        return ReplicaResult(
            name=replica.name,
            host=self._hosts[replica.parts[0].part.host],
            requests=one.requests if one else 0,
            request_share=float(one.requests / routing.requests.sum()) if one else 0.0,
            time_share=float(one.total_s / routing.seconds.sum()) if one else 0.0,
            ttft_ms=float((served.first_s - served.scheduled_s).mean() * 1000) if served else None,
            tpot_ms=float(np.mean(paced) * 1000) if len(paced) else None,
            e2e_ms=one.total_s / one.requests * 1000 if one else None,
            step_slowness=one.step_slowness if one else None,
            causes=causes,
            ranks=tuple(
                RankResult(
                    r.number, self._hosts[r.part.part.host], r.pid, r.lost_share, r.late_share
                )
                for r in replica.ranks
            ),
        )


def examine(run: Run, name: str) -> Examination:
    """Of any run of a load."""
    return FleetExamination(run, name) if run.engines else Examination(run, name)


def _served(one: Examined) -> Requests:
    return one.timeline.requests.where(one.timeline.requests.ok)


def _charge(examined: list[Examined]) -> None:
    slowness = step_slowness([one.timeline for one in examined])
    prompt = charges.usual([charges.mean_prompt(one) for one in examined])
    trips_s = [one.replica.round_trip_s for one in examined]
    round_trip_s = charges.usual([trip_s for trip_s in trips_s if trip_s is not None])
    for one, own in zip(examined, slowness.tolist(), strict=True):
        one.step_slowness = None if np.isnan(own) else own
        one.charges += charges.own_charges(one)
        one.charges += filter(
            None, [charges.rank_straggler(one), charges.slow_link(one, round_trip_s)]
        )
        one.charges += filter(None, [charges.slow_replica(one, prompt)])


def _with_own_gains(findings: list[Finding], own: Sequence[Finding]) -> list[Finding]:
    """With no router in the replay, the replica's own intervals hold."""
    by_cause = {finding.cause: finding for finding in own}
    return [
        msgspec.structs.replace(
            by_cause.get(f.cause, f), replica=f.replica, host=f.host, rank=f.rank
        )
        for f in findings
    ]


def _budget(examined: list[Examined], unplaced: Requests) -> tuple[BudgetLine, ...]:
    seconds: dict[tuple[Phase, State], float] = defaultdict(float)
    for line in (line for one in examined for line in one.diagnosis.budget):
        seconds[line.phase, line.state] += line.seconds
    seconds[Phase.CLIENT, State.UNSENT] += (unplaced.sent_s - unplaced.scheduled_s).sum()
    seconds[Phase.PREFILL, State.UNEXPLAINED] += (unplaced.first_s - unplaced.sent_s).sum()
    seconds[Phase.DECODE, State.UNEXPLAINED] += (unplaced.last_s - unplaced.first_s).sum()
    ordered = sorted(seconds, key=lambda line: list(Phase).index(line[0]))
    return tuple(BudgetLine(*line, float(seconds[line])) for line in ordered if seconds[line] > 0)


def _ruled_out(
    examined: list[Examined],
    focus: Examined,
    host: str,
    findings: list[Finding],
    ranking: FleetRanking,
) -> Iterator[RuledOut]:
    """What every replica rules out, in the words of the one that is shown."""
    cleared = Counter(item.cause for one in examined for item in one.diagnosis.ruled_out)
    settled = {f.cause for f in findings} | {item.cause for item in ranking.ruled_out}
    for item in focus.diagnosis.ruled_out:
        if cleared[item.cause] >= len(examined) and item.cause not in settled:
            of_one = len(focus.replica.parts) > 1 or focus.replica.odd
            where = f"on {host}, " * bool(of_one and item.cause in charges.OF_A_RANK)
            yield RuledOut(item.cause, where + item.reason)
