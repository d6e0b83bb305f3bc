"""Reads a few keys from the JSON around the events. The rest may hold secrets."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec

from stallscope.run.trace_tables import TracedDevice
from stallscope.traces.limits import MAX_TIME_NS
from stallscope.traces.naming import device_name

T = TypeVar("T")
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Base = Annotated[int, msgspec.Meta(ge=0, le=MAX_TIME_NS)]


class Distributed(msgspec.Struct, frozen=True):
    rank: int | None = None
    world_size: _Count | None = None


class _Device(msgspec.Struct, rename="camel"):
    """Before 2022 the second spelling of each pair was written."""

    id: _Count
    name: str = ""
    total_global_mem: _Count | None = None
    compute_major: _Count | None = None
    major: _Count | None = None
    compute_minor: _Count = 0
    minor: _Count = 0
    num_sms: _Count | None = None
    multi_processor_count: _Count | None = None


class Metadata(msgspec.Struct, frozen=True):
    base_ns: int
    distributed: Distributed
    devices: dict[int, TracedDevice]


def read_metadata(data: bytes) -> Metadata:
    """Each value is found by its key, since what users add beside them is often not JSON."""
    text = data.decode(errors="replace")
    devices = _value(text, "(?:device|compute)Properties", list[_Device], list[_Device]())
    return Metadata(
        _value(text, "baseTimeNanoseconds", _Base, 0),
        _value(text, "distributedInfo", Distributed, Distributed()),
        {device.id: _traced(device) for device in devices},
    )


def _value(text: str, key: str, kind: Any, default: T) -> T:
    if found := re.search(rf'"{key}"\s*:\s*', text):
        with suppress(ValueError, msgspec.ValidationError, RecursionError):
            value, _ = json.JSONDecoder(strict=False).raw_decode(text, found.end())
            converted: T = msgspec.convert(value, kind, strict=False)
            return converted
    return default


def _traced(device: _Device) -> TracedDevice:
    major = device.compute_major or device.major
    return TracedDevice(
        device.id,
        device_name(device.name),
        f"{major}.{device.compute_minor or device.minor}" if major else "",
        device.num_sms or device.multi_processor_count,
        device.total_global_mem,
    )
