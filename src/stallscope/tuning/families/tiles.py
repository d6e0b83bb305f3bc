"""The sizes of tiles and scales, which the search and the server share. This needs no GPU."""

from stallscope.run.tuning import Config, Shape, Table
from stallscope.tuning.configs import tile_for

# On Hopper the scales are stored for a number of warps, each with this many columns.
ENGINE_WARPS, WARP_COLUMNS = 8, 32
# The elements that share a scale.
GROUP = 32
ONE_TOKEN_ROUTING = "route.lone"

_LARGEST_SIDE = 512


def sides(part: str, shape: Shape) -> tuple[int, int]:
    """The columns of a projection's result, and the depth of its sums."""
    return (2 * shape.inner, shape.hidden) if part == "up" else (shape.hidden, shape.inner)


def padded_scales(rows: int, groups: int) -> tuple[int, int]:
    """Hopper reads scales without a mask, and a stray byte is a NaN. This covers any tile."""
    return rows + -rows % _LARGEST_SIDE, groups + -groups % (_LARGEST_SIDE // GROUP)


def warps_of(tile: Config) -> int:
    """On Hopper, where a tile's width decides them unless it names them."""
    width = tile.get("block_n", ENGINE_WARPS * WARP_COLUMNS)
    return int(tile.get("num_warps", min(width // WARP_COLUMNS, ENGINE_WARPS)))


def layouts_in(table: Table, part: str) -> set[int]:
    tiles = (tile_for(part, one.config or {}) for one in table.tuned)
    return {warps_of(tile) for tile in tiles if tile}
