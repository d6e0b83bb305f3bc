"""What `tune` returns. The field names are the keys of `--json`."""

import msgspec

from stallscope.comparison.agreement import Agreement
from stallscope.comparison.results import Ratio, Verdict
from stallscope.run.tuning import Config, Fault, Range, Target
from stallscope.tuning.ranges import Cliff


class SizeResult(msgspec.Struct, frozen=True, kw_only=True):
    """The whole layer with the table's choice. A sweep has no floor, and may have no default.

    `error` is its distance from the reference output, as a share of that.
    """

    tokens: int
    us: float
    best_us: float
    default_us: float | None = None
    floor_us: float | None = None
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    error: float | None = None


class HeatRow(msgspec.Struct, frozen=True):
    """A tile's best time at each size, whatever the other knobs were."""

    tile: str
    us: tuple[float | None, ...]


class HeatMap(msgspec.Struct, frozen=True):
    """`knobs` name the numbers in a tile. The last three have one entry for each of `tokens`."""

    part: str
    knobs: tuple[str, ...]
    tokens: tuple[int, ...]
    rows: tuple[HeatRow, ...]
    default_tiles: tuple[str | None, ...]
    default_us: tuple[float | None, ...]
    floor_us: tuple[float | None, ...]


class Skipped(msgspec.Struct, frozen=True):
    tokens: int
    config: Config
    fault: Fault
    detail: str


class ServerLoad(msgspec.Struct, frozen=True):
    """`ratio` is the median `metric` with the table over without. `tokens` is the padded batch."""

    load: str
    tokens: int
    metric: str
    ratio: Ratio | None
    verdict: Verdict


class Backend(msgspec.Struct, frozen=True):
    """Another of the engine's back ends. Its `loads` are over those of the table's server."""

    flag: str
    error: str | None
    loads: tuple[ServerLoad, ...]


class Cut(msgspec.Struct, frozen=True):
    min_tokens: int
    max_tokens: int | None
    reason: str


class Validation(msgspec.Struct, frozen=True, kw_only=True):
    """`run` is its experiment. With an `error` the table could not be judged, and is unchanged.

    `untested` are ranges that were kept though no load's batch fell into them. `failures` says
    how many requests failed, if any did.
    """

    run: str
    error: str | None = None
    failures: str | None = None
    loads: tuple[ServerLoad, ...] = ()
    gpu_memory_bytes: Ratio | None = None
    kv_tokens: tuple[int, int] | None = None
    correctness: Agreement | None = None
    confirmed: tuple[str, ...] = ()
    cuts: tuple[Cut, ...] = ()
    untested: tuple[str, ...] = ()
    backends: tuple[Backend, ...] = ()


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    """`variables` apply the table to a server. A search that is not `complete` can go on."""

    run: str | None
    verdict: str
    table: tuple[Range, ...]
    beyond: str
    target: Target | None = None
    sizes: tuple[SizeResult, ...] = ()
    dense: dict[str, tuple[SizeResult, ...]] = {}
    cliffs: tuple[Cliff, ...] = ()
    heat_maps: tuple[HeatMap, ...] = ()
    tried: int = 0
    skipped: tuple[Skipped, ...] = ()
    extra_bytes_per_layer: int = 0
    seconds: float | None = None
    gpus: int | None = None
    complete: bool = True
    validation: Validation | None = None
    variables: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
