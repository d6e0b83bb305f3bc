"""Sorts the engines' series by replica, and gives each replica one table."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import numpy as np

from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import LAZY, Signal
from stallscope.engines.labels import engine_title, in_engine_order
from stallscope.errors import InputError
from stallscope.monitoring import counters
from stallscope.monitoring.identity import (
    Machine,
    Server,
    machine_of,
    scraper_of,
    server_of,
    shortened,
)
from stallscope.monitoring.names import SCRAPED_AT, UP, Reading, is_own, readings, settings_names
from stallscope.monitoring.samples import Samples
from stallscope.run.history import DOWN_S, RESTARTED, Fact, Replica, Scrapes
from stallscope.signals.series import Flags, Floats

MOST_REPLICAS = 5_000

_VERSION_LABELS = (
    "version",
    "app_kubernetes_io_version",
    "app_version",
    "service_version",
    "image",
)
# The start is worked out from the boot time, which moves by whole seconds as the clock is adjusted.
_SAME_START_S = 2
_MOST_FACTS = 64


@dataclass
class Found:
    """One engine of one server, while it is put together."""

    server: Server
    engine: str
    model: str
    label: str
    series: list[Samples] = field(default_factory=list)
    machine: Machine = field(default_factory=Machine)
    job: str = ""
    facts: list[Fact] = field(default_factory=list)
    scrapes: Scrapes = field(init=False)


def find_replicas(series: Iterable[Samples], scraped_at: Iterable[Samples] = ()) -> list[Found]:
    """Those with two readings. A router has some of an engine's gauges, and no counter."""
    by_server: dict[Server, list[Samples]] = defaultdict(list)
    for one in (*series, *scraped_at):
        by_server[server_of(one)].append(one)
    found = [one for server, own in by_server.items() for one in _engines(server, _one_copy(own))]
    found = [one for one in found if _counts(one)] or found
    check_count(len(found))
    return [one for one in found if _tabulate(one)]


def check_count(replicas: int) -> None:
    if replicas > MOST_REPLICAS:
        raise InputError(
            f"there are over {MOST_REPLICAS:,} replicas in this time; choose some with --match"
        )


def describe(found: Sequence[Found]) -> list[Replica]:
    """A name has only as many parts as it takes to tell the replicas apart."""
    names = [one.server.name or one.engine for one in found]
    parts: list[Callable[[Found], str]] = [
        lambda one: one.server.namespace,
        lambda one: one.server.cluster,
        lambda one: one.server.port if one.server.pod else "",
        lambda one: one.label and engine_title(one.label),
        lambda one: one.model,
        lambda one: one.engine,
    ]
    for part in parts:
        values: dict[str, set[str]] = defaultdict(set)
        for name, one in zip(names, found, strict=True):
            values[name].add(part(one))
        names = [
            f"{name} {part(one)}".strip() if len(values[name]) > 1 else name
            for name, one in zip(names, found, strict=True)
        ]
    return [
        Replica(
            name=name,
            engine=one.engine,
            model=one.model,
            group=_group(one),
            host=one.machine.name,
            facts=tuple(sorted(one.facts, key=lambda fact: fact.time_s)),
        )
        for name, one in zip(names, found, strict=True)
    ]


def versions_of(series: Iterable[Samples]) -> list[Fact]:
    return [
        Fact(float(one.time_s[0]), label, shortened(value), is_version=True)
        for one in series
        for label in _VERSION_LABELS
        if (value := one.labels.get(label))
    ][:_MOST_FACTS]


def _group(one: Found) -> str:
    """Servers that name no model may serve different ones."""
    server = one.server
    alone = "" if server.pod or one.model else server.name
    return "/".join((one.engine, one.model, one.job, *server[:2], server.workload, alone))


def _one_copy(series: list[Samples]) -> list[Samples]:
    """Of the scraper that has the most. A job that took over from another is no copy."""
    spans: dict[tuple[str, ...], list[Samples]] = defaultdict(list)
    for one in series:
        spans[scraper_of(one)].append(one)
    kept: list[Samples] = []
    for own in sorted(spans.values(), key=lambda own: -sum(len(one.values) for one in own)):
        middle_s = np.median([one.time_s.mean() for one in own])
        if not any(one.time_s[0] <= middle_s <= one.time_s[-1] for one in kept):
            kept += own
    return kept


def _engines(server: Server, series: list[Samples]) -> Iterator[Found]:
    """Data-parallel engines stay apart if each times its own requests. The counters of the whole
    server go to the first."""
    own = [one for one in series if is_own(one.name) and one.name in readings()]
    own = [one for one in own if _model(one)] or own
    kinds = [readings()[one.name][0].engine for one in own]
    labels = [one.label(k.metrics.engine_label or "") for one, k in zip(own, kinds, strict=True)]
    labels = list(map(shortened, labels)) if all(labels) else [""] * len(own)
    engines: dict[tuple[str, str, str], Found] = {}
    for one, kind, label in zip(own, kinds, labels, strict=True):
        key = kind.name, _model(one), label
        engines.setdefault(key, Found(server, *key)).series.append(one)
    taken, first = set(map(id, own)), next(iter(in_engine_order(labels)), "")
    for found in engines.values():
        found.machine = reduce(or_, map(machine_of, found.series))
        found.job = shortened(found.series[0].label("job"))
        found.facts = versions_of(one for one in found.series if one.name == found.series[0].name)
        found.series += [
            one
            for one in series
            if id(one) not in taken and (found.label == first or not _is_counter(one))
        ]
        yield found


def _model(series: Samples) -> str:
    return shortened(series.label("model_name", "model"))


