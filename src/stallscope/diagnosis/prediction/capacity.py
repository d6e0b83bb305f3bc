"""How much a fitted server takes: at saturation, and within an objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from stallscope.diagnosis.prediction.results import Bottleneck
from stallscope.diagnosis.prediction.simulation import Demand, Outcome, Server
from stallscope.run.manifest import Slo, Stage
from stallscope.whatif.scheduler import Held

MOST_USERS = 10_000

# Beyond so many, replicas are taken to add as much as these did.
_MOST_SIMULATED = 16
_ROUNDS = 6
_WORTH_RAISING = 1.1
_LOWEST_SHARE = 1 / 1024
_LIMITS: dict[Held, tuple[Bottleneck, str]] = {
    Held.SLOTS: ("slots", "slots"),
    Held.KV_CACHE: ("kv-cache", "kv_tokens"),
    Held.BATCH_TOKENS: ("batch-tokens", "batch_tokens"),
}


@dataclass(frozen=True)
class Traffic:
    """`at_unit_rate` gives so many requests whose conversations begin at one a second.

    A search plays `requests` of them for each replica, and `least` in all.
    """

    at_unit_rate: Callable[[int], Demand]
    requests: int
    least: int = 0

    def at_rate(self, server: Server, rate_per_s: float) -> Demand:
        unit = self._for(server)
        jobs = [structs.replace(j, scheduled_s=j.scheduled_s / rate_per_s) for j in unit.jobs]
        return Demand(Stage(None, rate_per_s), jobs, unit.classes)

    def of_users(self, server: Server, users: int, over_s: float, *, thinking: bool) -> Demand:
        """They begin one after another during `over_s`."""
        unit, jobs, begun = self._for(server, _ROUNDS * users), [], 0
        for job in unit.jobs:
            pause_s = job.turnaround_s * thinking
            jobs.append(
                structs.replace(job, scheduled_s=over_s * begun / users, turnaround_s=pause_s)
            )
            begun += not job.continues
        return Demand(Stage(users), jobs, unit.classes)

    def _for(self, server: Server, conversations: int = 0) -> Demand:
        usual = self.at_unit_rate(self.requests)
        replicas = server.settings.replicas
        return self.at_unit_rate(
            round(max(self.requests * replicas**0.7, conversations * usual.turns, self.least))
        )


@dataclass(frozen=True)
class Saturated:
    """`rate_per_s` counts conversations."""

    outcome: Outcome
    rate_per_s: float
    requests_per_s: float
    tokens_per_s: float


def saturate(server: Server, traffic: Traffic) -> Saturated:
    """Leaves out the start and the end, when the batches are not full."""
    limits, usual = server.engines.limits, traffic.at_unit_rate(traffic.requests)
    length = np.mean([job.prompt_tokens + job.decode_steps / 2 for job in usual.jobs])
    each = min(limits.slots, 2 * limits.kv_tokens / limits.kv_use.held(length) + 1, 1024)
    users = math.ceil(1.25 * each + 1)
    if limits.fails_when_full:
        # More at once than fit would all fail.
        longer = np.quantile([job.prompt_tokens + job.decode_steps for job in usual.jobs], 0.75)
        fitting = max(int(limits.kv_tokens / longer), 1)
        users = fitting if fitting < limits.slots else users
    users = min(users * server.settings.replicas, MOST_USERS)
    outcome = server.serve(traffic.of_users(server, users, 0, thinking=False))
    requests = outcome.requests
    # Work is counted by the tokens decoded, since whole batches may end at one moment.
    from_s, until_s = np.sort(requests.scheduled_s)[[min(users, len(requests) // 4), -1]]
    from_s, until_s = (from_s, until_s) if until_s > from_s else requests.span_s
    log = outcome.log
    during = (log.end_s > from_s) & (log.end_s <= until_s)
    decoded = float((log.steps * log.batch)[during].sum() / max((log.steps * log.batch).sum(), 1))
    share = decoded or float(((requests.last_s > from_s) & (requests.last_s <= until_s)).mean())
    per_s = share * max(int(requests.ok.sum()), 1) / float(until_s - from_s)
    return Saturated(
        outcome, per_s / outcome.demand.turns, per_s, per_s * float(requests.tokens.mean())
    )


def bottleneck(full: Saturated, traffic: Traffic) -> Bottleneck:
    """A limit, if doubling it would help. Otherwise the work that takes most of the time."""
    server, log = full.outcome.server, full.outcome.log
    held_s = np.bincount(log.held.astype(int), log.length_s, len(Held))
    held_s[Held.KV_CACHE] += log.length_s.sum() * server.engines.limits.fails_when_full
    for held in sorted(_LIMITS, key=lambda held: -held_s[held])[:2]:
        name, setting = _LIMITS[held]
        if held_s[held] and (now := getattr(server.settings, setting)):
            raised = replace(
                server, settings=structs.replace(server.settings, **{setting: 2 * now})
            )
            if saturate(raised, traffic).rate_per_s > _WORTH_RAISING * full.rate_per_s:
                return name
    times, prompts = server.engines.times, full.outcome.requests.prompt_tokens
    if (times.request_s + times.tokenizing_s * prompts).sum() > 0.8 * log.length_s.sum():
        return "api-server"
    decode_s = server.model.decode_s(log.batch) + times.sequence_s * log.batch
    decode_s = (decode_s + times.context_s * log.context) * log.steps
    return "decode" if decode_s.sum() > log.length_s.sum() / 2 else "prefill"


def greatest_rate(
    server: Server, traffic: Traffic, slo: Slo, within: float = 1.02, near: float | None = None
) -> float | None:
    """None if even requests that come alone miss the objective."""

    def meets(rate_per_s: float) -> bool:
        return server.serve(traffic.at_rate(server, rate_per_s)).within(slo) >= slo.share

    most = saturate(server, replace(traffic, least=0)).rate_per_s
    high, low = most, min(near or most, most / 1.1)
    while not meets(low):
        if low < most * _LOWEST_SHARE:
            return None
        high, low = low, low * min(low / most, 0.8) ** 0.5
    while high > within * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if meets(middle) else (low, middle)
    return low


def greatest_users(server: Server, traffic: Traffic, slo: Slo, full: Saturated) -> int:
    usual = traffic.at_unit_rate(traffic.requests)
    think_s = sum(job.turnaround_s for job in usual.jobs) / len(usual.jobs) * usual.turns
    alone_s = server.serve(traffic.of_users(server, 1, 0, thinking=False).first(50)).duration_s / 50

    def meets(users: int) -> bool:
        over_s = max(users / full.rate_per_s, alone_s * usual.turns + think_s)
        demand = traffic.of_users(server, users, over_s, thinking=True)
        return server.serve(demand).within(slo) >= slo.share

    low, high = 0, 1
    while high <= MOST_USERS and meets(high):
        low, high = high, min(4 * high, MOST_USERS + (high == MOST_USERS))
    while high > max(low + 1, 1.02 * low):
        middle = (low + high) // 2
        low, high = (middle, high) if meets(middle) else (low, middle)
    return low


def replicas_needed(server: Server, traffic: Traffic, slo: Slo, rate_per_s: float) -> int | None:
    def of(count: int) -> Server:
        return replace(server, settings=structs.replace(server.settings, replicas=count))

    def meets(count: int) -> bool:
        return of(count).serve(traffic.at_rate(of(count), rate_per_s)).within(slo) >= slo.share

    if not (one := greatest_rate(of(1), traffic, slo)):
        return None
    # Replicas that share a queue bear more than each alone, but never more than at saturation.
    least = math.ceil(rate_per_s / saturate(of(1), traffic).rate_per_s)
    most = math.ceil(rate_per_s / one)
    if least > _MOST_SIMULATED or most > 4 * _MOST_SIMULATED:
        several = greatest_rate(of(_MOST_SIMULATED), traffic, slo) or one * _MOST_SIMULATED
        if rate_per_s > several:
            return math.ceil(rate_per_s / several * _MOST_SIMULATED)
        most = _MOST_SIMULATED
    while most < 4 * _MOST_SIMULATED and not meets(most):
        least = most = most + 1
    while least < most:
        middle = (least + most) // 2
        least, most = (least, middle) if meets(middle) else (middle + 1, most)
    return most
