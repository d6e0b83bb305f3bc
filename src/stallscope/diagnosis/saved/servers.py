"""Sorts pages and logs by the server that they are of."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from stallscope.errors import InputError
from stallscope.run.saved import Page, SavedManifest
from stallscope.run.served import Log
from stallscope.signals.pages.series import likeness, series_of
from stallscope.signals.pages.window import Window, open_window

# What tells a replica's name from its siblings': a number, a letter, or Kubernetes' suffixes.
_ORDINAL = re.compile(r"-[a-z\d]{6,10}-[a-z\d]{5}\b|[-_.][a-z]\b|\d+\b|^[a-z]\b")


@dataclass(frozen=True)
class SavedServer:
    """`name` is empty for the only one."""

    window: Window | None = None
    log: Log | None = None
    name: str = ""

    @property
    def engine(self) -> str:
        if self.window:
            return self.window.pages[-1].engine
        return self.log.facts.engine if self.log else "other"

    @property
    def model(self) -> str:
        paged = ", ".join(self.window.pages[-1].models) if self.window else ""
        return paged or (self.log and self.log.stated.model) or ""

    def is_like(self, other: "SavedServer") -> bool:
        """Whether the two should be as fast as each other."""
        if self.engine != other.engine or not (self.log and other.log):
            return False
        ours, theirs = self.log.deployment.weight_bytes, other.log.deployment.weight_bytes
        if ours and theirs and not 0.9 < ours / theirs < 1.1:
            return False
        if self.model and other.model:
            return self.model == other.model
        return _ORDINAL.sub("", self.name) == _ORDINAL.sub("", other.name)


def servers_in(manifest: SavedManifest) -> list[SavedServer]:
    series, logs = series_of(manifest.pages), manifest.every_log
    if len(series) == len(logs) == 1 and series[0][0].engine != logs[0].facts.engine:
        raise InputError(
            f"the files are of different servers: {series[0][0].engine} and {logs[0].facts.engine}"
        )
    servers, left = [], list(logs)
    for pages in series:
        log = _best(pages, logs)
        if log and _best_pages(log, series) is pages:
            left = [one for one in left if one is not log]
        else:
            log = None
        servers.append(SavedServer(open_window(pages), log))
    servers += [SavedServer(log=log) for log in left]
    if len(servers) < 2:
        return servers or [SavedServer()]
    return [replace(one, name=name) for one, name in zip(servers, _names(servers), strict=True)]


def _fit(pages: Sequence[Page], log: Log) -> float:
    same = pages[0].engine == log.facts.engine
    return same * (1 + likeness(pages[-1].file, log.source or log.files[0]))


def _only_best(fits: Sequence[float]) -> int | None:
    best = max(fits, default=0)
    return fits.index(best) if best and fits.count(best) == 1 else None


def _best(pages: Sequence[Page], logs: Sequence[Log]) -> Log | None:
    place = _only_best([_fit(pages, log) for log in logs])
    return None if place is None else logs[place]


def _best_pages(log: Log, series: Sequence[Sequence[Page]]) -> Sequence[Page] | None:
    place = _only_best([_fit(pages, log) for pages in series])
    return None if place is None else series[place]


def _names(servers: Sequence[SavedServer]) -> list[str]:
    """The shortest kind of name that tells them all apart."""
    spellings = []
    for number, one in enumerate(servers, 1):
        file = one.log.files[-1] if one.log else one.window.pages[-1].file if one.window else ""
        source, short = one.log.source if one.log else "", PurePath(file).name
        whole = f"{source} in {file}" if source else file
        parts = source.partition("/")[0] or short, source or short, source or file, whole
        spellings.append((*parts, f"{whole} ({one.engine})", f"{whole} ({number})"))
    return next(list(own) for own in zip(*spellings, strict=True) if len(set(own)) == len(own))
