"""Debian's Prometheus, on the loopback interface."""

import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
import pyarrow as pa

from stallscope.engines.address import parse_address
from stallscope.lab.processes import child
from stallscope.lab.servers import free_port
from support import wait_until

# What Prometheus stores where a series has gone from its target.
STALE = np.array([0x7FF0000000000002], np.uint64).view(float)[0]


class Stored(NamedTuple):
    """`labels` has the name. A value is NaN where the series was not there."""

    labels: dict
    time_s: np.ndarray
    values: np.ndarray


def is_ready(url, path="/-/ready"):
    try:
        return parse_address(url).get(path, 30).status == 200
    except OSError:
        return False


@contextmanager
def prometheus(directory, config=None, *flags):
    """Yields its URL. Its samples are in `directory`/data, and never expire."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yml").write_text(json.dumps(config or {}))
    address = f"127.0.0.1:{free_port()}"
    command = [
        *("prometheus", f"--config.file={directory / 'config.yml'}"),
        *(f"--storage.tsdb.path={directory / 'data'}", f"--web.listen-address={address}"),
        *("--storage.tsdb.retention.time=100y", "--web.enable-remote-write-receiver", *flags),
    ]
    with child(command):
        wait_until(lambda: is_ready(f"http://{address}"))
        yield f"http://{address}"


def ask(url, path, **parameters):
    """The answer's body."""
    reply = parse_address(url).get(f"/api/v1/{path}?{urlencode(parameters)}", 60)
    assert reply.status == 200, reply.body
    return reply.body


def write(url, series):
    """By remote write, half an hour at a time: Prometheus takes no sample far behind its newest."""
    address, series = parse_address(url), [_with_stale_marks(one) for one in series]
    series = [(_labels(one.labels), one) for one in series if len(one.time_s)]
    first_s, last_s = min(s.time_s[0] for _, s in series), max(s.time_s[-1] for _, s in series)
    with closing(HTTPConnection(address.host, address.port, timeout=120)) as connection:
        for start_s in np.arange(first_s, last_s + 1, 1800):
            body = b"".join(
                _field(1, labels + _samples(one.time_s[slice(*ends)], one.values[slice(*ends)]))
                for labels, one in series
                if np.ptp(ends := np.searchsorted(one.time_s, [start_s, start_s + 1800]))
            )
            if body:
                connection.request("POST", "/api/v1/write", pa.compress(body, "snappy", True))
                response = connection.getresponse()
                assert (response.read(), response.status) == (b"", 204)


def save(folder, series):
    rows = [(one.labels, one.time_s.round(3).tolist(), one.values.tolist()) for one in series]
    (folder / "series.json").write_text(json.dumps(rows))


def load(folder):
    rows = json.loads((folder / "series.json").read_text())
    return [Stored(labels, np.array(time_s), np.array(values)) for labels, time_s, values in rows]


def _with_stale_marks(series):
    gone = np.isnan(series.values)
    if not gone.any():
        return series
    kept = ~gone | np.append(False, ~gone[:-1])
    return Stored(series.labels, series.time_s[kept], np.where(gone, STALE, series.values)[kept])


def _labels(labels):
    pairs = sorted(labels.items())
    return b"".join(_field(1, _field(1, n.encode()) + _field(2, v.encode())) for n, v in pairs)


def _samples(time_s, values):
    """A time in milliseconds takes six bytes as a varint, until the year 2109."""
    rows = np.tile(np.array([0x12, 16, 0x09, *[0] * 8, 0x10, *[0] * 6], np.uint8), (len(time_s), 1))
    rows[:, 3:11] = np.ascontiguousarray(values, "<f8").view(np.uint8).reshape(-1, 8)
    rows[:, 12:] = np.rint(1000 * time_s).astype(np.int64)[:, None] >> 7 * np.arange(6) & 0x7F
    rows[:, 12:17] |= 0x80
    return rows.tobytes()


def _field(number, content):
    size, head = len(content), bytearray([number << 3 | 2])
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(head) + bytes([size]) + content
