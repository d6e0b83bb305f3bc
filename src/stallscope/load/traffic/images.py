"""Synthetic images, each new to the server's caches and quick to make."""

import base64
import hashlib
import struct
import zlib

# Each row of noise is repeated, so that a file is about as large as a photograph's JPEG.
_ROWS_ALIKE = 8
_PLAIN_ROW, _AS_ABOVE = b"\0", b"\2"
_RGB = 2


def image_url(size: tuple[int, int], key: str) -> str:
    """A PNG as a data URL. The same key gives the same image."""
    width, height = size
    row_bytes = 3 * width
    noise = hashlib.shake_128(key.encode()).digest(row_bytes * -(-height // _ROWS_ALIKE))
    repeats = (_AS_ABOVE + bytes(row_bytes)) * (_ROWS_ALIKE - 1)
    starts = range(0, len(noise), row_bytes)
    rows = b"".join(_PLAIN_ROW + noise[at : at + row_bytes] + repeats for at in starts)
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in (
            (b"IHDR", struct.pack(">IIBB3x", width, height, 8, _RGB)),
            (b"IDAT", packer.compress(rows[: (row_bytes + 1) * height]) + packer.flush()),
            (b"IEND", b""),
        )
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
