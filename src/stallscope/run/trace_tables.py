"""The tables of an imported trace. Kernels and copies go into the probe's `Kernel` table.

`pid` numbers the traced processes from 0, since processes of different hosts may share an id.
"""

from enum import IntEnum
from typing import Annotated

import msgspec

from stallscope.run.manifest import FORMAT_VERSION, FileChecksum
from stallscope.run.probe_tables import Kernel
from stallscope.run.tables import UNKNOWN, Int16, Int32, Name, Row
from stallscope.run.trace_options import TraceOptions

TRACE_COMMAND = "trace"
# With a number after it, the name of a graph launch whose kernels were not traced one by one.
GRAPH_PREFIX = "Graph "


class SpanKind(IntEnum):
    # A call of the CUDA or HIP runtime or driver.
    CALL = 0
    OPERATOR = 1
    # `record_function`, a profiler step, or an NVTX range.
    ANNOTATION = 2
    PYTHON = 3
    # The profiler's own overhead, as it reports it.
    OVERHEAD = 4


class HostSpan(Row, frozen=True):
    """A call shares its `correlation` with the kernels and copies that it launched."""

    table = "host_spans"
    pid: Int32
    thread: Int32
    kind: Int16
    name: Name
    start_ns: int
    end_ns: int
    correlation: int = UNKNOWN


class Matmul(Row, frozen=True):
    """An operator that multiplied `batch` matrices of `m` x `k` by as many of `k` x `n`."""

    table = "matmuls"
    pid: Int32
    thread: Int32
    start_ns: int
    end_ns: int
    batch: int
    m: int
    k: int
    n: int
    element_bytes: float


class Message(Row, frozen=True):
    """What is known of the collective, send or receive that starts at `start_ns`.

    That is a kernel, or an annotation such as `gloo:all_reduce`. `size_bytes` is the larger of a
    rank's input and output, and `peer` the rank at the other end of a send or receive.
    """

    table = "messages"
    pid: Int32
    start_ns: int
    operation: Name
    group: Name
    group_size: Int32 = UNKNOWN
    size_bytes: int = UNKNOWN
    peer: Int32 = UNKNOWN


class KernelCounters(Row, frozen=True):
    """One launch under Nsight Compute. Shares are of the device's peak, from 0 to 1."""

    table = "kernel_counters"
    name: Name
    duration_ns: float = UNKNOWN
    dram_bytes: float = UNKNOWN
    dram_share: float = UNKNOWN
    compute_share: float = UNKNOWN
    # Bytes read or written in host memory, over PCIe or a similar link.
    host_bytes: float = UNKNOWN
    occupancy: float = UNKNOWN


TRACE_TABLES: tuple[type[Row], ...] = (Kernel, HostSpan, Matmul, Message, KernelCounters)


class TraceFile(msgspec.Struct, frozen=True):
    """`format` is `pytorch`, `nsight-systems` or `nsight-compute`."""

    name: str
    format: str
    size_bytes: int
    cut_short: bool = False
    # Events that lacked a time, a duration or a name.
    skipped_events: int = 0
    # Python's calls were traced, which slows the host several times over.
    with_stacks: bool = False


class TracedDevice(msgspec.Struct, frozen=True):
    """`architecture` is the compute capability, as `9.0`."""

    index: int
    name: str = ""
    architecture: str = ""
    multiprocessors: int | None = None
    memory_bytes: int | None = None
    bytes_per_s: float | None = None


class TracedProcess(msgspec.Struct, frozen=True):
    """Its index in the manifest is its `pid`. `file` is the index of the file that it is from."""

    file: Annotated[int, msgspec.Meta(ge=0)]
    rank: int | None = None
    world_size: int | None = None
    devices: tuple[TracedDevice, ...] = ()


class TraceManifest(msgspec.Struct, frozen=True, kw_only=True):
    """Times in the tables are Unix nanoseconds if the trace gives its clock's base."""

    format_version: int = FORMAT_VERSION
    command: str = TRACE_COMMAND
    versions: dict[str, str]
    files: tuple[TraceFile, ...]
    processes: tuple[TracedProcess, ...]
    # Files of a folder that were left out, each with the reason.
    left_out: tuple[str, ...] = ()
    question: TraceOptions = TraceOptions()
    tables: dict[str, FileChecksum] = {}
