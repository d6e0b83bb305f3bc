"""The tables of the client and the host. Each class is one row type, stored as `<table>.arrows`.

Counters are cumulative, as their source gives them. -1 stands for a value that could not be read.
A column added later needs a default, so that runs without it still open.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, ClassVar

import msgspec

UNKNOWN = -1
# The interval between a thread's samples. 0.1 would alias with the CFS quota's period.
TICK_S = 0.093

# For the tables that have a row for every token, or every event of a trace.
Int32 = Annotated[int, "int32"]
Int16 = Annotated[int, "int16"]
Name = Annotated[str, "dictionary"]


class Row(msgspec.Struct, frozen=True, gc=False):
    table: ClassVar[str]


Emit = Callable[[Row], None]


class Purpose(StrEnum):
    LOAD = "load"
    WARMUP = "warmup"
    PRIMING = "priming"
    BATCH_PROBE = "batch-probe"
    KERNEL_WINDOW = "kernel-window"
    FIELD_CHECK = "field-check"
    TRIAL = "trial"


class Request(Row, frozen=True):
    """Written when a request is sent, so that one in flight at a crash is known.

    The lengths are those requested, with `output_tokens` for each of the `choices`. `shared_tokens`
    of the prompt are meant to be in earlier prompts too. `engine` is the data-parallel engine that
    it was sent to, unless the server chose. The turns of a class's `conversation` share its number.
    `inputs` are the texts to embed or rank.
    """

    table = "requests"
    request: int
    stage: int
    purpose: str
    scheduled_ns: int
    sent_ns: int
    class_name: str = ""
    turn: int = 0
    input_tokens: int = UNKNOWN
    shared_tokens: int = 0
    output_tokens: int = UNKNOWN
    choices: int = 1
    body_bytes: int = UNKNOWN
    engine: str = ""
    trial: int = UNKNOWN
    conversation: int = UNKNOWN
    streamed: bool = True
    inputs: int = 0


class TrialKind(StrEnum):
    # The load's own requests, with or without some of their fields.
    FIELDS = "fields"
    # Raw prompts of a few tokens: as many streams as the load had, or one.
    SHORT_PROMPTS = "short-prompts"
    ONE_STREAM = "one-stream"
    # A chat of one word, whose other tokens are the template's.
    TEMPLATE = "template"


class TrialRound(Row, frozen=True):
    """Requests that were sent together after the load. `without` lists the fields left out."""

    table = "trials"
    trial: int
    kind: str
    without: str = ""


class Refusal(Row, frozen=True):
    """The server rejected an optional `field` of ours, so a new request went without it."""

    table = "refusals"
    request: int
    field: str


class Chunk(Row, frozen=True):
    """One event of a stream, with the number of output tokens that it added to a choice."""

    table = "chunks"
    request: Int32
    time_ns: int
    tokens: Int32
    choice: Int16 = 0


class TokenSource(StrEnum):
    SERVER = "server"
    # The lengths of the lists of logprobs or token ids in the stream.
    TOKEN_LISTS = "token-lists"
    TOKENIZER = "tokenizer"
    CHUNKS = "chunks"


WORKER_LOST = "worker-lost"
RATE_LIMITED = "rate-limited"
# The least that a stream waits, so that a server that refuses at once is not flooded.
REST_AFTER_FAILURE_S = 0.1


class Outcome(Row, frozen=True):
    """How a request ended. `failure` is empty for an answer that finished.

    `answer_ns` is the time of the first token that was not reasoning. `counted_by` is the source of
    `output_tokens`, where that is known. An answer that came in one piece has no chunks, and came
    at `whole_ns`. `hidden_tokens` are reasoning that a stream counted and did not send.
    """

    table = "outcomes"
    request: int
    end_ns: int
    failure: str = ""
    http_status: int = UNKNOWN
    connect_ns: int = UNKNOWN
    prompt_tokens: int = UNKNOWN
    cached_tokens: int = UNKNOWN
    output_tokens: int = UNKNOWN
    server_prefill_ns: int = UNKNOWN
    server_decode_ns: int = UNKNOWN
    answer_ns: int = UNKNOWN
    counted_by: str = TokenSource.SERVER.value
    kernel_stamped: bool = False
    draft_tokens: int = UNKNOWN
    accepted_tokens: int = UNKNOWN
    whole_ns: int = UNKNOWN
    hidden_tokens: int = 0
    retry_after_ns: int = UNKNOWN


class PromptMatch(Row, frozen=True):
    """One of a dataset's first prompts, compared with the most similar earlier one.

    They share a prefix of `matching_chars`, and `repeated_chars` more after it.
    """

    table = "prompt_matches"
    class_name: str
    ordinal: int
    chars: int
    matching_chars: int
    repeated_chars: int


class ClientTime(Row, frozen=True):
    """A load process's CPU time since its last row, and how late its timer then fired."""

    table = "client_times"
    time_ns: int
    stage: int
    worker: int
    elapsed_ns: int
    run_ns: int
    late_ns: int


