"""Memoising dictionaries, in which a known key costs no call of Python code."""

import struct
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from stallscope.errors import InputError
from stallscope.traces.limits import MAX_NAME_BYTES, MAX_NAMES

K = TypeVar("K")
_MAX_CACHED = 50_000


class _Codes(dict[K, int]):
    def each(self, keys: Sequence[K]) -> NDArray[np.int32]:
        return np.frombuffer(struct.pack(f"{len(keys)}i", *map(self.__getitem__, keys)), np.int32)


class Lookup(_Codes[K]):
    def __init__(self, compute: Callable[[K], int]) -> None:
        self._compute = compute

    def __missing__(self, key: K) -> int:
        # Keys that hold a memory address are unbounded in number.
        if len(self) >= _MAX_CACHED:
            self.clear()
        self[key] = value = self._compute(key)
        return value


class Numbering(_Codes[str]):
    """Numbers texts from 0, in the order in which they are first looked up."""

    def __init__(self, what: str, limit: int = MAX_NAMES) -> None:
        self._what = what
        self._limit = limit
        self._size_bytes = 0

    def __missing__(self, text: str) -> int:
        self._size_bytes += len(text)
        if len(self) >= self._limit or self._size_bytes > MAX_NAME_BYTES:
            raise InputError(
                f"the traces have more than {self._limit:,} different {self._what}, or more than "
                f"{MAX_NAME_BYTES // 2**20} MiB of them; give fewer or shorter traces"
            )
        self[text] = number = len(self)
        return number
