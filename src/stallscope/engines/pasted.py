"""Reads files that hold logs, /metrics pages and benchmark tables, in any mix."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from stallscope.engines import benchmark_results as benchmarks
from stallscope.engines.logs.collectors import source_of
from stallscope.engines.logs.deployment import add_device, listed_device
from stallscope.engines.logs.lines import lines_in, lines_of, open_log
from stallscope.engines.logs.parts import servers_of
from stallscope.engines.logs.reading import Source, Stretch
from stallscope.engines.saved import PageLines
from stallscope.errors import InputError
from stallscope.run.saved import Page
from stallscope.run.served import Log

_MAX_SOURCES = 256
# Of all series together, so that a run stays small.
_MAX_ROWS = 16384


@dataclass
class Pasted:
    """What has been added so far. Each result comes with its file's name."""

    pages: list[Page] = field(default_factory=list)
    results: list[tuple[str, benchmarks.BenchmarkResult]] = field(default_factory=list)
    _stretches: list[Stretch] = field(default_factory=list)
    _paths: dict[str, Path] = field(default_factory=dict)
    _listed: dict[str, dict[str, None]] = field(default_factory=dict)

    def add(self, path: Path, name: str) -> bool:
        """Whether it held anything that is known."""
        before = len(self.pages), len(self.results), len(self._stretches)
        with open_log(path) as file:
            is_result = benchmarks.RESULT_JSON.search(file.utf8().peek())
        if is_result:
            self.results += [(name, one) for one in benchmarks.read_saved(path)]
            return True
        pages = self._add_text(path, name)
        if found := before != (len(self.pages), len(self.results), len(self._stretches)):
            return found
        pages.refuse_another_exporter()
        return False

    def _add_text(self, path: Path, name: str) -> PageLines:
        sources: dict[str, Source] = {}
        pages, rows = PageLines(name, path.stat().st_mtime), benchmarks.TableLines(name)
        with open_log(path) as file:
            for text in lines_in(file):
                if (source := source_of(text)) not in sources:
                    if len(sources) == _MAX_SOURCES:
                        raise InputError(f"{name} has lines under over {_MAX_SOURCES} names")
                    sources[source] = Source(source)
                if sources[source].read(text) or pages.read(text) or rows.read(text):
                    continue
                if device := listed_device(text):
                    add_device(self._listed, device)
            # A truncated log is still of use, but a truncated page is not.
            self.pages += pages.close(whole=not file.truncated)
        self.results += [(name, one) for one in rows.close()]
        self._stretches += [one for source in sources.values() for one in source.close((name,))]
        self._paths[name] = path
        return pages

    def logs(self) -> list[Log]:
        """One for each server. A log that came in parts is read again as a whole."""
        unique: list[Stretch] = []
        for one in self._stretches:
            if not any(_is_copy(one, other) for other in unique):
                unique.append(one)
        servers = servers_of(unique)
        joined = _joined({n: p for n, p in enumerate(servers) if len(p) > 1}, self._paths)
        logs = [joined.get(n, parts[0].log) for n, parts in enumerate(servers)]
        most = _MAX_ROWS // max(sum(len(log.reports) + 1 for log in logs), 1)
        return [self._finished(log, most) for log in logs]

    def _finished(self, log: Log, most: int) -> Log:
        deployment = log.deployment
        if not deployment.devices and deployment.platform != "cpu" and self._listed:
            deployment = replace(deployment, devices=tuple(self._listed["devices"]))
        reports = {engine: series.thinned(most) for engine, series in log.reports.items()}
        requests = log.requests.thinned(most)
        return replace(log, deployment=deployment, reports=reports, requests=requests)


def _is_copy(one: Stretch, other: Stretch) -> bool:
    return one.span_s == other.span_s and replace(one.log, files=other.log.files) == other.log


def _joined(servers: Mapping[int, list[Stretch]], paths: Mapping[str, Path]) -> dict[int, Log]:
    """Servers whose parts are in the same files share one pass over those."""
    by_files: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, parts in servers.items():
        by_files[tuple(dict.fromkeys(one.log.files[0] for one in parts))].append(number)
    logs = {}
    for files, numbers in by_files.items():
        sources = {n: Source(max(one.log.source for one in servers[n])) for n in numbers}
        own = {(p.log.files[0], p.log.source): sources[n] for n in numbers for p in servers[n]}
        for name in files:
            for text in lines_of(paths[name]):
                if source := own.get((name, source_of(text))):
                    source.read(text)
        for number, source in sources.items():
            engine = servers[number][0].log.facts.engine
            read = (one.log for one in source.close(files) if one.log.facts.engine == engine)
            logs[number] = next(read, servers[number][-1].log)
    return logs