class Metric(Row, frozen=True):
    """One value of one scrape, read by the server between `asked_ns` and `time_ns`.

    `engine` tells apart the engines of a page that has several.
    """

    table = "metrics"
    asked_ns: int
    time_ns: int
    name: str
    value: float
    engine: str = ""


class Role(StrEnum):
    SERVER = "server"
    FRONTEND = "frontend"
    ENGINE = "engine"
    WORKER = "worker"
    HELPER = "helper"


class Process(Row, frozen=True):
    """A process of the server's tree, written when first seen and when it changes cgroup.

    `engine` is the data-parallel engine that its title names.
    """

    table = "processes"
    time_ns: int
    pid: int
    parent: int
    name: str
    role: str
    cpu_cgroup: str
    uses_accelerator: bool
    engine: str = ""


class ThreadTime(Row, frozen=True):
    """Scheduler counters of one thread. No row means no change."""

    table = "thread_times"
    time_ns: int
    pid: int
    tid: int
    run_ns: int
    wait_ns: int


class ThreadState(Row, frozen=True):
    """Written periodically, and at every sample that finds the thread stopped or blocked."""

    table = "thread_states"
    time_ns: int
    pid: int
    tid: int
    name: str
    state: str
    wchan: str
    cpu: int
    allowed_cpus: str
    voluntary_switches: int
    involuntary_switches: int
    minor_faults: int
    major_faults: int
    read_bytes: int
    written_bytes: int
    system_ns: int = UNKNOWN
    frozen: bool = False


class CgroupCpu(Row, frozen=True):
    """A cgroup that holds a server process, or an ancestor of one."""

    table = "cgroup_cpu"
    time_ns: int
    path: str
    version: int
    quota_us: int
    period_us: int
    periods: int
    throttled_periods: int
    throttled_ns: int


class CgroupMemory(Row, frozen=True):
    table = "cgroup_memory"
    time_ns: int
    path: str
    limit_bytes: int
    used_bytes: int
    limit_hits: int


class Pressure(Row, frozen=True):
    """Pressure stall totals of a v2 cgroup, or of the host where `path` is empty."""

    table = "pressure"
    time_ns: int
    path: str
    resource: str
    some_ns: int
    full_ns: int


class CpuTime(Row, frozen=True):
    table = "cpu_times"
    time_ns: int
    cpu: int
    busy_ns: int
    stolen_ns: int


class RecorderTime(Row, frozen=True):
    """The recorder's own CPU time, so that it is never counted as a competing process."""

    table = "recorder_times"
    time_ns: int
    run_ns: int
    allowed_cpus: str


class Neighbour(Row, frozen=True):
    """CPU time that a process outside the server used between `since_ns` and `time_ns`."""

    table = "neighbours"
    since_ns: int
    time_ns: int
    pid: int
    name: str
    cpu: int
    run_ns: int


class Gpu(Row, frozen=True):
    """An NVML reading of a GPU that the server uses."""

    table = "gpus"
    time_ns: int
    gpu: int
    busy_percent: int
    memory_busy_percent: int
    memory_used_bytes: int
    sm_clock_mhz: int
    power_mw: int
    throttle_reasons: int
    max_sm_clock_mhz: int = UNKNOWN
    power_limit_mw: int = UNKNOWN
    default_power_limit_mw: int = UNKNOWN


class GpuCounters(Row, frozen=True):
    """Means since the last row, from NVML's GPM or a DCGM exporter. Shares are of the peak."""

    table = "gpu_counters"
    time_ns: int
    gpu: int
    source: str
    sm_share: float
    tensor_share: float
    dram_share: float
    pcie_sent_bytes_per_s: float
    pcie_received_bytes_per_s: float


class GpuLink(Row, frozen=True):
    """A GPU's PCIe link, its NUMA node, and the path to each other GPU, such as `1:NV 2:SYS`."""

    table = "gpu_links"
    time_ns: int
    gpu: int
    generation: int
    width: int
    max_generation: int
    max_width: int
    numa_node: int
    peers: str


class GpuProcess(Row, frozen=True):
    """A process on one of the server's GPUs. `busy_percent` is its kernels' share of the time."""

    table = "gpu_processes"
    time_ns: int
    gpu: int
    pid: int
    name: str
    in_server: bool
    memory_bytes: int
    busy_percent: int
