"""What fixes on some replicas would gain for the requests of all."""

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from stallscope.causes.base.candidate import Candidate
from stallscope.diagnosis.engine.analysis import EngineAnalysis
from stallscope.diagnosis.rank import Model
from stallscope.timeline.state import State
from stallscope.whatif.fleet import FleetReplay, Plan
from stallscope.whatif.gains import Gain
from stallscope.whatif.scenario import Scenario

# A loss that is small for the whole still counts on a replica that takes this much longer, if it
# is this much of the difference.
_SLOWER, _OF_EXCESS = 1.1, 1 / 3
# What the replay of the router adds to each replica's own uncertainty.
_ROUTER_ERROR = 1.1


class FleetModel(Model):
    """`found` has each cause's candidates by their replica's place, the costliest first.

    `total_s` is the time of every request that succeeded, wherever it was served. Unless the load
    is `shared`, there is no router in the replay, and the replica's own intervals hold.
    """

    def __init__(
        self,
        engines: Mapping[int, EngineAnalysis],
        replay: FleetReplay,
        total_s: float,
        *,
        shared: bool,
    ) -> None:
        self._engines, self._replay, self.total_s, self._shared = engines, replay, total_s, shared
        self.found: dict[str, dict[int, Candidate]] = {}

    def join(self, found: Mapping[int, Candidate], *, routed: bool) -> Candidate:
        """One cause as a candidate of the whole, worded by the replica where it costs most."""
        own = dict(sorted(found.items(), key=lambda item: -item[1].lost_s))
        worst, more = next(iter(own.values())), len(own) - 1
        self.found[worst.cause] = own
        lost_s = sum(one.lost_s for one in own.values())

        def share_left(others: Sequence[Candidate]) -> float:
            after = self._replay.outlook(replace(self._plan(others), level=routed))
            return after.slot_wait_s / after.e2e_s if others else 1.0

        return replace(
            worst,
            evidence=worst.evidence + f" It costs time on {more + 1} replicas." * bool(more),
            ruled_out_reason=f"it took {lost_s / self.total_s:.0%} of request time, and made no "
            "replica slower than the rest",
            warning=None,
            share_left=share_left if State.WAITING in worst.scenario.removed else None,
            lost_s=lost_s,
        )

    def speedup(self, fixed: Sequence[Candidate]) -> float:
        return self.speedup_of(self._plan(fixed))

    def speedup_of(self, plan: Plan) -> float:
        return self._replay.outlook(Plan()).e2e_s / self._replay.outlook(plan).e2e_s

    def gain(self, candidate: Candidate, confirmed: Sequence[Candidate]) -> Gain:
        found, plan = self.found[candidate.cause], self._plan([candidate])
        own = {place: self._engines[place].model.gain(one, ()) for place, one in found.items()}
        worst = next(iter(own.values()))
        if not self._shared:
            return worst
        speedup = self.speedup_of(plan)
        low, high = (
            self.speedup_of(replace(plan, errors={p: g.speedup / bound(g) for p, g in own.items()}))
            for bound in (operator.attrgetter("low"), operator.attrgetter("high"))
        )
        return Gain(
            speedup,
            max(min(low, speedup) / _ROUTER_ERROR, min(speedup, 1.0)),
            max(high, speedup) * _ROUTER_ERROR,
            self._replay.outlook(Plan()).ttft_s / self._replay.outlook(plan).ttft_s,
            worst.assumed,
        )

    def matters_anyway(self, candidate: Candidate, earlier: Sequence[Candidate]) -> bool:
        """It is why one replica is slower than the rest."""
        for place, found in self.found.get(candidate.cause, {}).items():
            own, rest = self._engines[place], [e for p, e in self._engines.items() if p != place]
            if not rest:
                return True
            own_s, others_s = mean_request_s([own]), mean_request_s(rest)
            each_s = found.lost_s / len(own.served)
            if own_s >= _SLOWER * others_s and each_s >= _OF_EXCESS * (own_s - others_s):
                return True
        return False

    def _plan(self, fixed: Sequence[Candidate]) -> Plan:
        scenarios: dict[int, Scenario] = defaultdict(Scenario)
        for cause in fixed:
            for place, found in self.found[cause.cause].items():
                scenarios[place] |= found.scenario
        return Plan(dict(scenarios))


def mean_request_s(engines: Collection[EngineAnalysis]) -> float:
    return sum(one.total_s for one in engines) / max(sum(len(one.served) for one in engines), 1)
