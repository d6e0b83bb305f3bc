"""What the search asks of its worker. Each request and each answer is one line of JSON."""

import msgspec

from stallscope.run.tuning import Config, Device, Fault, Range, Shape, Target
from stallscope.tuning.dense import Matrix


class Open(msgspec.Struct, frozen=True, tag=True):
    kernel: str
    shape: Shape


class Opened(msgspec.Struct, frozen=True):
    target: Target
    device: Device
    defaults: tuple[Range, ...]
    compilers: int


class Compile(msgspec.Struct, frozen=True, tag=True):
    """Each job has tokens and a configuration. The answer has an `Outcome` for each."""

    jobs: list[tuple[int, Config]]


class Describe(msgspec.Struct, frozen=True, tag=True):
    """The answer is a `Size`."""

    tokens: int


class Screen(msgspec.Struct, frozen=True, tag=True):
    """One that is clearly slower than `best_us` is not timed to the end."""

    tokens: int
    part: str
    config: Config
    best_us: float | None


class Check(msgspec.Struct, frozen=True, tag=True):
    tokens: int
    config: Config


class Compare(msgspec.Struct, frozen=True, tag=True):
    """The answer has the rounds of each configuration."""

    tokens: int
    configs: list[Config]


class TimeDense(msgspec.Struct, frozen=True, tag=True):
    """The answer has a `DenseTiming` for the default and for each candidate."""

    tokens: int
    matrix: Matrix


class Outcome(msgspec.Struct, frozen=True):
    us: float | None = None
    error: float | None = None
    fault: Fault | None = None
    detail: str = ""


class Answer(msgspec.Struct, frozen=True):
    """After a `problem` the worker ends. It is `refused` if that is no fault of the request."""

    value: object = None
    problem: str = ""
    refused: bool = False


Request = Open | Compile | Describe | Screen | Check | Compare | TimeDense


def in_brief(error: BaseException) -> str:
    """Triton's errors quote the source first, and end with the reason."""
    while error.__cause__:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}"[:200]
