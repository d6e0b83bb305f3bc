"""Writes the JSON files of a run."""

from pathlib import Path

import msgspec


def pretty_json(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def replace_file(file: Path, document: object, *, pretty: bool = False) -> None:
    """Atomic: a reader finds the old document or the new one, never a part."""
    draft = file.with_name(f".{file.name}")
    draft.write_bytes(pretty_json(document) if pretty else msgspec.json.encode(document) + b"\n")
    draft.replace(file)
