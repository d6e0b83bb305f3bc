"""`manifest.json`: what was asked for, under which conditions, and how the run ended."""

from enum import StrEnum
from typing import Annotated, Literal

import msgspec

from stallscope.run.clock import WallClock
from stallscope.run.model import ModelShape
from stallscope.run.startup import Amount, LogFacts, Setting

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
# With --profile, two runs inside the run.
PROFILE_LOAD = "profile/load"
PROFILE_TRACE = "profile/trace"

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Endpoint = Literal["chat", "completions", "responses", "messages", "embeddings", "rerank"]
# These read several inputs and generate nothing.
POOLING: tuple[Endpoint, ...] = ("embeddings", "rerank")
Arrival = Literal["poisson", "constant", "bursty"]
CacheMode = Literal["auto", "cold", "warm"]
# Empty for a server that does both.
ServingRole = Literal["", "prefill", "decode"]
SloMetric = Literal["ttft", "first_answer", "tpot", "e2e", "chunk_gap"]


class Stage(msgspec.Struct, frozen=True):
    """`concurrency` is the streams of a closed loop, and caps an open one's requests in flight."""

    concurrency: Count | None
    rate_per_s: Positive | None = None
    requests: Count | None = None
    duration_s: float | None = None
    ramp_to_per_s: Positive | None = None
    # Requests are sent at the dataset's own times, sped up by this factor.
    trace_speed: Positive | None = None

    @property
    def closed_loop(self) -> bool:
        return self.rate_per_s is None and self.trace_speed is None


class DatasetFile(msgspec.Struct, frozen=True):
    """Enough to tell whether two runs used the same file. `skipped` rows held no request."""

    name: str
    crc32: int
    rows: int
    skipped: int = 0
    first_skipped: str = ""
    # Columns of text that may be part of a prompt, and were not sent.
    unsent: tuple[str, ...] = ()
    # Whether a request holds an image, audio or video. None if that was not recorded.
    has_media: bool | None = None
    # How many rows were skipped for each reason, in words.
    skipped_for: str = "with no user turn or a length of 0"
    # Where the replay may differ from what the file records.
    notes: tuple[str, ...] = ()


class RequestClass(msgspec.Struct, frozen=True):
    """Lengths are spelled as on the command line. `sampling` keeps only numbers and switches.

    `inputs` are the texts in a request for embeddings or a ranking. Where `stream` is true, a
    dataset's request may still turn it off.
    """

    name: str
    weight: float
    requests: int | None
    model: str | None
    endpoint: Endpoint
    input_tokens: str | None
    output_tokens: str | None
    prefix_tokens: int
    prefixes: int
    turns: int
    think_s: float
    sampling: dict[str, float | bool | None]
    dataset: DatasetFile | None
    stream: bool = True
    inputs: int = 0
    images: int = 0
    image_size: tuple[int, int] | None = None


class Slo(msgspec.Struct, frozen=True):
    """A stage meets it if `share` of its requests succeed within every limit."""

    limits_ms: dict[SloMetric, Positive]
    share: Annotated[float, msgspec.Meta(gt=0, le=1)]


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    """Without a `seed`, the prompts' words were random, and all else was drawn with seed 0."""

    model: str
    arrival: Arrival
    warmup: int
    seed: int | None
    timeout_s: float
    stages: tuple[Stage, ...]
    burstiness: float | None = None
    classes: tuple[RequestClass, ...] = ()
    cache: CacheMode = "auto"
    slo: Slo | None = None
    find_max_rate: bool = False
    # Its one stage is the load that `predict` designs, and not one of the classes.
    fitting: bool = False
    workers: int = 1
    keep_alive: bool = False
    tokenizer: bool = False
    # The prefix of request ids, for an engine that accepts them.
    request_tag: str = ""


class Option(msgspec.Struct, frozen=True):
    """A flag or a variable that is not at the engine's default. `name` is a flag's long name.

    `value` is None if it may be a secret, a path or a prompt, and empty for a switch.
    """

    name: str
    given_as: str
    value: str | None = ""
    default: str | None = None

    def __str__(self) -> str:
        joint = " " if self.given_as.startswith("-") else "="
        return f"{self.given_as}{joint}{self.value}" if self.value else self.given_as


