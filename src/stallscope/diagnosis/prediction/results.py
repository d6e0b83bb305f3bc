"""The result of `stallscope predict`. Its fields are the JSON keys."""

from typing import Literal

import msgspec

from stallscope.run.manifest import SloMetric
from stallscope.signals.latency import StageResult
from stallscope.whatif.serving import Routing

Bottleneck = Literal["slots", "kv-cache", "batch-tokens", "prefill", "decode", "api-server"]


class Bounds(msgspec.Struct, frozen=True):
    low: float
    high: float


class Settings(msgspec.Struct, frozen=True):
    """Of each replica. A limit is None if it is not known; the simulation then has none."""

    slots: int | None
    batch_tokens: int | None
    kv_tokens: int | None
    replicas: int = 1
    routing: Routing = "least-requests"
    device: str | None = None
    # Of a GPU's host, as a multiple of the run's. None is the same host.
    host_speed: float | None = None


class MeasuredRange(msgspec.Struct, frozen=True):
    """The steps that were fitted. `context_tokens` is that of a whole batch."""

    least_batch: float
    batch: float
    least_step_tokens: float
    step_tokens: float
    context_tokens: float


class StepFit(msgspec.Struct, frozen=True, kw_only=True):
    """`decode_ms` is by the batch and `prefill_ms` by a step's tokens, both without context.

    `replay_error` is that of the run's own load, simulated: in its median request's time, or in its
    time per token if only counters were recorded.
    """

    source: Literal["streams", "counters"]
    seconds: float
    decode_ms: dict[int, float]
    prefill_ms: dict[int, float]
    context_ms_per_1000_tokens: float
    transit_ms: float
    noise: float
    replay_error: float
    measured_range: MeasuredRange


class Capacity(msgspec.Struct, frozen=True):
    """What all replicas serve of this traffic when requests always wait, and what limits it."""

    requests_per_s: float
    output_tokens_per_s: float
    interval: Bounds
    saturates_first: Bottleneck
    cost_per_million_tokens: float | None


class PredictedStage(StageResult, frozen=True, kw_only=True):
    """`intervals` are by a figure's path, such as `ttft_ms.p99`.

    `load_share` is of the capacity. An `overloaded` stage's waits grow for as long as it lasts.
    """

    intervals: dict[str, Bounds]
    load_share: float
    overloaded: bool
    mean_batch: float
    preemptions: int
    cached_share: float
    outside_measured_range: tuple[str, ...]
    cost_per_million_tokens: float | None


class BestSettings(msgspec.Struct, frozen=True):
    """`flags` are what changes in `command`, which has MODEL if the server's own was not seen."""

    settings: Settings
    max_rate_per_s: float
    flags: tuple[str, ...]
    command: str | None
    outside_measured_range: tuple[str, ...]


class SloPrediction(msgspec.Struct, frozen=True, kw_only=True):
    """`met` is of the stages. A user sends the next request when the last has ended, or after the
    load's think time. `replicas_needed` is for the highest rate among the stages."""

    limits_ms: dict[SloMetric, float]
    share: float
    met: bool
    max_rate_per_s: float | None
    max_rate_interval: Bounds | None
    max_users: int
    for_rate_per_s: float | None
    replicas_needed: int | None
    cost_per_million_tokens: float | None
    outside_measured_range: tuple[str, ...]
    best: BestSettings | None


class CurvePoint(msgspec.Struct, frozen=True):
    """Mean times. A measured one has the label of its stage."""

    output_tokens_per_s: float
    ttft_ms: float
    tpot_ms: float
    e2e_ms: float
    label: str = ""


class Checked(msgspec.Struct, frozen=True):
    """A figure of stage number `stage`. `error` is predicted over measured, less 1."""

    stage: int
    figure: str
    predicted: float
    interval: Bounds
    measured: float
    error: float
    within_interval: bool


class Check(msgspec.Struct, frozen=True):
    run: str
    stages: tuple[StageResult, ...]
    figures: tuple[Checked, ...]


class Prediction(msgspec.Struct, frozen=True, kw_only=True):
    """`fitted_on` is the run that the step costs are from, and `recorded` has its settings.

    With `own_requests`, the load has that run's kinds of request.
    """

    run: str
    fitted_on: str
    engine: str
    model: str
    traffic: str
    own_requests: bool = False
    recorded: Settings
    settings: Settings
    stages: tuple[PredictedStage, ...]
    capacity: Capacity
    slo: SloPrediction | None
    curve: tuple[CurvePoint, ...]
    measured: tuple[CurvePoint, ...]
    fit: StepFit
    check: Check | None = None
    warnings: tuple[str, ...] = ()
