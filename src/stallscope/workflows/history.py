"""`stallscope.history`, and the stored runs that it writes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from stallscope.comparison.samples import RunSample
from stallscope.comparison.sources.history import sample_history
from stallscope.diagnosis.history.analysis import HistoryAnalysis
from stallscope.diagnosis.history.results import HistoryDiagnosis
from stallscope.errors import InputError
from stallscope.load.options import PathLike
from stallscope.monitoring.client import Client, prometheus_address
from stallscope.monitoring.fetching import Fetcher, Span
from stallscope.monitoring.promql import parse_matches
from stallscope.monitoring.replicas import Found, describe
from stallscope.monitoring.times import Moment, parse_span
from stallscope.run.history import HistoryManifest, HistoryRun, read_history, write_history
from stallscope.run.writer import check_unused, new_run_path
from stallscope.units import clock_time
from stallscope.version import __version__
from stallscope.workflows.pages import run_name, with_page
from stallscope.workflows.watch.window import parse_window

# The span may be slow throughout, so the time before it is read too: as long again, within these.
_LEAD_S = (6 * 3600, 24 * 3600)
# The hosts are read for so many readings on each side of an incident, and of the costliest only.
_MARGIN_STEPS, _MOST_STEPS, _MOST_SPANS = 40, 400, 50


def history(
    url: str,
    *,
    start: Moment | None = None,
    end: Moment | None = None,
    match: Sequence[str] | Mapping[str, str] = (),
    api_key: str | None = None,
    user: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
    out: PathLike | None = None,
    html: bool = True,
    progress: Callable[[str], None] | None = None,
) -> HistoryDiagnosis:
    """Find and explain the slow periods of the engines that the Prometheus at `url` scrapes.

    `start` and `end` are times or how long ago, by default the last 24 hours. `match` has
    `LABEL=VALUE` for the series to take. `api_key` is Prometheus's token, or `user`'s password.
    """
    start_s, end_s = parse_span(start, end, time.time())
    matchers, address = (
        parse_matches(match),
        prometheus_address(url, api_key, user, headers, ca_file),
    )
    path = new_run_path() if out is None else Path(out)
    check_unused(path)
    lead_s = min(max(end_s - start_s, _LEAD_S[0]), _LEAD_S[1])
    client, report = Client(address), progress or (lambda status: None)
    fetcher = Fetcher(client, matchers, (max(start_s - lead_s, 1), end_s), report)
    found = fetcher.replicas()
    times_s = [one.scrapes.time_s for one in found if one.scrapes.time_s[-1] > start_s]
    if not (times_s := [own for own in times_s if own[0] < end_s]):
        raise InputError(
            f"no engine was scraped twice from {clock_time(start_s)} to {clock_time(end_s)}"
        )
    fetcher.add_containers(found)

    def run() -> HistoryRun:
        manifest = HistoryManifest(
            versions={"stallscope": __version__},
            url=address.url,
            start_s=max(start_s, float(min(own[0] for own in times_s))),
            end_s=min(end_s, float(max(own[-1] for own in times_s))),
            step_s=fetcher.step_s,
            scrape_s=fetcher.scrape_s,
            replicas=tuple(describe(found)),
            warnings=tuple(client.warnings),
        )
        return HistoryRun(manifest, [one.scrapes for one in found])

    report("Looking for incidents")
    for replicas, span_s in list(_around_incidents(HistoryAnalysis(run()), found)):
        fetcher.add_machines(replicas, span_s)
    report("Explaining them")
    return store_history(run(), path, html)


def store_history(run: HistoryRun, path: Path, html: bool) -> HistoryDiagnosis:
    write_history(path, run)
    return _diagnose(run, path, path if html else None)


def analyse_history(path: Path, page_directory: Path | None) -> HistoryDiagnosis:
    return _diagnose(read_history(path), path, page_directory)


def sample_span(path: Path, window: str | None) -> RunSample:
    run, name = read_history(path), run_name(path)
    span_s = start_s, end_s = run.manifest.start_s, run.manifest.end_s
    if window is not None:
        from_s, until_s = parse_window(window, start_s, end_s - start_s)
        span_s = start_s + from_s, start_s + until_s
        name += f" from {clock_time(span_s[0])} to {clock_time(span_s[1])}"
    return sample_history(HistoryAnalysis(run, span_s), name)


def _diagnose(run: HistoryRun, path: Path, page_directory: Path | None) -> HistoryDiagnosis:
    result = HistoryAnalysis(run).diagnose(run_name(path))
    return with_page(result, page_directory) if page_directory else result


def _around_incidents(
    analysis: HistoryAnalysis, found: Sequence[Found]
) -> Iterator[tuple[list[Found], Span]]:
    """Spans that touch are read together. Of a long incident, the beginning is enough."""
    step_s, slow = analysis.manifest.step_s, (own for own in analysis.troubles if own[0].timeline)
    spans: list[tuple[float, float, set[int]]] = []
    for own in sorted(slow, key=lambda own: -sum(one.lost_s for one in own))[:_MOST_SPANS]:
        start_s, end_s = min(one.span_s[0] for one in own), max(one.span_s[1] for one in own)
        end_s = min(end_s + _MARGIN_STEPS * step_s, start_s + _MOST_STEPS * step_s)
        spans.append((start_s - _MARGIN_STEPS * step_s, end_s, {one.place for one in own}))
    spans.sort(key=lambda span: span[0])
    while spans:
        start_s, end_s, places = spans.pop(0)
        while spans and spans[0][0] <= end_s:
            _, until_s, more = spans.pop(0)
            end_s, places = max(end_s, until_s), places | more
        yield [found[place] for place in sorted(places)], (start_s, end_s)
