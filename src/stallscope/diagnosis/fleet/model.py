"""Which charges are findings of the whole deployment, and what removing each would gain there."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from stallscope.diagnosis.findings import RuledOut, duration
from stallscope.diagnosis.fleet.charges import Charge, Examined
from stallscope.diagnosis.rank import NOTICEABLE_SHARE
from stallscope.diagnosis.results import Finding
from stallscope.timeline.replicas.replicas import Replica
from stallscope.timeline.replicas.routing import Routing
from stallscope.whatif.fleet import FleetReplay, Mend, Plan

# A loss that is small for the whole still counts on a replica that takes this much longer, if it
# is this much of the difference.
_SLOWER, _OF_EXCESS = 1.1, 1 / 3
# What the replay of the router adds to each replica's own doubt.
_ROUTER_ERROR = 1.1
_ROUTING = "uneven-routing"
_NOTHING = Plan({})


@dataclass(frozen=True)
class Accusation:
    """One cause, on every replica that is charged with it, the worst first."""

    cause: str
    charged: list[tuple[Examined, Charge]]

    @property
    def lost_s(self) -> float:
        return sum(charge.lost_s for _, charge in self.charged)

    def plan(self, bound: str | None = None) -> Plan:
        mends = {
            one.place: replace(charge.mend, doubt=getattr(charge, bound) if bound else 1.0)
            for one, charge in self.charged
        }
        return Plan(mends, even=self.cause == _ROUTING)


class FleetRanking:
    """`total_s` is the time of every request that succeeded, wherever it was served."""

    def __init__(
        self,
        examined: Sequence[Examined],
        replicas: Sequence[Replica],
        routing: Routing | None,
        replay: FleetReplay,
        total_s: float,
    ) -> None:
        self.ruled_out: list[RuledOut] = []
        self.warnings: list[str] = []
        self._examined, self._replay, self._total_s = examined, replay, total_s
        self._guilty = [one for one in self._accuse() if self._counts(one)]
        if routing:
            self._judge_routing(routing, replicas)
        self._drop_symptom(Plan({}, even=True, level=True) if routing else _NOTHING)

    def findings(self, hosts: Sequence[str]) -> list[Finding]:
        found = [self._finding(accusation, hosts) for accusation in self._guilty]
        return sorted(found, key=lambda finding: -finding.predicted_speedup)

    def causes_of(self, place: int) -> tuple[str, ...]:
        return tuple(a.cause for a in self._guilty if any(o.place == place for o, _ in a.charged))

    def joint_speedup(self) -> float:
        without_one = (self._others(accusation) for accusation in self._guilty)
        return max(1.0, *map(self._speedup, (_together(self._guilty), *without_one)))

    def _accuse(self) -> list[Accusation]:
        by_cause = defaultdict(list)
        for one in self._examined:
            for charge in one.charges:
                # Moving a clock moves each end of a request's stay by as much.
                if charge.lost_s > 2 * one.replica.error_s * one.requests:
                    by_cause[charge.cause].append((one, charge))
                else:
                    self.warnings.append(
                        f"{charge.cause} on {one.replica.name} is left out: the clocks cannot "
                        f"resolve {duration(charge.lost_s / one.requests)} a request."
                    )
        return [
            Accusation(cause, sorted(charged, key=lambda pair: -pair[1].lost_s))
            for cause, charged in by_cause.items()
        ]

    def _counts(self, accusation: Accusation) -> bool:
        share = accusation.lost_s / self._total_s
        if len(self._examined) == 1 or share >= NOTICEABLE_SHARE:
            return True
        requests = sum(one.requests for one in self._examined)
        placed_s = sum(one.total_s for one in self._examined)
        for one, charge in accusation.charged:
            own_s = one.total_s / one.requests
            others_s = (placed_s - one.total_s) / (requests - one.requests)
            if own_s >= _SLOWER * others_s and charge.lost_s / one.requests >= _OF_EXCESS * (
                own_s - others_s
            ):
                return True
        reason = f"it took {share:.0%} of request time, and made no replica slower than the rest"
        self.ruled_out.append(RuledOut(accusation.cause, reason))
        return False

    def _judge_routing(self, routing: Routing, replicas: Sequence[Replica]) -> None:
        counts, total = routing.requests, routing.requests.sum()
        spread = (
            f"each replica got {counts.min():.0f} to {counts.max():.0f} of {total:.0f} requests"
        )
        favourite = next((o for o in self._examined if o.place == routing.favourite), None)
        if favourite is None:
            by_load = ", and the router gave more to those that were free" * routing.follows_load
            self.ruled_out.append(RuledOut(_ROUTING, spread + by_load))
            return
        sent = f"{counts[favourite.place] / total:.0%} of the requests"
        if (speedup := self._speedup(Plan({}, even=True))) < 1 + NOTICEABLE_SHARE:
            reason = f"{spread}, but even shares would gain nothing at this load"
            self.ruled_out.append(RuledOut(_ROUTING, reason))
            self.warnings.append(
                f"{favourite.replica.name} got {sent}. This load does not fill it."
            )
            return
        idle = [replica.name for replica, count in zip(replicas, counts, strict=True) if not count]
        evidence = f"The router sent it {sent}, where an even share is {1 / len(counts):.0%}."
        if favourite.step_slowness is not None:
            evidence += (
                f" For the same batch its steps take {favourite.step_slowness:.1f} times the usual."
            )
        if idle:
            evidence += (
                f" {len(idle)} replica(s) of the model got none, such as {idle[0]}; the prediction "
                "holds if they are meant to serve this URL, and are as fast."
            )
        charge = Charge(
            "uneven-routing",
            Mend(),
            self._total_s * (1 - 1 / speedup),
            evidence,
            advice="Check the router's weights and health checks. If it routes by the client's "
            "address or a session (ip_hash in nginx), this load counts as few clients; else route "
            "by requests in flight (least_conn).",
            culprit="the router",
            low=1.25,
            high=1 / 1.25,
        )
        self._guilty.append(Accusation(_ROUTING, [(favourite, charge)]))

    def _drop_symptom(self, routed: Plan) -> None:
        """A queue that the router, or a slow replica, brings about."""
        queue = next((a for a in self._guilty if a.cause == "queueing"), None)
        if queue and len(self._guilty) > 1:
            after = self._replay.outlook(self._others(queue) | routed)
            if after.slot_wait_s / after.e2e_s < min(
                NOTICEABLE_SHARE, queue.lost_s / self._total_s / 2
            ):
                self._guilty.remove(queue)
                reason = "a symptom; the replay without the other causes has next to none"
                self.ruled_out.append(RuledOut(queue.cause, reason))

    def _finding(self, accusation: Accusation, hosts: Sequence[str]) -> Finding:
        (worst, charge), plan = accusation.charged[0], accusation.plan()
        replica, more = worst.replica, len(accusation.charged) - 1
        speedup, others = self._speedup(plan), self._others(accusation)
        now, after = self._replay.outlook(_NOTHING), self._replay.outlook(plan)
        low, high = (self._speedup(accusation.plan(bound)) for bound in ("low", "high"))
        return Finding(
            cause=accusation.cause,
            lost_share=accusation.lost_s / self._total_s,
            lost_seconds=accusation.lost_s,
            evidence=charge.evidence + f" {more} more replica(s) have it too." * bool(more),
            advice=charge.advice,
            predicted_speedup=speedup,
            predicted_speedup_low=max(min(low, speedup) / _ROUTER_ERROR, min(speedup, 1.0)),
            predicted_speedup_high=max(high, speedup) * _ROUTER_ERROR,
            predicted_ttft_speedup=now.ttft_s / after.ttft_s,
            speedup_after_other_fixes=self._speedup(others | plan) / self._speedup(others),
            culprit=charge.culprit,
            replica=replica.name,
            host=hosts[replica.shown.part.host] or None,
            rank=replica.odd.number if replica.odd and charge.of_odd_rank else None,
        )

    def _others(self, accusation: Accusation) -> Plan:
        return _together(other for other in self._guilty if other is not accusation)

    def _speedup(self, plan: Plan) -> float:
        return self._replay.outlook(_NOTHING).e2e_s / self._replay.outlook(plan).e2e_s


def _together(accusations: Iterable[Accusation]) -> Plan:
    return functools.reduce(operator.or_, (one.plan() for one in accusations), _NOTHING)
