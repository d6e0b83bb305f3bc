"""Finds the engines in Prometheus, and reads no more of their series than an answer needs."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.engines.engine import Signal
from stallscope.errors import InputError
from stallscope.monitoring import hosts
from stallscope.monitoring.client import Client
from stallscope.monitoring.identity import NODE_LABELS, POD_LABELS
from stallscope.monitoring.names import (
    SCRAPED_AT,
    UP,
    is_own,
    known_as,
    own_names_pattern,
    readings,
)
from stallscope.monitoring.promql import any_of, matcher, selector
from stallscope.monitoring.replicas import Found, check_count, find_replicas
from stallscope.monitoring.samples import NAME, Samples
from stallscope.units import clock_time

Span = tuple[float, float]

# The step grows beyond the scrape interval to keep a history within this many samples.
_MOST_SAMPLES = 7_000_000
_SERIES_OF_A_NAME = 1.4
_SURVEY_POINTS, _LEAST_SURVEY_STEP_S = 48, 300
# A longer list of names would make too long an address.
_MOST_PATTERN = 1_500


class Fetcher:
    """`report` is told what is being read."""

    def __init__(
        self, client: Client, matchers: Sequence[str], span_s: Span, report: Callable[[str], None]
    ) -> None:
        self._client, self._matchers, self._span_s = client, matchers, span_s
        self._report = report
        # Each name as it is stored, to the exporter's own.
        self._names: dict[str, str] = {}
        self._alive, self._only = 1, dict[str, bool]()
        self.scrape_s, self.step_s = 1.0, 1

    def replicas(self) -> list[Found]:
        self._report("Looking for engines")
        self._list_names()
        markers = self._survey()
        # Any service has series such as `up`, so those are asked for by the engines' own labels.
        of_engines = [
            one
            for label in ("job", "instance")
            for one in _among(label, (series.labels.get(label, "") for series in markers))
        ]
        wanted = {n: own for n, own in self._names.items() if own not in hosts.HOST_NAMES}
        series = []
        for done, (stored, name) in enumerate(wanted.items(), 1):
            self._report(f"Reading the engines' series: {done} of {len(wanted)}")
            matchers = [*(self._matchers if is_own(name) else of_engines), *_narrowed(name)]
            query = selector(stored, *matchers)
            if self.step_s >= 2 * self.scrape_s and _is_averaged(name):
                query = f"avg_over_time({query}[{self.step_s}s])"
            series += self._series(query, name, self._span_s)
        for stored in self._markers():
            query = f"timestamp({selector(stored, *self._matchers)})"
            series += self._series(query, SCRAPED_AT, self._span_s)
        return find_replicas(series)

    def add_containers(self, replicas: Sequence[Found]) -> None:
        self._report("Reading cAdvisor's series")
        pods = any_of(one.server.workload for one in replicas if one.server.pod)
        words = any_of(
            w for one in replicas if not one.server.pod for w in hosts.container_words(one)
        )
        choices = [matcher(label, "=~", f"({pods}).*") for label in POD_LABELS * bool(pods)]
        choices += [
            matcher(label, "=~", f".*({words}).*")
            for label in (*hosts.CONTAINER_LABELS, POD_LABELS[0]) * bool(words)
        ]
        hosts.join_containers(replicas, self._of_hosts(hosts.OF_CONTAINERS, choices, self._span_s))

    def add_machines(self, replicas: Sequence[Found], span_s: Span) -> None:
        """A machine has series for each CPU and GPU, so these are read only where needed."""
        self._report(f"Reading the hosts' series around {clock_time(span_s[0])}")
        names = any_of(n for one in replicas for n in one.machine.nodes | one.machine.hosts)
        choices = [matcher("instance", "=~", f"({names})(:[0-9]+)?")] * bool(names)
        choices += [matcher(label, "=~", names) for label in NODE_LABELS * bool(names)]
        pods = any_of(one.server.pod for one in replicas if one.server.pod)
        of_pods = [matcher(label, "=~", pods) for label in ("pod", "exported_pod") * bool(pods)]
        for join, wanted, chosen in (
            (hosts.join_nodes, hosts.OF_NODES, choices),
            (hosts.join_gpus, hosts.OF_GPUS, choices + of_pods),
        ):
            series = self._of_hosts(wanted, chosen, span_s)
            # Under Compose each exporter has a host name of its own, on the one machine.
            if only := not (series or pods) and self._is_of_one_machine(wanted[0], span_s):
                series = self._of_hosts(wanted, [matcher("instance", "!=", "")], span_s)
            join(replicas, series, only=only)

    def _list_names(self) -> None:
        own = "{" + ",".join([matcher(NAME, "=~", own_names_pattern()), *self._matchers]) + "}"
        names = known_as(self._client.names(own, *self._span_s))
        self._names = {stored: name for stored, name in names.items() if is_own(name)}
        if not self._markers():
            raise self._no_engine()
        others = (UP, *hosts.HOST_NAMES, *(name for name in readings() if not is_own(name)))
        listed = self._client.names("{" + matcher(NAME, "=~", any_of(others)) + "}", *self._span_s)
        self._names |= {name: name for name in others if name in listed}

    def _markers(self) -> list[str]:
        """The series that every engine has from its start, and once."""
        return [
            stored
            for stored, name in self._names.items()
            if any(one.series.signal is Signal.RUNNING for one in readings().get(name, ()))
        ]

    def _survey(self) -> list[Samples]:
        """Counts the samples, to narrow the span to where there are some, and to set the step."""
        step_s = max(math.ceil(np.ptp(self._span_s) / _SURVEY_POINTS), _LEAST_SURVEY_STEP_S)
        counts = [
            one
            for stored in self._markers()
            for one in self._client.series(
                f"count_over_time({selector(stored, *self._matchers)}[{step_s}s])",
                stored,
                self._span_s,
                step_s,
            )
        ]
        if not counts:
            raise self._no_engine()
        check_count(len(counts) // 8)
        times_s, alive = np.unique(np.concatenate([c.time_s for c in counts]), return_counts=True)
        first_s, last_s = float(times_s[0]) - step_s, float(times_s[-1])
        # A server that is down at the end still has its `up`.
        self._span_s = max(self._span_s[0], first_s), self._span_s[1]
        self._alive = int(alive.max())
        self.scrape_s = self._scrape_interval(max(counts, key=lambda c: c.values.max()), step_s)
        samples = sum(c.values.sum() for c in counts) * len(self._names) * _SERIES_OF_A_NAME
        steps = max((last_s - first_s) / self.scrape_s * len(self._names), samples) / _MOST_SAMPLES
        self.step_s = max(round(self.scrape_s), 1) * math.ceil(steps)
        return counts

    def _scrape_interval(self, counts: Samples, length_s: int) -> float:
        own = selector(counts.name, *(matcher(n, "=", v) for n, v in counts.labels.items()))
        end_s = float(counts.time_s[counts.values.argmax()])
        raw = self._client.raw(own, counts.name, length_s, end_s)
        gaps_s = np.concatenate([[], *(np.diff(one.time_s) for one in raw)])
        return max(round(float(np.median(gaps_s)), 1), 0.1) if len(gaps_s) else float(length_s)

    def _of_hosts(self, names: Sequence[str], choices: list[str], span_s: Span) -> list[Samples]:
        """The series that fit any of the `choices`."""
        series = []
        for name in filter(self._names.__contains__, names):
            more = [matcher("failure_type", "=", "pgmajfault")] * (name == hosts.FAULTS)
            for some in _batches([selector(name, choice, *more) for choice in choices]):
                query = f"sum without (cpu) ({some})" if name == hosts.NODE_CPU else some
                series += self._series(query, name, span_s)
        return list({(one.name, *sorted(one.labels.items())): one for one in series}.values())

    def _is_of_one_machine(self, name: str, span_s: Span) -> bool:
        if name in self._names and name not in self._only:
            query = f"count(count by (instance) ({selector(name)}))"
            counts = self._series(query, name, (span_s[0], span_s[0]))
            self._only[name] = [one.values.max() for one in counts] == [1]
        return self._only.get(name, False)

    def _series(self, query: str, name: str, span_s: Span) -> list[Samples]:
        return self._client.series(query, name, span_s, self.step_s, 2 * self._alive)

    def _no_engine(self) -> InputError:
        engines = ", ".join(engine.name for engine in WITH_METRICS)
        chosen = " that fit --match" * bool(self._matchers)
        return InputError(
            f"there are no series of an engine ({engines}){chosen} up to "
            f"{clock_time(self._span_s[1])}; check the time, and that Prometheus scrapes the "
            "engine's /metrics"
        )


def _among(label: str, values: Iterable[str]) -> list[str]:
    pattern = any_of(values)
    return [matcher(label, "=~", pattern)] * (len(pattern) <= _MOST_PATTERN)


def _narrowed(name: str) -> list[str]:
    """Leaves out what no signal takes. RE2 cannot look ahead, and a label may be renamed."""
    wheres = [one.series.where for one in readings().get(name, ())]
    labels = set.intersection(*map(set, wheres)) - {"endpoint"} if wheres else set()
    patterns = {label: "|".join(sorted({where[label] for where in wheres})) for label in labels}
    return [matcher(n, "=~", pattern) for n, pattern in patterns.items() if "(?" not in pattern]


def _is_averaged(name: str) -> bool:
    each = readings().get(name, ())
    return any(one.is_gauge and one.series.signal is not Signal.IDENTITY for one in each)


def _batches(selectors: list[str]) -> list[str]:
    batches: list[str] = []
    for one in selectors:
        if batches and len(batches[-1]) + len(one) <= _MOST_PATTERN:
            batches[-1] += f" or {one}"
        else:
            batches.append(one)
    return batches
