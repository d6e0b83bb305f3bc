"""The rows of a trace's result. The field names are keys of `--json`."""

import msgspec


class CriticalLine(msgspec.Struct, frozen=True):
    phase: str
    state: str
    seconds: float


class Idle(msgspec.Struct, frozen=True):
    """`gaps` counts those in which this reason took the most. Both are summed over the devices."""

    reason: str
    seconds: float
    gaps: int


class Gap(msgspec.Struct, frozen=True):
    """`host` is what ran on the host in its middle, and `before` the operation that ended it."""

    rank: int
    start_s: float
    seconds: float
    reason: str
    host: str | None
    before: str


class KernelLine(msgspec.Struct, frozen=True):
    """`floor_us` is the least that all these launches could take, as far as `floor_from` knows."""

    name: str
    count: int
    total_us: float
    critical_us: float
    family: str
    tile: tuple[int, ...]
    types: tuple[str, ...]
    floor_us: float | None
    floor_from: str | None


class LayerKernel(msgspec.Struct, frozen=True):
    name: str
    per_layer: int
    mean_us: float


class Layer(msgspec.Struct, frozen=True):
    """One of the `count` layers of a usual step. `other_us` is all of the step that is in none."""

    phase: str
    count: int
    layer_us: float
    other_us: float
    kernels: tuple[LayerKernel, ...]


class FusableRun(msgspec.Struct, frozen=True):
    """The same `length` kernels, of which the first few are named, came `count` times."""

    kernels: tuple[str, ...]
    length: int
    count: int
    mean_us: float


class PhaseSteps(msgspec.Struct, frozen=True):
    """A step lasts from the end of the one before it on the device to its own. Medians."""

    phase: str
    count: int
    step_ms: float
    gpu_busy_ms: float
    operations: int
    in_graphs: int


class RankTime(msgspec.Struct, frozen=True):
    """Of its time in collectives, sends and receives, `unsplit_s` had no other rank to compare."""

    rank: int
    exchanges: int
    waiting_s: float
    moving_s: float
    unsplit_s: float
    came_last: int
