"""Parses the header of a GGUF file.

The `gguf` package maps the whole file and takes seconds over a vocabulary, which this skips.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any

from stallscope.errors import InputError
from stallscope.models.store import MAX_HEADER_BYTES, MAX_LAYERS
from stallscope.run.model import Weights

_MAX_ENTRIES = 100_000
_MAX_STRINGS = 4_000_000
_MAX_DIMENSIONS = 4
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))

# By ggml type number: a block's elements, its bytes, and how many of those are scales.
BLOCKS = {
    0: (1, 4, 0),  # F32
    1: (1, 2, 0),  # F16
    2: (32, 18, 2),  # Q4_0
    3: (32, 20, 4),  # Q4_1
    6: (32, 22, 2),  # Q5_0
    7: (32, 24, 4),  # Q5_1
    8: (32, 34, 2),  # Q8_0
    10: (256, 84, 20),  # Q2_K
    11: (256, 110, 14),  # Q3_K
    12: (256, 144, 16),  # Q4_K
    13: (256, 176, 16),  # Q5_K
    14: (256, 210, 18),  # Q6_K
    16: (256, 66, 2),  # IQ2_XXS
    17: (256, 74, 10),  # IQ2_XS
    18: (256, 98, 2),  # IQ3_XXS
    19: (256, 50, 2),  # IQ1_S
    20: (32, 18, 2),  # IQ4_NL
    21: (256, 110, 6),  # IQ3_S
    22: (256, 82, 10),  # IQ2_S
    23: (256, 136, 8),  # IQ4_XS
    24: (1, 1, 0),  # I8
    25: (1, 2, 0),  # I16
    26: (1, 4, 0),  # I32
    27: (1, 8, 0),  # I64
    28: (1, 8, 0),  # F64
    29: (256, 56, 8),  # IQ1_M
    30: (1, 2, 0),  # BF16
    34: (256, 54, 2),  # TQ1_0
    35: (256, 66, 2),  # TQ2_0
    39: (32, 17, 1),  # MXFP4
    40: (64, 36, 4),  # NVFP4
    41: (128, 18, 2),  # Q1_0
}


@dataclass(frozen=True)
class Header:
    """`values` has None for arrays of text, and for those longer than any list of layers."""

    values: dict[str, Any]
    tensors: dict[str, Weights]
    least_file_bytes: int


def read_header(file: IO[bytes], name: str) -> Header:
    if file.read(4) != b"GGUF":
        raise InputError(f"{name} is not a GGUF file, nor named .json or .safetensors")
    reader = _Reader(file, name)
    version, tensor_count, value_count = reader.unpack("IQQ")
    if version not in (2, 3):
        raise InputError(f"{name} is not a little-endian GGUF file of version 2 or 3")
    reader.limit(max(tensor_count, value_count), _MAX_ENTRIES, "entries")
    values = {reader.text(): reader.value() for _ in range(value_count)}
    tensors = {reader.text(): reader.tensor() for _ in range(tensor_count)}
    data_bytes = sum(each.value_bytes + each.scale_bytes for each in tensors.values())
    return Header(values, tensors, reader.position + data_bytes)


class _Reader:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.position = 4
        self._file, self._name = file, name
        self._strings = 0

    def limit(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise InputError(f"{self._name} is damaged, or over the limit of {most:,} {what}")

    def take(self, size: int) -> bytes:
        self.position += size
        self.limit(self.position, MAX_HEADER_BYTES, "bytes of header")
        if len(content := self._file.read(size)) < size:
            raise InputError(f"{self._name} is cut off inside its header; download it again")
        return content

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def text(self) -> str:
        return self.take(*self.unpack("Q")).decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        if kind == _STRING:
            return self.text()
        return self._array() if kind == _ARRAY else self.unpack(self._code(kind))[0]

    def tensor(self) -> Weights:
        (dimensions,) = self.unpack("I")
        self.limit(dimensions, _MAX_DIMENSIONS, "dimensions")
        *shape, kind, _ = self.unpack(f"{dimensions}QIQ")
        if kind not in BLOCKS:
            raise InputError(f"{self._name}: the tensor type {kind} is not understood")
        elements, (block, block_bytes, scale_bytes) = math.prod(shape), BLOCKS[kind]
        if block == 1:
            return Weights(elements, elements * block_bytes)
        blocks = elements // block
        return Weights(0, 0, elements, blocks * (block_bytes - scale_bytes), blocks * scale_bytes)

    def _array(self) -> list[Any] | None:
        kind, count = self.unpack("IQ")
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= MAX_LAYERS:
            return list(self.unpack(f"{count}{self._code(kind)}"))
        else:
            self.take(count * struct.calcsize(f"<{self._code(kind)}"))
        return None

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        self.limit(self._strings, _MAX_STRINGS, "strings")
        # Each read takes a string and the length of the next.
        length = int.from_bytes(self.take(8), "little") if count else 0
        for _ in range(count - 1):
            length = int.from_bytes(self.take(length + 8)[-8:], "little")
        self.take(length)

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise InputError(f"{self._name} has a damaged header: a value has the type {kind}")
        return _SCALARS[kind]
