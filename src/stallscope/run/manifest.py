"""`manifest.json`: what was asked for, under which conditions, and how the run ended."""

from enum import StrEnum
from typing import Annotated, Literal

import msgspec

from stallscope.run.clock import WallClock

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class Stage(msgspec.Struct, frozen=True):
    """Closed loop without `rate_per_s`; with it, `concurrency` caps the requests in flight."""

    concurrency: Count | None
    rate_per_s: Annotated[float, msgspec.Meta(gt=0)] | None = None
    requests: Count | None = None
    duration_s: float | None = None


class Workload(msgspec.Struct, frozen=True):
    model: str
    endpoint: Literal["chat", "completions"]
    arrival: Literal["poisson", "constant"]
    input_tokens: Count
    output_tokens: Count
    warmup: int
    seed: int
    timeout_s: float
    stages: tuple[Stage, ...]


class Server(msgspec.Struct, frozen=True):
    """`output_layer_share` is the part of the weights that only sampled tokens go through."""

    url: str
    engine: str
    version: str | None = None
    models: tuple[str, ...] = ()
    slots: Count | None = None
    output_layer_share: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None
    settings: dict[str, str] = {}


class Hardware(msgspec.Struct, frozen=True):
    """The recording host, which is the server's only if the run has processes."""

    system: str
    cpu_model: str
    cpus: int
    memory_bytes: int
    gpus: tuple[str, ...] = ()


class Caches(msgspec.Struct, frozen=True):
    prefix: str
    page: str
    compile: str


class Blindspot(msgspec.Struct, frozen=True):
    """A signal that could not be read, and the step that would unlock it."""

    signal: str
    reason: str
    unlock: str


class Ending(StrEnum):
    COMPLETE = "complete"
    INTERRUPTED = "interrupted"
    SERVER_GONE = "server-gone"
    WRITE_FAILED = "write-failed"
    # What a manifest says until the recorder closes it.
    RECORDER_GONE = "recorder-gone"


class Written(msgspec.Struct, frozen=True):
    """What the recorder wrote to a table's file."""

    size_bytes: int = 0
    crc32: int = 0


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    command: str
    started_ns: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    wall_clock: WallClock
    versions: dict[str, str]
    workload: Workload
    server: Server
    hardware: Hardware
    caches: Caches
    missing: tuple[Blindspot, ...] = ()
    ending: Ending = Ending.RECORDER_GONE
    tables: dict[str, Written] = {}
