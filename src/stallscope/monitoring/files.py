"""Makes a history of files: answers of Prometheus's API, and Grafana's CSV."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from stallscope.errors import InputError
from stallscope.monitoring import counters, grafana, hosts
from stallscope.monitoring.identity import Server, server_of
from stallscope.monitoring.names import UP, is_own, known_as
from stallscope.monitoring.replicas import describe, find_replicas
from stallscope.monitoring.samples import Samples, decode_answer, joined
from stallscope.run.history import HistoryManifest, HistoryRun
from stallscope.run.inputs import open_input
from stallscope.signals.series import Flags, Floats
from stallscope.version import __version__

MAX_FILE_BYTES = 256 * 2**20

_ANSWER = re.compile(
    r'\s*\{\s*"(status|data|error(Type)?)"\s*:.*"(resultType|result|errorType)"', re.DOTALL
)
_QUERY = 'save the answer of /api/v1/query_range for {__name__=~"vllm:.*"}, or the like'
_HEAD_CHARACTERS = 2**20


def has_series(path: Path) -> bool:
    """Whether the file is for `read_files`. A pasted log may hold some other table of times."""
    header = _header(head := _head(path))
    return bool(_ANSWER.match(head[:4096]) or (header and grafana.names_series(header)))


def is_table(path: Path) -> bool:
    """If it has no series, `read_files` says what to export instead."""
    return _header(_head(path)) is not None


def read_files(files: Mapping[str, Path], notes: Sequence[str] = ()) -> HistoryRun:
    """By their names. `notes` become warnings."""
    series, warnings = list[Samples](), list(notes)
    for path in files.values():
        if header := _header(_head(path)):
            own, is_local = grafana.read_table(path, header)
            warnings += ["The CSV's times have no zone, and are shown as if in UTC."] * is_local
        else:
            own = _read_answer(path)
        series += own
    series = joined(series)
    by_server: dict[Server, list[Samples]] = defaultdict(list)
    for one in series:
        by_server[server_of(one)] += [one] * (one.name not in hosts.HOST_NAMES)
    found = find_replicas(one for own in by_server.values() for one in _aligned(own))
    if not found:
        raise InputError(f"no engine has two samples in {', '.join(files)}; {_QUERY}")
    hosts.join_containers(found, series)
    for join, name in (hosts.join_nodes, hosts.NODE_CPU), (hosts.join_gpus, hosts.GPU_CLOCK):
        machines = {one.label("instance") for one in series if one.name == name}
        join(found, series, only=len(machines) == 1 and not any(one.server.pod for one in found))
    times_s = [one.scrapes.time_s for one in found]
    step_s = max(float(np.median(np.concatenate(list(map(np.diff, times_s))))), 1e-3)
    manifest = HistoryManifest(
        versions={"stallscope": __version__},
        files=tuple(files),
        start_s=float(min(own[0] for own in times_s)),
        end_s=float(max(own[-1] for own in times_s)),
        step_s=min(step_s, 1e9),
        scrape_s=min(step_s, 1e9),
        replicas=tuple(describe(found)),
        warnings=tuple(dict.fromkeys(warnings)),
    )
    return HistoryRun(manifest, [one.scrapes for one in found])


def _head(path: Path) -> str:
    with open_input(path, 2**40, tolerant=True) as file:
        return file.text().read(_HEAD_CHARACTERS)


def _header(head: str) -> grafana.Header | None:
    return None if head.lstrip()[:1] in "{[" else grafana.find_header(io.StringIO(head))


def _read_answer(path: Path) -> list[Samples]:
    with open_input(path, MAX_FILE_BYTES, if_large="use `stallscope history`") as file:
        text = file.read_all()
    try:
        answer = decode_answer(text)
        series = list(answer.series(known_as(answer.names(), hosts.HOST_NAMES)))
    except ValueError as error:
        raise InputError(f"{path} is no whole answer of Prometheus's API ({error})") from error
    if answer.data is None:
        raise InputError(f"{path} holds an error of Prometheus: {answer.error[:200]!r}")
    if answer.data.kind != "matrix":
        raise InputError(f"{path} has only one moment; {_QUERY}")
    if answer.names() == {""}:
        raise InputError(f"the series in {path} have no names, as after rate() or sum(); {_QUERY}")
    return series


def _aligned(series: list[Samples]) -> Iterator[Samples]:
    """One server's series at the same times, which separate queries do not give."""
    if not (own := [one for one in series if is_own(one.name)]):
        return
    time_s = max(own, key=lambda one: len(one.time_s)).time_s
    reach_s = float(np.median(np.diff(time_s))) if len(time_s) > 1 else 0
    for one in sorted(own, key=lambda one: -len(one.time_s)):
        outside = (one.time_s < time_s[0] - reach_s / 2) | (one.time_s > time_s[-1] + reach_s / 2)
        time_s = np.union1d(time_s, one.time_s[outside])
    columns = [(one, _resampled(one, time_s, reach_s)) for one in series if one.name != UP]
    kept = _scraped(np.array([values for _, values in columns]))
    yield from (one for one in series if one.name == UP)
    for one, values in columns:
        if (known := kept & ~np.isnan(values)).any():
            yield replace(one, time_s=time_s[known], values=values[known])


def _resampled(series: Samples, time_s: Floats, reach_s: float) -> Floats:
    """Between two samples that are near and do not fall, the value is interpolated."""
    if np.isin(series.time_s, time_s).all():
        return counters.at_times(series, time_s)
    before = (np.searchsorted(series.time_s, time_s, "right") - 1).clip(min=0)
    after = (before + 1).clip(max=len(series.time_s) - 1)
    falls = series.values[after] < series.values[before]
    values = np.where(falls, series.values[before], np.interp(time_s, series.time_s, series.values))
    own_s = float(np.median(np.diff(series.time_s))) if len(series.time_s) > 1 else 0
    return np.where(abs(time_s - series.time_s[before]) <= max(reach_s, own_s), values, np.nan)


def _scraped(values: Floats) -> Flags:
    """A step that is shorter than the scrape interval repeats each sample."""
    changed = np.append(True, (np.diff(np.nan_to_num(values, nan=-1)) != 0).any(axis=0))
    places = np.flatnonzero(changed)
    if len(places) < 4 or (steps := int(np.quantile(np.diff(places[1:]), 0.1))) < 2:
        return np.ones(len(changed), bool)
    # Where nothing changed for long, the last scrape before a change is needed too.
    changed[places[1:][np.diff(places) >= 2 * steps] - steps] = changed[-1] = True
    return changed
