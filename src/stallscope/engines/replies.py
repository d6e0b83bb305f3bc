"""Decodes a server's JSON, which may be missing, malformed or of another shape."""

from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


class Version(msgspec.Struct):
    version: str


class _Listing(msgspec.Struct, Generic[T]):
    data: list[T]


def decoded(body: bytes | str | None, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(body or b"", type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def listed_models(body: bytes | None, kind: type[T]) -> list[T]:
    """The entries of /v1/models."""
    listing = decoded(body, _Listing[kind])  # type: ignore[valid-type]
    return listing.data if listing else []
