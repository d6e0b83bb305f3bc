"""Sets the replicas of a load side by side: their requests, and a row for each in a few lanes."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from stallscope.diagnosis.overview.engine import ShownEngine
from stallscope.diagnosis.overview.lanes import MOST_ROWS, Lane, side_by_side
from stallscope.signals.series import Ints
from stallscope.units import counted


def bands(ids: Ints, engines: Sequence[ShownEngine]) -> tuple[list[str], Ints]:
    """The names of the bands, and the band of each request."""
    named = [one for one in engines if len(one.request_ids)]
    if not named:
        return [""], np.zeros(len(ids), np.int64)
    names = [one.name for one in named[:MOST_ROWS]]
    names += [counted(len(named) - MOST_ROWS, "other replica"), "replica not known"]
    band = np.full(len(ids), len(names) - 1)
    for place, one in enumerate(named):
        band[np.isin(ids, one.request_ids)] = min(place, MOST_ROWS)
    used, band = np.unique(band, return_inverse=True)
    return [names[place] for place in used], band


def lanes(
    engines: Sequence[ShownEngine], lanes_of: Callable[[ShownEngine], list[Lane]]
) -> list[Lane]:
    named = [one for one in engines if one.name]
    return side_by_side(
        {one.name: lanes_of(one) for one in named[:MOST_ROWS]}, len(named), "replica"
    )


def of_one(name: str, details: Sequence[Lane]) -> list[Lane]:
    return [replace(lane, title=f"{lane.title} of {name}") for lane in details]
