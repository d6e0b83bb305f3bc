"""Times and sizes as people read them."""

from datetime import UTC, datetime

LAST_UNIX_S = 250e9


def duration(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def size(size_bytes: float) -> str:
    units = (1e12, "TB"), (1e9, "GB")
    unit, name = next((one for one in units if size_bytes >= 0.9995 * one[0]), (1e6, "MB"))
    return f"{size_bytes / unit:.3g} {name}" if size_bytes >= 1e4 else f"{size_bytes:,.0f} bytes"


def long_duration(seconds: float) -> str:
    for unit_s, name in (86400, "days"), (3600, "hours"), (60, "minutes"):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.1f} {name}"
    return f"{seconds:.1f} s" if seconds >= 1 else duration(seconds)


def clock_time(unix_s: float) -> str:
    """RFC 3339, in UTC."""
    return f"{datetime.fromtimestamp(min(max(unix_s, 0), LAST_UNIX_S), UTC):%Y-%m-%dT%H:%M:%SZ}"


def counted(count: float, noun: str) -> str:
    """Such as `1 request` or `1,200 requests`."""
    ending = "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{count:,.0f} {noun}{ending * (round(count) != 1)}"
