"""The conversations of a stage in their order, which depends on nothing but the plan."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec

from stallscope.load.datasets.entries import Entry
from stallscope.load.plan import Plan
from stallscope.load.traffic.arrivals import arrival_offsets_s
from stallscope.load.traffic.mix import Source
from stallscope.run.manifest import Stage

# With a warm cache and no count of requests, a class goes round this many conversations.
WARM_CONVERSATIONS = 64


class Order(msgspec.Struct, frozen=True):
    """A conversation of one or more requests: number `ordinal` of its class."""

    source: Source
    ordinal: int
    turns: int
    offset_s: float = 0.0

    @property
    def entry(self) -> Entry | None:
        dataset = self.source.dataset
        return dataset.entries[self.ordinal % len(dataset.entries)] if dataset else None


def orders(plan: Plan, stage: Stage) -> Iterator[Order]:
    """A closed loop's go on past its duration, since how many fit depends on the server."""
    mixed = _mixed(plan.sources, stage.requests)
    if stage.trace_speed:
        return _within(stage, _at_trace_times(mixed, stage.trace_speed))
    if plan.workload.cache == "warm" and stage.requests is None:
        mixed = map(_going_round, mixed)
    if stage.closed_loop:
        return mixed
    timed = zip(mixed, arrival_offsets_s(plan.workload, stage), strict=False)
    return _within(stage, (Order(o.source, o.ordinal, o.turns, at_s) for o, at_s in timed))


def warm_up_orders(plan: Plan) -> Iterator[Order]:
    """Single requests of each class in turn. A dataset gives its last rows."""
    for index in range(plan.workload.warmup):
        round_number, place = divmod(index, len(plan.sources))
        yield Order(plan.sources[place], -1 - round_number, 1)


def priming_orders(plan: Plan) -> Iterator[Order]:
    """What a warm cache must hold: a class's shared prefixes, or else its first prompts."""
    stage = plan.workload.stages[0]
    if stage.requests or stage.trace_speed:
        wanted = orders(plan, stage)
    else:
        wanted = (Order(s, n, 1) for s in plan.sources for n in range(WARM_CONVERSATIONS))
    yield from (Order(o.source, o.ordinal, 1) for o in wanted if not o.source.spec.prefix_tokens)
    for source in plan.sources:
        if source.spec.prefix_tokens:
            yield from (Order(source, -1 - n, 1) for n in range(source.spec.prefixes))


def _mixed(sources: Sequence[Source], requests: int | None) -> Iterator[Order]:
    """Classes take turns in proportion to their weights, so that a short run has its shares too."""
    credit = [0.0] * len(sources)
    begun, sent = [0] * len(sources), [0] * len(sources)
    unlimited = 2**62

    def room(place: int) -> int:
        return (sources[place].spec.requests or unlimited) - sent[place]

    left = requests or unlimited
    while left and (candidates := [place for place in range(len(sources)) if room(place)]):
        for place in candidates:
            credit[place] += sources[place].spec.weight
        chosen = max(candidates, key=credit.__getitem__)
        credit[chosen] -= sum(sources[place].spec.weight for place in candidates)
        source = sources[chosen]
        entry, turns = Order(source, begun[chosen], 1).entry, source.spec.turns
        turns = min(entry.requests(turns) if entry else turns, room(chosen), left)
        yield Order(source, begun[chosen], turns)
        begun[chosen] += 1
        sent[chosen] += turns
        left -= turns


def _going_round(order: Order) -> Order:
    if order.source.spec.prefix_tokens:
        return order
    return Order(order.source, order.ordinal % WARM_CONVERSATIONS, order.turns)


def _at_trace_times(mixed: Iterator[Order], speed: float) -> Iterator[Order]:
    for order in mixed:
        entries = order.source.dataset.entries if order.source.dataset else []
        if order.ordinal >= len(entries):
            return
        offset_s = ((entries[order.ordinal].time_s or 0) - (entries[0].time_s or 0)) / speed
        yield Order(order.source, order.ordinal, order.turns, offset_s)


def _within(stage: Stage, timed: Iterator[Order]) -> Iterator[Order]:
    # Less a nanosecond, so that rounding does not let in the request that is due at the very end.
    end_s = (stage.duration_s or float("inf")) - 1e-9
    return itertools.takewhile(lambda order: order.offset_s < end_s, timed)
