"""What a server's log says. Only numbers and words from our own lists, never the log's text."""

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
    """The engine's periodic lines. The levels are over the `busy` ones.

    In `queued` of them requests waited for room, and in `queued_on_full_kv` the KV cache was 90%
    full too. The `deferred` waited for something else, such as a KV transfer or a grammar.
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
    """Of the last of the log's `starts`; 0 if it begins too late to show one begin.

    `phases_s` add up to the time from the first line of that start to its last. A phase that the
    log does not show is left out. `answering_after_s` is None if the log never gets that far.
    """

    engine: str
    starts: int = 0
    phases_s: dict[Phase, Amount] = {}
    answering_after_s: Amount | None = None
    # Of all ranks. Where the log does not give the size, it may give a bound.
    weight_bytes: Amount | None = None
    weight_bytes_at_most: Amount | None = None
    weight_source: WeightSource | None = None
    # The part of the weight load that went through the files, without what came before and after.
    weight_read_s: Amount | None = None
    # What the processes had read from storage when they first answered, if stallscope started them.
    storage_read_bytes: Amount | None = None
    compile_cache: CompileCache | None = None
    # The part of the compile that traced the model, and whether the cache keeps that too.
    tracing_s: Amount | None = None
    tracing_cached: bool = False
    settings: tuple[Setting, ...] = ()
    # Those of several data-parallel engines are kept apart, by the engine's number.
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
    # Not every version logs them, so 0 rules nothing out.
    preemptions: int = 0
    compiles_while_serving: int = 0
    prefix_hit_share: float | None = None

    def every_reports(self) -> dict[str, Reports]:
        """By the engine's number, which is empty if there is only one."""
        return {"": self.reports} if self.reports else self.reports_by_engine
