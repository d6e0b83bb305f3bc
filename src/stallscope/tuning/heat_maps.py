"""Times by tile and size, few enough to look at."""

import itertools
import re
from collections.abc import Mapping

from stallscope.run.tuning import Config
from stallscope.tuning.ranges import DEFAULT, Times
from stallscope.tuning.results import HeatMap, HeatRow

_SHAPES_A_TILE = re.compile(r"(?i)block|tile|split|^b[mnk]$|^sk$")
_MOST_ROWS, _MOST_SIZES = 24, 32


def heat_map(
    part: str, times: Times, defaults: Mapping[int, Config], floors_us: Mapping[int, float]
) -> HeatMap:
    """`defaults` has the knobs that the default stands for, where they are known."""
    sizes = sorted(times)[:: -(-len(times) // _MOST_SIZES)]
    every = list(dict.fromkeys(knob for n in sizes for key in times[n] for knob, _ in key))
    order = [*next(iter(defaults.values()), {}), *every]
    knobs = sorted(list(filter(_SHAPES_A_TILE.search, every)) or every, key=order.index)

    def label(config: Config) -> str:
        return "x".join(str(config.get(knob, "-")) for knob in knobs if config) or "default"

    best_us: dict[int, dict[str, float]] = {tokens: {} for tokens in sizes}
    for tokens in sizes:
        for key, us in sorted(times[tokens].items(), key=lambda item: item[1]):
            best_us[tokens].setdefault(label(dict(key) or defaults.get(tokens, {})), us)
    marked = [label(defaults.get(n, {})) if DEFAULT in times[n] else None for n in sizes]
    ranked = itertools.chain(marked, *itertools.zip_longest(*best_us.values()))
    tiles = list(dict.fromkeys(filter(None, ranked)))[:_MOST_ROWS]
    return HeatMap(
        part,
        tuple(knobs),
        tuple(sizes),
        tuple(
            HeatRow(tile, tuple(best_us[tokens].get(tile) for tokens in sizes))
            for tile in sorted(tiles, key=lambda tile: [n.zfill(9) for n in tile.split("x")])
        ),
        tuple(marked),
        tuple(times[tokens].get(DEFAULT) for tokens in sizes),
        tuple(map(floors_us.get, sizes)),
    )
