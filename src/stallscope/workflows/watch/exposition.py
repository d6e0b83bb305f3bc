"""A watch's figures as a page for Prometheus. The names are public; see docs/watch.md."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stallscope.diagnosis.watch.counters import Totals, take_totals
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.report.plain import printable
from stallscope.version import __version__
from stallscope.workflows.watch.status import Status

_MAX_LABEL_CHARACTERS = 200


class Exposition(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        # Taken once, so that every counter of a page is of the same segments.
        totals = self._status.totals or take_totals(WatchTotals())
        yield from _counters(totals)
        for name, meaning, value in (
            ("server_up", "Whether the watched server or job is there.", self._status.is_up()),
            ("figures_age_seconds", "How far the counters lag.", self._status.age_s),
            ("mixed_replicas", "Whether several replicas answer in turn.", totals.mixed_replicas),
        ):
            yield GaugeMetricFamily(f"stallscope_{name}", meaning, value)
        yield self._info()

    def _info(self) -> Metric:
        server = self._status.server
        engine, model = (server.engine, next(iter(server.models), "")) if server else ("", "")
        labels = ["version", "engine", "model"]
        info = GaugeMetricFamily("stallscope_info", "What is watched.", labels=labels)
        info.add_metric([__version__, engine, printable(model)[:_MAX_LABEL_CHARACTERS]], 1)
        return info


def _counters(totals: Totals) -> Iterator[Metric]:
    yield _by("cause", "lost", "Request-seconds lost to each cause.", totals.lost_s)
    yield _by("cause", "symptom", "The part that only follows another cause.", totals.symptom_s)
    yield _by("state", "budget", "Request-seconds by the engine's state.", totals.state_s)
    for name, meaning, value in (
        ("request_seconds", "All the time that requests spent in the engine.", totals.request_s),
        ("watched_seconds", "Time that was recorded and analysed.", totals.watched_s),
        ("busy_seconds", "The part in which the engine had work.", totals.busy_s),
        ("host_seen_seconds", "The part of that with its threads in view.", totals.host_busy_s),
        ("stalls", "Periods in which the engine lost half its time.", totals.stalls),
    ):
        yield CounterMetricFamily(f"stallscope_{name}", meaning, value)


def _by(label: str, name: str, meaning: str, seconds: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"stallscope_{name}_seconds", meaning, labels=[label])
    for key, value in seconds.items():
        family.add_metric([key], value)
    return family
