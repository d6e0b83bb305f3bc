"""The tables of `--deep`: the CUDA calls, context switches and stacks of the engine's threads."""

from enum import StrEnum

from stallscope.run.tables import Row


class CallKind(StrEnum):
    LAUNCH = "launch"
    GRAPH_LAUNCH = "graph-launch"
    COPY = "copy"
    SYNCHRONISE = "synchronise"


class CudaCall(Row, frozen=True):
    """A call of the CUDA runtime, or of the driver from outside the runtime."""

    table = "cuda_calls"
    tid: int
    name: str
    kind: str
    start_ns: int
    end_ns: int


class OffCpu(Row, frozen=True):
    """A thread was switched out: `preempted` by the process `next_pid`, or `blocked_in` a call.

    `next_pid` is 0 for an idle CPU, and for a process outside the recorder's pid namespace.
    """

    table = "off_cpu"
    tid: int
    start_ns: int
    end_ns: int
    preempted: bool
    next_pid: int
    next_name: str
    blocked_in: str


class Stack(Row, frozen=True):
    """The main thread's frames during a stall, one per line, innermost first.

    `library` is the shared object that it mostly ran in. Reading `native` frames pauses the thread.
    """

    table = "stacks"
    pid: int
    start_ns: int
    end_ns: int
    on_cpu: bool
    library: str
    native: bool
    frames: str
