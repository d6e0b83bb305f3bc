"""The tables that the probe fills from inside the engine.

The probe and the recorder may be of different versions, and rows travel between them as arrays.
So a new column goes last, with a default.
"""

from enum import StrEnum

from stallscope.run.tables import UNKNOWN, Row


class ProbeRow(Row, frozen=True, array_like=True):
    pid: int


class EngineMember(ProbeRow, frozen=True):
    """The process schedules or runs the steps of the data-parallel engine `engine_rank`.

    That is the engine's label in the metrics, and 0 for the only one. A front end has no row.
    """

    table = "engine_members"
    engine_rank: int


class Setting(StrEnum):
    SLOTS = "slots"
    STEP_TOKENS = "step_tokens"
    KV_TOKENS = "kv_tokens"
    # 1 if a step is prepared while the one before it runs.
    OVERLAP = "overlap"
    # 1 if the engine was told to use no CUDA graph.
    EAGER = "eager"
    # 0 if prefill and decode never share a step.
    MIXED_STEPS = "mixed_steps"
    PIPELINE_STAGES = "pipeline_stages"
    WEIGHT_BYTES = "weight_bytes"


class EngineSetting(ProbeRow, frozen=True):
    table = "engine_settings"
    name: str
    value: int


class Sequence(ProbeRow, frozen=True):
    """One choice of a request. `name` is the request's id in the engine.

    `options` lists the sampling options that are not at their defaults, as `logprobs=20 top_p=0.9`.
    If `answers` is False, it only prefills the prompt for the choices that follow.
    """

    table = "sequences"
    sequence: int
    name: str
    arrived_ns: int
    prompt_tokens: int
    options: str
    answers: bool = True


class Handover(ProbeRow, frozen=True):
    """The front end sent the sequence `name`, of the request `request`, to the scheduler.

    It is recorded only where the scheduler receives between steps, and so cannot time an arrival.
    """

    table = "handovers"
    name: str
    request: str
    time_ns: int


class BatchMember(ProbeRow, frozen=True):
    """A sequence was in the batch of `steps` consecutive steps, with `tokens` in each."""

    table = "seats"
    sequence: int
    first_step: int
    steps: int
    tokens: int
    prefill: bool


class Preemption(ProbeRow, frozen=True):
    table = "preemptions"
    sequence: int
    step: int


class Step(ProbeRow, frozen=True):
    """The scheduler's side of a step: it schedules the batch, and later processes the outputs.

    `kv_usage` is read only when requests are left `waiting`. `lacked_kv` means that the engine
    itself says they wait for KV cache, which can happen at low usage if much of it is reserved.
    """

    table = "steps"
    step: int
    start_ns: int
    scheduled_ns: int
    collected_ns: int
    end_ns: int
    sequences: int
    prefill_tokens: int
    decode_tokens: int
    waiting: int
    kv_usage: float
    lacked_kv: bool = False


class Graph(StrEnum):
    FULL = "full"
    PIECEWISE = "piecewise"
    EAGER = "eager"


class Execution(ProbeRow, frozen=True):
    """One rank's side of a step.

    The host prepares inputs until `forward_ns`, launches the model until `launched_ns`, and
    launches the sampling from `sample_ns`. The device's times are those of CUDA events recorded at
    `forward_ns`, `launched_ns` and `end_ns`; a host-bound engine has them for only some of its
    graph replays. `run_ns` is the thread's CPU time from the start to the end.
    """

    table = "executions"
    rank: int
    step: int
    graph: str
    start_ns: int
    forward_ns: int
    launched_ns: int
    sample_ns: int
    end_ns: int
    run_ns: int
    device_forward_ns: int = UNKNOWN
    device_launched_ns: int = UNKNOWN
    device_end_ns: int = UNKNOWN
    clock_error_ns: int = UNKNOWN


class PauseKind(StrEnum):
    GC = "gc"
    COMPILE = "compile"
    # Opening or closing a kernel window.
    PROBE = "probe"


class Pause(ProbeRow, frozen=True):
    table = "pauses"
    kind: str
    name: str
    start_ns: int
    end_ns: int


class LoopTick(ProbeRow, frozen=True):
    """A timer in the API server's event loop: how late it fired, and the loop's CPU time."""

    table = "loop_ticks"
    since_ns: int
    time_ns: int
    late_ns: int
    run_ns: int


class StackFrame(ProbeRow, frozen=True):
    """A function as called from the frame `caller`, which has a lower number, or is -1.

    With `of_platform`, its package is a plugin that brings the engine to some hardware.
    """

    table = "stack_frames"
    frame: int
    caller: int
    module: str
    function: str
    of_platform: bool = False


class StackSample(ProbeRow, frozen=True):
    """The innermost frame of the process's loop, or of a job `in_pool`. It stands for the time
    since `since_ns`."""

    table = "stack_samples"
    since_ns: int
    time_ns: int
    frame: int
    in_pool: bool = False


class MemoryPhase(StrEnum):
    LOAD = "load"
    KV_CACHE = "kv-cache"
    GRAPH_CAPTURE = "graph-capture"
    # A KV cache that gets its size only after the warm-up.
    KV_EXTENDED = "kv-extended"
    PREFILL = "prefill"
    DECODE = "decode"


class Memory(ProbeRow, frozen=True):
    """A rank's memory after a phase of start-up, or at a new peak while it serves.

    `outside_bytes` is what the process holds on the GPU beyond the allocator's `reserved_bytes`.
    The KV cache counts as allocated and reserved, even where the engine maps it by itself.
    """

    table = "memory"
    rank: int
    phase: str
    time_ns: int
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    kv_bytes: int
    outside_bytes: int
    pinned_requested_bytes: int
    pinned_taken_bytes: int


class Kernel(ProbeRow, frozen=True):
    """A kernel, or a copy of `copied_bytes`. The kernels of a graph share one `correlation`.

    `threads` are those of the whole grid.
    """

    table = "kernels"
    name: str
    device: int
    stream: int
    correlation: int
    start_ns: int
    end_ns: int
    copied_bytes: int = UNKNOWN
    threads: int = UNKNOWN


class KernelWindow(ProbeRow, frozen=True):
    """An interval in which kernels were traced, which slows the host."""

    table = "kernel_windows"
    trigger: str
    start_ns: int
    end_ns: int
    clock_error_ns: int


class ProbeNotice(ProbeRow, frozen=True):
    """A part of the probe is off, or lost rows."""

    table = "probe_notices"
    part: str
    reason: str


PROBE_TABLES = tuple(ProbeRow.__subclasses__())