def _is_counter(series: Samples) -> bool:
    return any(not reading.is_gauge for reading in readings().get(series.name, ()))


def _counts(found: Found) -> bool:
    return any(is_own(one.name) and _is_counter(one) for one in found.series)


def _tabulate(found: Found) -> bool:
    """A query repeats a sample until there is a newer one, so only the first of those counts."""
    chosen = _chosen(found)
    own = [series for each in chosen.values() for series, _ in each if is_own(series.name)]
    own = [one for one in own if _model(one) == found.model]
    asked_s = time_s = np.unique(np.concatenate([[], *(one.time_s for one in own)]))
    if stamps := [counters.at_times(one, asked_s) for one in _named(found, SCRAPED_AT)]:
        stamped_s = np.fmax.reduce(stamps)
        time_s = np.maximum.accumulate(np.where(np.isnan(stamped_s), asked_s, stamped_s))
        time_s, first = np.unique(time_s, return_index=True)
        asked_s = asked_s[first]
    if len(time_s) < 2:
        return False
    restarted = _restarts(chosen, asked_s)
    ranks = engine_named(found.engine).metrics.rank_labels
    columns = {
        column: _column(each, ranks, asked_s, restarted)
        for column, each in chosen.items()
        if column != Signal.IDENTITY
    }
    found.scrapes = _with_outages(
        found, asked_s, time_s, columns | {RESTARTED: restarted.astype(float)}
    )
    found.facts += _settings(found)
    found.series = []
    return True


def _named(found: Found, *names: str) -> list[Samples]:
    return [one for one in found.series if one.name in names]


def _chosen(found: Found) -> dict[str, list[tuple[Samples, Reading]]]:
    """For each column, the series that add to it."""
    chosen: dict[str, list[tuple[Samples, Reading]]] = defaultdict(list)
    for one in found.series:
        for reading in readings().get(one.name, ()):
            if reading.engine.name == found.engine and reading.takes(one):
                chosen[reading.column].append((one, reading))
    return chosen


def _restarts(chosen: dict[str, list[tuple[Samples, Reading]]], asked_s: Floats) -> Flags:
    restarted = np.zeros(len(asked_s), bool)
    for series, reading in (pair for each in chosen.values() for pair in each):
        if reading.series.signal is Signal.IDENTITY:
            known = np.flatnonzero(~np.isnan(values := counters.at_times(series, asked_s)))
            restarted[known[1:]] |= abs(np.diff(values[known])) > _SAME_START_S
        elif not (reading.is_gauge or series.per_s) and is_own(series.name):
            # A series that is listed only from its first event on falls later than the others.
            values = counters.at_times(series, asked_s)
            restarted[1:] |= counters.resets(values)[1:] & (
                reading.series.signal not in LAZY or ~np.isnan(values[:-1])
            )
    return restarted


def _column(
    each: list[tuple[Samples, Reading]], ranks: Sequence[str], asked_s: Floats, restarted: Flags
) -> Floats:
    """Ranks report the same requests. An upgrade may change which of the names exists."""
    sums: dict[tuple[int, tuple[str, ...]], Floats] = {}
    for series, reading in each:
        values = read = counters.at_times(series, asked_s)
        if series.per_s:
            # A cell that is missing from a rate is no stall.
            beyond = None if len(each) == 1 else np.nan
            read = np.interp(asked_s, series.time_s, series.values, beyond, beyond)
            values = read * np.diff(asked_s, prepend=asked_s[0])
        elif not reading.is_gauge:
            values = counters.gains(read, restarted, from_zero=reading.series.signal in LAZY)
        key = reading.preference, tuple(map(series.label, ranks))
        values, before = np.where(np.isnan(read), np.nan, values), sums.get(key, np.nan * read)
        added = np.where(np.isnan(before), values, before + np.nan_to_num(values))
        sums[key] = np.fmax(before, values) if reading.column == Signal.KV_USAGE else added
    column = np.nan * asked_s
    for preference in sorted({preference for preference, _ in sums}):
        most = np.fmax.reduce([own for (place, _), own in sums.items() if place == preference])
        column = np.where(np.isnan(column), most, column)
    return column


def _with_outages(
    found: Found, asked_s: Floats, time_s: Floats, columns: dict[str, Floats]
) -> Scrapes:
    """A server that is down at the end gets one more reading, in which nothing is known."""
    if ups := _named(found, UP):
        steps_s = np.unique(np.concatenate([one.time_s for one in ups]))
        down = np.fmax.reduce([counters.at_times(one, steps_s) for one in ups]) == 0
        step_s = Counter(np.diff(steps_s).tolist() or [0.0]).most_common(1)[0][0]
        if down[-1] and steps_s[-1] > asked_s[-1]:
            asked_s, time_s = np.append(asked_s, steps_s[-1]), np.append(time_s, steps_s[-1])
            columns = {name: np.append(values, np.nan) for name, values in columns.items()}
        failed = np.searchsorted(steps_s[down], asked_s, side="right")
        columns = columns | {DOWN_S: step_s * np.diff(failed, prepend=failed[0])}
    known = {name: own for name, own in columns.items() if not np.isnan(own).all()}
    return Scrapes(time_s, {name: own.astype(np.float32) for name, own in known.items()})


def _settings(found: Found) -> list[Fact]:
    shown = engine_named(found.engine).metrics.settings_labels
    return [
        Fact(float(one.time_s[0]), label, shortened(one.labels[label]))
        for one in _named(found, *settings_names())
        for label in shown
        if label in one.labels
    ][:_MOST_FACTS]
