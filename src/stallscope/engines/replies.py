"""Decodes a server's JSON, which may be missing, malformed or of another shape."""

from typing import TypeVar

import msgspec

T = TypeVar("T")


class Version(msgspec.Struct):
    version: str


def decoded(body: bytes | str | None, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(body or b"", type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
