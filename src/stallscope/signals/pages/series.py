"""Sorts more than two pages into the series of each run of a server."""

import re
from collections.abc import Sequence

from stallscope.errors import InputError
from stallscope.run.saved import Page
from stallscope.signals.pages.pairing import Span, pair


def series_of(pages: Sequence[Page]) -> list[list[Page]]:
    """Two pages are taken as meant for a pair. Of series that fit, the likest name counts."""
    if len(pages) <= 2:
        return [list(pages)] if pages else []
    every: list[list[Page]] = []
    for page in pages:
        fitting = [own for own in every if _is_one_run(own[0], page) and _is_one_run(own[-1], page)]
        if fitting:
            max(fitting, key=lambda own: likeness(own[-1].file, page.file)).append(page)
        else:
            every.append([page])
    return every


def likeness(one: str, other: str) -> float:
    """The share of their words that two names have in common."""
    ours, theirs = (set(re.findall(r"[a-z]+|\d+", name.lower())) for name in (one, other))
    return len(ours & theirs) / max(len(ours | theirs), 1)


def _is_one_run(first: Page, second: Page) -> bool:
    try:
        return pair(first, second)[0] is not Span.SINCE_RESTART
    except InputError:
        return False
