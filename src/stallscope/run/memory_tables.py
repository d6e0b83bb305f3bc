"""The tables of the host's memory and disks."""

from stallscope.run.tables import Row


class HostMemory(Row, frozen=True):
    """Memory that a driver pinned is in no field of its own: it lowers `available_bytes`."""

    table = "host_memory"
    time_ns: int
    available_bytes: int
    cached_bytes: int
    unevictable_bytes: int
    shared_bytes: int


class ProcessMemory(Row, frozen=True):
    """The first four are proportional (PSS), so they add up over processes that share pages."""

    table = "process_memory"
    time_ns: int
    pid: int
    anonymous_bytes: int
    file_bytes: int
    shared_bytes: int
    swapped_bytes: int
    locked_bytes: int
    pinned_bytes: int


class MappedFile(Row, frozen=True):
    """A large file that the server maps. `loaded_bytes` were not resident at the last sample."""

    table = "mapped_files"
    time_ns: int
    path: str
    size_bytes: int
    resident_bytes: int
    loaded_bytes: int


class Disk(Row, frozen=True):
    """Reads, writes and flushes that a disk completed, and the time that they took."""

    table = "disks"
    time_ns: int
    name: str
    operations: int
    wait_ns: int


class NumaNode(Row, frozen=True):
    """`distances` has one number for each node.

    `engine_bytes` is the engine's memory on this one.
    """

    table = "numa_nodes"
    time_ns: int
    node: int
    cpus: str
    distances: str
    engine_bytes: int


class MemoryTraffic(Row, frozen=True):
    """Bytes that all processes moved to and from the host's memory."""

    table = "memory_traffic"
    time_ns: int
    moved_bytes: int
