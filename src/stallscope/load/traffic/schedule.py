"""The conversations of a stage in their order, which depends on nothing but the plan."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec

from stallscope.load.datasets.entries import Entry
from stallscope.load.mix import Source
from stallscope.load.plan import Plan
from stallscope.load.traffic.arrivals import arrival_offsets_s
from stallscope.run.manifest import Stage

# With a warm cache and no request count, a class cycles through this many conversations.
WARM_CONVERSATIONS = 64


class Scheduled(msgspec.Struct, frozen=True):
    """A conversation of one or more requests: number `ordinal` of its class."""

    source: Source
    ordinal: int
    turns: int
    offset_s: float = 0.0

    @property
    def entry(self) -> Entry | None:
        dataset = self.source.dataset
        return dataset.entries[self.ordinal % len(dataset.entries)] if dataset else None


def stage_schedule(plan: Plan, stage: Stage) -> Iterator[Scheduled]:
    """A closed loop's schedule has no end in time, since how many fit depends on the server."""
    mixed = _mixed(plan.sources, stage.requests)
    if stage.trace_speed:
        return _within(stage, _at_trace_times(mixed, stage.trace_speed))
    if plan.workload.cache == "warm" and stage.requests is None:
        mixed = map(_cycled, mixed)
    if stage.closed_loop:
        return mixed
    timed = zip(mixed, arrival_offsets_s(plan.workload, stage), strict=False)
    return _within(stage, (Scheduled(o.source, o.ordinal, o.turns, at_s) for o, at_s in timed))


def warm_up_schedule(plan: Plan) -> Iterator[Scheduled]:
    """Single requests of each class in turn. A dataset gives its last rows."""
    for number in range(plan.workload.warmup):
        round_number, index = divmod(number, len(plan.sources))
        yield Scheduled(plan.sources[index], -1 - round_number, 1)


def priming_schedule(plan: Plan) -> Iterator[Scheduled]:
    """What a warm cache must hold: a class's shared prefixes, or else its first prompts."""
    stage = plan.workload.stages[0]
    if stage.requests or stage.trace_speed:
        wanted = stage_schedule(plan, stage)
    else:
        wanted = (Scheduled(s, n, 1) for s in plan.sources for n in range(WARM_CONVERSATIONS))
    yield from (
        Scheduled(o.source, o.ordinal, 1) for o in wanted if not o.source.spec.prefix_tokens
    )
    for source in plan.sources:
        if source.spec.prefix_tokens:
            yield from (Scheduled(source, -1 - n, 1) for n in range(source.spec.prefixes))


def _mixed(sources: Sequence[Source], requests: int | None) -> Iterator[Scheduled]:
    """Weighted round-robin over the classes, so that a short run has the right shares too."""
    credit = [0.0] * len(sources)
    begun, sent = [0] * len(sources), [0] * len(sources)
    unlimited = 2**62

    def requests_left(index: int) -> int:
        return (sources[index].spec.requests or unlimited) - sent[index]

    left = requests or unlimited
    while left and (candidates := [index for index in range(len(sources)) if requests_left(index)]):
        for index in candidates:
            credit[index] += sources[index].spec.weight
        chosen = max(candidates, key=credit.__getitem__)
        credit[chosen] -= sum(sources[index].spec.weight for index in candidates)
        source = sources[chosen]
        entry, turns = Scheduled(source, begun[chosen], 1).entry, source.spec.turns
        turns = min(entry.requests(turns) if entry else turns, requests_left(chosen), left)
        yield Scheduled(source, begun[chosen], turns)
        begun[chosen] += 1
        sent[chosen] += turns
        left -= turns


def _cycled(scheduled: Scheduled) -> Scheduled:
    if scheduled.source.spec.prefix_tokens:
        return scheduled
    return Scheduled(scheduled.source, scheduled.ordinal % WARM_CONVERSATIONS, scheduled.turns)


def _at_trace_times(mixed: Iterator[Scheduled], speed: float) -> Iterator[Scheduled]:
    for scheduled in mixed:
        entries = scheduled.source.dataset.entries if scheduled.source.dataset else []
        if scheduled.ordinal >= len(entries):
            return
        offset_s = ((entries[scheduled.ordinal].time_s or 0) - (entries[0].time_s or 0)) / speed
        yield Scheduled(scheduled.source, scheduled.ordinal, scheduled.turns, offset_s)


def _within(stage: Stage, timed: Iterator[Scheduled]) -> Iterator[Scheduled]:
    # Less a nanosecond, so that rounding does not let in the request that is due at the very end.
    end_s = (stage.duration_s or float("inf")) - 1e-9
    return itertools.takewhile(lambda scheduled: scheduled.offset_s < end_s, timed)
