"""Facts from a server's log: only numbers and words from fixed lists, never the log's text."""

from enum import StrEnum
from typing import Annotated, Literal

import msgspec

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
CompileCache = Literal["hit", "miss", "disabled"]
# With `random`, no file was read.
WeightSource = Literal["local", "network", "random"]


class Phase(StrEnum):
    IMPORTS = "imports"
    DOWNLOAD = "download"
    WEIGHT_LOAD = "weight-load"
    COMPILE = "compile"
    GRAPH_CAPTURE = "graph-capture"
    WARM_UP = "warm-up"
    OTHER = "other"


class Setting(msgspec.Struct, frozen=True):
    """`asked` is None if it was left to the engine, or is not known.

    `fell_back`: the engine gave up what was asked, or its default. `may_slow`: it can cost time.
    """

    name: str
    in_effect: str
    asked: str | None = None
    fell_back: bool = False
    may_slow: bool = False


class Level(msgspec.Struct, frozen=True):
    mean: float
    max: float


class Reports(msgspec.Struct, frozen=True, kw_only=True):
    """The engine's periodic stats lines. Each `Level` is over the `busy` lines.

    In `queued` of them requests waited for a slot or KV cache, and in `queued_on_full_kv` the KV
    cache was also 90% full. `deferred` requests waited for something else, such as a KV transfer or
    a grammar.
    """

    count: int
    busy: int
    queued: int
    queued_on_full_kv: int
    running: Level
    waiting: Level
    deferred: Level = Level(0, 0)
    kv_usage: Level
    output_tokens_per_s: Level
    prompt_tokens_per_s: Level | None = None


class Timings(msgspec.Struct, frozen=True):
    """Sums over the requests whose times the engine logged."""

    requests: int
    prompt_tokens: int
    prefill_s: float
    output_tokens: int
    decode_s: float


class LogFacts(msgspec.Struct, frozen=True, kw_only=True):
    """Describes the last of the log's `starts`, which is 0 if the log has no start-up line.

    `phases_s` add up to the time from the first line of that start to its last. A phase that the
    log does not show is left out. `answering_after_s` is None if the server never got ready.
    """

    engine: str
    starts: int = 0
    phases_s: dict[Phase, Amount] = {}
    answering_after_s: Amount | None = None
    # Summed over all ranks. A log that lacks the size may give an upper bound.
    weight_bytes: Amount | None = None
    weight_bytes_at_most: Amount | None = None
    weight_source: WeightSource | None = None
    # The part of the weight load that was spent reading the files.
    weight_read_s: Amount | None = None
    # Bytes read from storage until the server was ready, if stallscope started it.
    storage_read_bytes: Amount | None = None
    compile_cache: CompileCache | None = None
    # The part of the compile that traced the model, and whether the cache keeps that too.
    tracing_s: Amount | None = None
    tracing_cached: bool = False
    settings: tuple[Setting, ...] = ()
    # With several data-parallel engines, `reports_by_engine` is filled instead.
    reports: Reports | None = None
    reports_by_engine: dict[str, Reports] = {}
    reports_disabled: bool = False
    # How many inference requests got each HTTP status. One that was `aborted` may have got 200.
    statuses: dict[int, Amount] = {}
    aborted: Amount = 0
    # Whether the engine died of an error, in this start and in how many before it.
    crashed: bool = False
    earlier_crashes: int = 0
    timings: Timings | None = None
    # Not every version logs preemptions, so 0 rules nothing out.
    preemptions: int = 0
    compiles_while_serving: int = 0
    prefix_hit_share: float | None = None

    def every_reports(self) -> dict[str, Reports]:
        """By the engine's rank, which is "" if there is only one engine."""
        return {"": self.reports} if self.reports else self.reports_by_engine
