"""The sizes of a kernel's grid, a matmul or a collective, from an event's recorded arguments."""

import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from stallscope.run.tables import UNKNOWN
from stallscope.run.trace_tables import Message
from stallscope.traces.pytorch.events import Args, Event

# The index of the left matrix among each operator's inputs.
MATMULS = {
    "aten::mm": 0,
    "aten::mv": 0,
    "aten::bmm": 0,
    "aten::_scaled_mm": 0,
    "aten::addmm": 1,
    "aten::baddbmm": 1,
}
GLOO_PREFIX = "gloo:"

# Operators give C++ names (`c10::Half`, `long int`), collectives PyTorch's (`Half`, `Long`).
_ELEMENT_BYTES = (
    (r"complex.*double", 16),
    (r"complex.*half", 4),
    (r"double|long|int64|complex", 8),
    (r"half|float16|short|int16", 2),
    (r"float8|float4|char|byte|bool|int8", 1),
    (r"float|\bint\b|int32", 4),
)
_Shape = list[Annotated[int, msgspec.Meta(ge=0, le=2**40)]]
_MAX_SIZE = 2**62


def matmul_size(event: Event) -> tuple[int, int, int, int, float] | None:
    """`batch`, `m`, `k`, `n` and the bytes of an element, if shapes and types were recorded."""
    return _matmul_size(MATMULS[event.name], *_recorded(event.args))


def threads_of(args: Args) -> int:
    return _threads(bytes(args.grid), bytes(args.block))


def kernel_message(event: Event, pid: int, start_ns: int) -> Message:
    args = event.args
    elements = max(_count(args.elements_in, _MAX_SIZE), _count(args.elements_out, _MAX_SIZE))
    group = args.group_name if args.group_name not in (None, "") else args.group_ranks
    return Message(
        pid,
        start_ns,
        str(args.collective),
        "" if group is None else str(group),
        _count(args.group_size),
        _size_bytes(elements, str(args.dtype)),
        max(_count(args.source_rank), _count(args.target_rank)),
    )


def gloo_message(event: Event, pid: int, start_ns: int) -> Message:
    tensors = _tensors(*_recorded(event.args))
    sizes = [_size_bytes(math.prod(shape[:64]), kind) for shape, kind in tensors]
    size_bytes = max(sizes, default=UNKNOWN)
    return Message(pid, start_ns, event.name.removeprefix(GLOO_PREFIX), "", size_bytes=size_bytes)


def _recorded(args: Args) -> tuple[bytes, bytes]:
    shapes = bytes(args.shapes)
    return bytes(args.old_shapes) if shapes == b"null" else shapes, bytes(args.types)


@lru_cache(1024)
def _threads(*sizes: bytes) -> int:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        counts = (math.prod(msgspec.json.decode(size, type=_Shape)[:3]) for size in sizes)
        return min(math.prod(counts), _MAX_SIZE)
    return UNKNOWN


@lru_cache(1024)
def _matmul_size(left: int, shapes: bytes, types: bytes) -> tuple[int, int, int, int, float] | None:
    match _tensors(shapes, types)[left : left + 2]:
        case [([m, k], kind), ([_, n], _)]:
            batch = 1
        case [([m, k], kind), ([_], _)]:
            batch = n = 1
        case [([batch, m, k], kind), ([_, _, n], _)]:
            pass
        case _:
            return None
    if "float4" in kind.lower():
        # Two values are packed into each element of the recorded shape.
        return batch, m, 2 * k, n, 0.5
    element_bytes = _element_bytes(kind)
    return (batch, m, k, n, element_bytes) if element_bytes > 0 else None


def _tensors(shapes: bytes, types: bytes) -> list[tuple[list[int], str]]:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        sizes = msgspec.json.decode(shapes, type=list[_Shape])
        kinds = msgspec.json.decode(types, type=list[str] | None) or [""] * len(sizes)
        return list(zip(sizes, kinds, strict=False))
    return []


@lru_cache(256)
def _element_bytes(kind: str) -> int:
    return next((size for name, size in _ELEMENT_BYTES if re.search(name, kind, re.I)), UNKNOWN)


def _size_bytes(elements: int, kind: str) -> int:
    each = _element_bytes(kind)
    return elements * each if 0 <= elements < _MAX_SIZE // 16 and each > 0 else UNKNOWN


def _count(value: Any, limit: int = 2**31) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (count := int(value)) < limit:
            return count
    return UNKNOWN