class Server(msgspec.Struct, frozen=True):
    """`output_layer_share` is the part of the weights that only sampled tokens go through."""

    url: str
    engine: str
    version: str | None = None
    models: tuple[str, ...] = ()
    slots: Count | None = None
    output_layer_share: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None
    settings: dict[str, str] = {}
    # How long it took to answer, if stallscope started it.
    ready_after_s: float | None = None
    # These two are known only if the manifest has a `model`.
    tensor_parallel: Count = 1
    speculates: bool = False
    # The engine's own URL, if `url` is that of a proxy.
    metrics_url: str | None = None
    weight_bytes: Amount | None = None
    # Settings reported by the server's API, and slow environment variables of its process.
    in_effect: tuple[Setting, ...] = ()
    # None if its command line was not seen.
    options: tuple[Option, ...] | None = None
    # The versions of its libraries and of the GPU's driver.
    libraries: dict[str, str] = {}
    # Of a replica: the last part of the path or hub name of its weights.
    checkpoint: str | None = None
    # The most that one request may hold, if it lists that with the model.
    context_tokens: Count | None = None


class CpuPeaks(msgspec.Struct, frozen=True):
    """What one of the engine's CPUs reads and multiplies in a second, and what all of them read."""

    bytes_per_s: Positive
    flops_per_s: Positive
    total_bytes_per_s: Positive
    cores: Count


class Hardware(msgspec.Struct, frozen=True):
    """The recording host, which is the server's only if the run has processes."""

    system: str
    cpu_model: str
    cpus: int
    memory_bytes: int
    gpus: tuple[str, ...] = ()
    # The peak bandwidth of the first GPU's memory.
    gpu_bytes_per_s: float | None = None
    # Before and after the load, for an engine without an accelerator.
    cpu_peaks: tuple[CpuPeaks, ...] = ()
    # Likewise for one with an accelerator: what a fixed piece of host work took on its CPUs.
    host_work_us: tuple[Positive, ...] = ()


class Caches(msgspec.Struct, frozen=True):
    prefix: str
    page: str
    compile: str


class MissingSignal(msgspec.Struct, frozen=True):
    """A signal that could not be read, and the step that would make it available."""

    signal: str
    reason: str
    unlock: str

    def __str__(self) -> str:
        return f"{self.signal} ({self.reason}; {self.unlock})"


class Ending(StrEnum):
    COMPLETE = "complete"
    INTERRUPTED = "interrupted"
    SERVER_GONE = "server-gone"
    WRITE_FAILED = "write-failed"
    WORKER_GONE = "worker-gone"
    # The value until the recorder closes the run.
    RECORDER_GONE = "recorder-gone"


class FileChecksum(msgspec.Struct, frozen=True):
    """The size and CRC of what the recorder wrote to a table's file."""

    size_bytes: int = 0
    crc32: int = 0


class Host(msgspec.Struct, frozen=True):
    """A node of the cluster. `lost` says why its recorder stopped early."""

    name: str
    address: str
    lost: str = ""


class Part(msgspec.Struct, frozen=True):
    """A nested run of one replica or load worker, on the clock of host number `host`.

    One that is `lost` ends at `heard_ns`. `left_in` is a folder on that host that may hold more.
    In a run without `hosts`, parts are on the run's own clock, and a lost one was never recorded.
    """

    host: Annotated[int, msgspec.Meta(ge=0)]
    replica: str = ""
    # Whether it is known that every request went to this replica.
    direct: bool = False
    worker: int | None = None
    lost: str = ""
    heard_ns: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    left_in: str = ""
    # The capacity that the user says it has, beside the other replicas'.
    weight: Annotated[float, msgspec.Meta(ge=1e-6, le=1e7)] = 1.0
    role: ServingRole = ""


def part_folder(number: int) -> str:
    return f"parts/{number}"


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
    # With the dtypes that the server uses.
    model: ModelShape | None = None
    log: LogFacts | None = None
    deep: bool = False
    missing: tuple[MissingSignal, ...] = ()
    hosts: tuple[Host, ...] = ()
    parts: tuple[Part, ...] = ()
    ending: Ending = Ending.RECORDER_GONE
    tables: dict[str, FileChecksum] = {}

    @property
    def decoding_model(self) -> ModelShape | None:
        """The model, if a decode step is one forward pass of it with a token for each sequence."""
        return None if self.server.speculates else self.model
