"""What a log or a benchmark's result says of the time in which a server served."""

from typing import Annotated, Generic, Literal, Self, TypeVar

import msgspec

from stallscope.run.manifest import Count, Option
from stallscope.run.startup import Amount, LogFacts

# Of a long series, runs of so many rows are kept.
RUN_ROWS = 16

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
# `gpu` is one of an unknown maker.
Platform = Literal["cuda", "rocm", "xpu", "gpu", "cpu"]
Row = TypeVar("Row")


class Report(msgspec.Struct, frozen=True, array_like=True):
    """One periodic line: the requests of that moment, and the rates over `seconds` before it.

    `deferred` requests are not among the `waiting`. It `follows` the report before it if no line
    is missing between them and the engine did not say that it was idle.
    """

    running: Amount
    waiting: Amount
    deferred: Amount
    kv_usage: Amount
    output_tokens_per_s: Amount
    prompt_tokens_per_s: Amount = 0
    seconds: Amount = 0
    follows: bool = True
    preemptions: Amount = 0
    kv_tokens: Amount | None = None


class Request(msgspec.Struct, frozen=True, array_like=True):
    """One request's times. An engine that logs only the whole has it in `running_s`.

    `prefilled_tokens` were computed, `reread_tokens` of them although the slot had held them.
    `batch` is the most requests that ran at once meanwhile, or 0 if the log does not show that.
    """

    prefill_s: Amount = 0
    prefilled_tokens: Amount = 0
    decode_s: Amount = 0
    output_tokens: Amount = 0
    running_s: Amount = 0
    waited_s: Amount = 0
    prompt_tokens: Amount = 0
    reread_tokens: Amount = 0
    batch: Amount = 0
    end_s: Amount | None = None


class Series(msgspec.Struct, Generic[Row], frozen=True):
    """`rows` stand for `count`, of which they are evenly spaced runs if there were too many."""

    rows: tuple[Row, ...] = ()
    count: Amount = 0

    @property
    def weight(self) -> float:
        return max(self.count / max(len(self.rows), 1), 1)

    def thinned(self, most: int) -> Self:
        rows = self.rows
        while len(rows) > max(most, RUN_ROWS):
            rows = tuple(row for n, row in enumerate(rows) if not n // RUN_ROWS % 2)
        return msgspec.structs.replace(self, rows=rows)


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    """What sets the time of a step, as far as the log says. Bytes are those of one tensor rank."""

    platform: Platform | None = None
    devices: tuple[str, ...] = ()
    device_memory_bytes: Amount | None = None
    # Given by the user.
    device_bytes_per_s: Annotated[float, msgspec.Meta(ge=1, le=1e30)] | None = None
    tensor_parallel: Count = 1
    weight_bytes: Amount | None = None
    # The bytes are an upper bound, such as one from the model's name.
    weights_estimated: bool = False
    has_experts: bool | None = None
    # The part of the experts, or of all parameters, that a token goes through.
    active_share: Share | None = None
    kv_tokens: Amount | None = None
    kv_bytes: Amount | None = None
    context_tokens: Amount | None = None
    slots: Count | None = None
    # The cache of a recurrent model's states limits them.
    slots_by_state: bool = False
    # Its cache cannot be cut back to a prefix.
    no_rollback: bool = False
    step_tokens: Count | None = None
    # The part of the weights that is on the host beside a GPU.
    host_share: Share = 0
    # Only the size of a buffer shows that, which may also be an embedding table.
    host_share_unsure: bool = False
    # Names of the settings that select slow kernels.
    slow_kernels: tuple[str, ...] = ()
    without_graphs: bool = False
    # Of the drafted tokens. None without speculation.
    accepted_share: Share | None = None
    cpus: Count | None = None
    threads: Count | None = None
    prefill_threads: Count | None = None


class Stated(msgspec.Struct, frozen=True):
    """Filtered as a live server's are. `options` is None without a line of arguments."""

    version: str | None = None
    model: str | None = None
    options: tuple[Option, ...] | None = None


class Log(msgspec.Struct, frozen=True, kw_only=True):
    """One server's lines. `source` is what the log's collector calls it, if anything.

    `facts` are of its last start. The rest is of the last that served, if the settings are alike.
    """

    files: tuple[str, ...]
    source: str = ""
    facts: LogFacts
    stated: Stated = Stated()
    deployment: Deployment = Deployment()
    # By the data-parallel engine's rank.
    reports: dict[str, Series[Report]] = {}
    requests: Series[Request] = Series()


class Benchmark(msgspec.Struct, frozen=True, kw_only=True):
    """One result of a serving benchmark. Times and tokens are the means of a request."""

    file: str
    requests: Amount
    failed: Amount = 0
    duration_s: Amount
    prompt_tokens: Amount
    output_tokens: Amount
    ttft_s: Amount
    decode_s: Amount
    all_at_once: bool = False
