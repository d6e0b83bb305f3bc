"""How the probe and a recorder communicate: through files, in a directory per probed process.

The probe appends frames to numbered segments. When a recorder writes a `ProbeCommand`, the probe
starts a new segment, which begins with all the earlier state that a reader needs.
"""

import secrets
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from stallscope.run.probe_tables import PROBE_TABLES, ProbeRow

PROBE_VARIABLE = "STALLSCOPE_PROBE"
# The process keeps this file open and locked, which is how a recorder finds its directory.
LOCK_FILE = "stallscope-probe.lock"
COMMAND_FILE = "order.json"
MAX_FRAME_BYTES = 64 * 2**20
MOST_STACKS_S = 300.0

_LENGTH = struct.Struct("<I")
_SUFFIX = ".frames"
_DECODERS = {
    row_type.table: msgspec.msgpack.Decoder(list[row_type])  # type: ignore[valid-type]
    for row_type in PROBE_TABLES
}


class ProbeCommand(msgspec.Struct, frozen=True):
    """`kernels` asks for a kernel trace `now`, or for one at each of the next few `stalls`.

    Stacks are sampled for `stacks_s`, so that a recorder that was killed leaves none running.
    """

    recording: bool = True
    kernels: str = ""
    stacks_s: float = 0.0
    token: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))


def send_command(directory: Path, order: ProbeCommand) -> None:
    draft = directory / f".{order.token}"
    with draft.open("xb") as file:
        file.write(msgspec.json.encode(order))
    # The server may run as another user.
    draft.chmod(0o644)
    draft.replace(directory / COMMAND_FILE)


def segment_path(directory: Path, number: int) -> Path:
    return directory / f"{number}{_SUFFIX}"


def segment_numbers(directory: Path) -> list[int]:
    stems = (path.stem for path in directory.glob(f"*{_SUFFIX}"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def encode_frame(rows: Iterable[ProbeRow]) -> bytes:
    tables: dict[str, list[ProbeRow]] = {}
    for row in rows:
        tables.setdefault(row.table, []).append(row)
    body = msgspec.msgpack.encode(tables)
    return _LENGTH.pack(len(body)) + body if tables else b""


def take_frames(buffer: bytearray) -> list[ProbeRow]:
    """Removes the whole frames from `buffer`. Tables that this version cannot read are skipped.

    Raises ValueError where the bytes are no frames.
    """
    rows: list[ProbeRow] = []
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if end > MAX_FRAME_BYTES:
            raise ValueError(f"a frame is over the limit of {MAX_FRAME_BYTES // 2**20} MiB")
        if len(buffer) < end:
            break
        body = bytes(buffer[_LENGTH.size : end])
        del buffer[:end]
        try:
            tables = msgspec.msgpack.decode(body, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"a frame is malformed: {error}") from error
        for table in tables.keys() & _DECODERS.keys():
            with suppress(msgspec.ValidationError):
                rows += _DECODERS[table].decode(tables[table])
    return rows
