"""Measurements of a file and of the drive that holds it."""

import msgspec

from stallscope.run.manifest import MissingSignal

READ_BYTES = 4096
DEEP_QUEUE = 64


class ReadLatency(msgspec.Struct, frozen=True):
    mean: float
    p50: float
    p99: float
    p99_9: float
    max: float


class RandomReads(msgspec.Struct, frozen=True):
    """`depth_reached` is the mean number in flight. `submit_share` of the time went to issuing."""

    depth: int
    depth_reached: float
    reads: int
    iops: float
    bytes_per_s: float
    latency_ms: ReadLatency
    submit_share: float


class FileReadings(msgspec.Struct, frozen=True, kw_only=True):
    """`reached_device` is whether Linux counted direct reads of the file as I/O."""

    file: str
    size_bytes: int
    filesystem: str | None
    resident_share: float | None
    tested_bytes: int = 0
    reached_device: bool = False
    reads: tuple[RandomReads, ...] = ()
    missing: tuple[MissingSignal, ...] = ()
