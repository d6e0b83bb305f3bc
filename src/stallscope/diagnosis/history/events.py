"""Restarts, and what was different after them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from stallscope.diagnosis.history.results import EventKind
from stallscope.run.history import RESTARTED, Fact, HistoryRun

# A rolling update starts the new replica before the old one ends.
_LONGEST_OVERLAP_S = 1800
# The size of a KV cache differs a little from start to start.
_SAME_NUMBER = 0.05


class Happening(NamedTuple):
    time_s: float
    kind: EventKind
    detail: str = ""


def predecessors(run: HistoryRun) -> dict[int, int]:
    """The replica that each one replaced: the last of its group to end about when it began."""
    replicas, replaced = run.manifest.replicas, dict[int, int]()
    spans = [(float(own.time_s[0]), float(own.time_s[-1])) for own in run.scrapes]
    last_s = max(end_s for _, end_s in spans) - 2 * run.manifest.step_s
    free: dict[str, list[int]] = {}
    for place in sorted(range(len(spans)), key=spans.__getitem__):
        group, (start_s, end_s) = free.setdefault(replicas[place].group, []), spans[place]
        by_s = min(start_s + _LONGEST_OVERLAP_S, end_s, last_s)
        if ended := [n for n in group if spans[n][1] < by_s and spans[n][0] < start_s]:
            replaced[place] = min(ended, key=lambda other: abs(spans[other][1] - start_s))
            group.remove(replaced[place])
        group.append(place)
    return replaced


def happenings(run: HistoryRun, place: int, predecessor: int | None) -> list[Happening]:
    replicas, scrapes = run.manifest.replicas, run.scrapes[place]
    restarts = scrapes.column(RESTARTED) > 0
    found = [Happening(float(time_s), EventKind.RESTART) for time_s in scrapes.time_s[restarts]]
    before: Sequence[Fact] = ()
    if predecessor is not None:
        detail, before = f"in place of {replicas[predecessor].name}", replicas[predecessor].facts
        found.append(Happening(float(scrapes.time_s[0]), EventKind.START, detail))
    return sorted([*found, *_changes(before, replicas[place].facts)])


def _changes(before: Sequence[Fact], own: Sequence[Fact]) -> Iterator[Happening]:
    values = {fact.name: fact.value for fact in before}
    for fact in own:
        if not _same(old := values.get(fact.name, fact.value), fact.value):
            kind = EventKind.VERSION if fact.is_version else EventKind.SETTINGS
            yield Happening(fact.time_s, kind, f"{fact.name} from {old} to {fact.value}")
        values[fact.name] = fact.value


def _same(old: str, new: str) -> bool:
    with suppress(ValueError):
        return abs(int(old) - int(new)) <= _SAME_NUMBER * int(old)
    return old == new
