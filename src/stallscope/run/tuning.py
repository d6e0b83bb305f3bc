"""What tuning stores: its table and the measurements behind it. vLLM's plugin imports this."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any

import msgspec

from stallscope.run.manifest import FORMAT_VERSION, Positive

TUNE_COMMAND = "tune"
TABLE_FILE = "table.json"
MAX_TOKENS = 2**20

Tokens = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
Width = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
# Knobs by name, after `up.` or `down.` if for one projection. The engine chooses the others.
Config = dict[str, Any]


class Shape(msgspec.Struct, frozen=True):
    """One GPU's share of a layer of experts."""

    experts: Width
    per_token: Width
    hidden: Width
    inner: Width
    weights: str

    def __str__(self) -> str:
        return (
            f"{self.per_token} of {self.experts} experts, {self.hidden} x {self.inner}, "
            f"{self.weights}"
        )


class Target(msgspec.Struct, frozen=True):
    """Where a table holds. `shape` has the engine's padding."""

    kernel: str
    device: str
    versions: dict[str, str]
    shape: Shape

    def differences(self, found: "Target") -> list[str]:
        pairs = [(self.kernel, found.kernel), (self.device, found.device)]
        pairs += [
            (f"{name} {version}", f"{name} {found.versions.get(name)}")
            for name, version in self.versions.items()
        ]
        pairs.append((str(self.shape), str(found.shape)))
        return [f"it is for {ours}, and this is {other}" for ours, other in pairs if ours != other]


class Range(msgspec.Struct, frozen=True):
    """Both ends count. Without a `config` the engine keeps its default."""

    min_tokens: Tokens
    max_tokens: Tokens | None
    config: Config | None

    def holds(self, tokens: int) -> bool:
        return self.min_tokens <= tokens <= (self.max_tokens or tokens)

    def __str__(self) -> str:
        if self.max_tokens == self.min_tokens:
            return f"{self.min_tokens} token{'s' * (self.min_tokens > 1)}"
        return (
            f"{self.min_tokens} {f'to {self.max_tokens}' if self.max_tokens else 'or more'} tokens"
        )


def range_at(ranges: Sequence[Range], tokens: int) -> Range | None:
    return next((one for one in ranges if one.holds(tokens)), None)


class Table(msgspec.Struct, frozen=True, kw_only=True):
    """`defaults` are the engine's own choices, for a kernel whose file must list every size."""

    format_version: int = FORMAT_VERSION
    target: Target
    table: tuple[Range, ...]
    defaults: tuple[Range, ...] = ()

    @property
    def tuned(self) -> list[Range]:
        return [one for one in self.table if one.config]


class Device(msgspec.Struct, frozen=True):
    """`arch` is Triton's name, as sm90 or gfx942. `shared_bytes` is the limit for one block."""

    arch: str
    shared_bytes: int
    l2_bytes: int


class TuningManifest(msgspec.Struct, frozen=True, kw_only=True):
    """`digest` identifies the search. `ending` is None until the search has ended."""

    format_version: int = FORMAT_VERSION
    command: str = TUNE_COMMAND
    digest: str
    target: Target
    tokens: tuple[Tokens, ...] = ()
    ending: str | None = None
    seconds: float = 0.0
    # The GPUs that screened tiles. `notes` says what happened to a cluster's other GPUs.
    gpus: int = 1
    notes: tuple[str, ...] = ()


class Fault(StrEnum):
    NO_COMPILE = "did not compile"
    NO_LAUNCH = "did not launch"
    CRASHED = "crashed"
    HUNG = "hung"
    WRONG = "gave a wrong result"


class Size(msgspec.Struct, frozen=True, tag="size"):
    """One batch size: each projection's default tile, and the time to read its weights."""

    tokens: Tokens
    defaults: dict[str, Config]
    floors_us: dict[str, Positive]


class Screening(msgspec.Struct, frozen=True, tag="screening"):
    """One projection, timed briefly. An empty `config` is the default."""

    tokens: Tokens
    part: str
    config: Config
    us: Positive | None = None
    fault: Fault | None = None
    detail: str = ""


class LayerTiming(msgspec.Struct, frozen=True, tag="final"):
    """The whole layer, in rounds that alternate with the default's."""

    tokens: Tokens
    config: Config
    us: tuple[Positive, ...] = ()
    default_us: tuple[Positive, ...] = ()
    # The relative error against the reference output.
    error: float | None = None
    fault: Fault | None = None
    detail: str = ""


class DenseTiming(LayerTiming, frozen=True, kw_only=True, tag="dense"):
    """The same of one dense projection, after a small kernel that stands for the norm."""

    matrix: str


Record = Size | Screening | LayerTiming | DenseTiming
