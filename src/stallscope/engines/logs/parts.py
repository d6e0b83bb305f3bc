"""Tells the parts of one server's log from the logs of several servers."""

import re
from collections.abc import Sequence

from stallscope.engines.logs.reading import Stretch

# As logrotate, Docker and the kubelet name the older parts.
_ROTATED = re.compile(r"(?<=\.log)(?:\.(\d{1,4})|[.-][\d-]{8,20})?(?:\.(?:gz|xz|bz2))?$")
# Lines of one server are at most this far apart where it is busy, or out of order.
_LONGEST_GAP_S, _OVERLAP_S = 120, 1


def servers_of(stretches: Sequence[Stretch]) -> list[list[Stretch]]:
    """Each server's parts, the earliest first."""
    if all(one.span_s for one in stretches):
        ordered = sorted(stretches, key=lambda one: one.span_s or ())
    else:
        ordered = sorted(stretches, key=lambda one: (-_rotation(one)[1], not _starts(one)))
    servers: list[list[Stretch]] = []
    for one in ordered:
        fits = [(fit, parts) for parts in servers if (fit := _fit(parts, one))]
        if fits:
            max(fits, key=lambda pair: pair[0])[1].append(one)
        else:
            servers.append([one])
    place = {id(one): n for n, one in enumerate(stretches)}
    return sorted(servers, key=lambda parts: min(place[id(one)] for one in parts))


def _fit(parts: Sequence[Stretch], later: Stretch) -> int:
    """Higher where the names say so than where only the lines do. 0 for another server."""
    earlier, names = parts[-1], {one.log.source for one in (*parts, later)} - {""}
    first, second = earlier.log, later.log
    gap_s = later.span_s[0] - earlier.span_s[1] if earlier.span_s and later.span_s else None
    if first.facts.engine != second.facts.engine or len(names) > 1:
        return 0
    if first.files == second.files and first.source != second.source:
        return 2
    if (gap_s or 0) < -_OVERLAP_S:
        return 0
    if _rotation(earlier)[0] == _rotation(later)[0] or (first.source and second.source):
        return 2
    if _starts(later):
        return 0
    only_start = _starts(earlier) and not (first.reports or first.requests.count)
    return int(only_start or (_starts(parts[0]) if gap_s is None else gap_s <= _LONGEST_GAP_S))


def _starts(one: Stretch) -> bool:
    return bool(one.log.facts.starts or one.log.deployment.weight_bytes)


def _rotation(one: Stretch) -> tuple[str, int]:
    """The name of the current file, and how many rotations ago this one was that."""
    found = _ROTATED.search(name := one.log.files[0])
    return (name[: found.start()], int(found[1] or 0)) if found else (name, 0)
