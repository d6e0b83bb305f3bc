"""The load that a user asks for, checked before anything is sent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stallscope.errors import InputError
from stallscope.run.manifest import Stage, Workload

DEFAULT_DURATION_S = 10.0
MAX_IN_FLIGHT = 10_000
MAX_STAGES = 100
_MAX_TOKENS = 10_000_000
_MAX_REQUESTS = 100_000_000
_MAX_RATE_PER_S = 100_000
_MAX_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True, kw_only=True)
class Load:
    """What to send. The defaults are one stream of short requests for ten seconds.

    Each value of `concurrency` is one stage. Without `rate` it is the number of streams, each of
    which sends its next request when the last one ends; with `rate` it caps the requests in flight.
    A stage stops sending after `requests` or `duration` seconds, whichever comes first.
    """

    model: str | None = None
    endpoint: Literal["chat", "completions"] = "chat"
    concurrency: int | Sequence[int] | None = None
    rate: float | None = None
    arrival: Literal["poisson", "constant"] = "poisson"
    requests: int | None = None
    duration: float | None = None
    input_tokens: int = 32
    output_tokens: int = 32
    warmup: int | None = None
    seed: int = 0
    timeout: float = 300.0

    def __post_init__(self) -> None:
        _check_choice("endpoint", self.endpoint, ("chat", "completions"))
        _check_choice("arrival", self.arrival, ("poisson", "constant"))
        levels = _levels(self)
        if not 1 <= len(levels) <= MAX_STAGES:
            raise InputError(f"--concurrency takes 1 to {MAX_STAGES} values")
        for level in levels:
            _check_count("concurrency", level, 1, MAX_IN_FLIGHT)
        _check_count("requests", self.requests, 1, _MAX_REQUESTS)
        _check_count("input-tokens", self.input_tokens, 1, _MAX_TOKENS)
        _check_count("output-tokens", self.output_tokens, 1, _MAX_TOKENS)
        _check_count("warmup", self.warmup, 0, _MAX_REQUESTS)
        _check_count("seed", self.seed, 0, 2**63 - 1)
        _check_positive("rate", self.rate, _MAX_RATE_PER_S)
        _check_positive("duration", self.duration, _MAX_SECONDS)
        _check_positive("timeout", self.timeout, _MAX_SECONDS)
        if self.model is not None and not (self.model and self.model.isprintable()):
            raise InputError(f"--model must be a printable name, not {self.model!r}")


def plan_workload(load: Load, model: str, default_warmup: int) -> Workload:
    unbounded = load.requests is None and load.duration is None
    duration_s = DEFAULT_DURATION_S if unbounded else load.duration
    return Workload(
        model=model,
        endpoint=load.endpoint,
        arrival=load.arrival,
        input_tokens=load.input_tokens,
        output_tokens=load.output_tokens,
        warmup=default_warmup if load.warmup is None else load.warmup,
        seed=load.seed,
        timeout_s=load.timeout,
        stages=tuple(Stage(level, load.rate, load.requests, duration_s) for level in _levels(load)),
    )


def _levels(load: Load) -> Sequence[int | None]:
    if load.concurrency is None:
        return [None if load.rate else 1]
    return load.concurrency if isinstance(load.concurrency, Sequence) else [load.concurrency]


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"--{option} must be {' or '.join(choices)}, not {value!r}")


def _check_count(option: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not (isinstance(value, int) and low <= value <= high):
        raise InputError(f"--{option} must be a whole number from {low} to {high:,}, not {value!r}")


def _check_positive(option: str, value: float | None, high: float) -> None:
    if value is not None and not (math.isfinite(value) and 0 < value <= high):
        raise InputError(f"--{option} must be above 0 and at most {high:,}, not {value}")
