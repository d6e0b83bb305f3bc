"""Makes a PyTorch profiler trace of a given size by repeating a real one.

    python benchmarks/traces/enlarge.py TRACE.json[.gz] OUT.json[.gz] MEGABYTES

The text is repeated as it is laid out. Each copy comes after the one before, with its own ids.
"""

import argparse
import gzip
import json
import math
import re
from pathlib import Path

# Only the whole microseconds of a time are changed, so that its nanoseconds stay exact.
SHIFTED = re.compile(r'("(ts|correlation|[Ee]xternal id|id)"\s*:\s*|"(ProfilerStep)#)(\d+)')
GAP_US = 5


def enlarge(trace: Path, out: Path, size_bytes: int) -> int:
    """Returns the number of copies. `size_bytes` is the size before any compression."""
    with open_text(trace, "rt") as file:
        text = file.read()
    start = re.search(r'"traceEvents"\s*:\s*\[', text).end()
    events, end = json.JSONDecoder().raw_decode(text, start - 1)
    body = text[start : end - 1].rstrip()
    pattern, numbers = take_apart(body)
    strides = strides_of(events, numbers)
    copies = max(1, round(size_bytes / len(body)))
    with open_text(out, "wt") as file:
        file.write(text[:start])
        for copy in range(copies):
            shifted = tuple(number + copy * strides[key] for key, number in numbers)
            file.write(("," if copy else "") + pattern % shifted)
        file.write(text[start + len(body) :])
    return copies


def open_text(path: Path, mode: str):
    if path.suffix == ".gz":
        return gzip.open(path, mode, compresslevel=6, encoding="utf-8")
    return path.open(mode, encoding="utf-8")


def take_apart(body: str) -> tuple[str, list[tuple[str, int]]]:
    """The text with `%d` for each number that is shifted, and those numbers with their keys."""
    numbers = [
        (found[3] or ("ts" if found[2] == "ts" else "id"), int(found[4]))
        for found in SHIFTED.finditer(body)
    ]
    return SHIFTED.sub(r"\1%d", body.replace("%", "%%")), numbers


def strides_of(events: list[dict], numbers: list[tuple[str, int]]) -> dict[str, int]:
    """One stride serves all kinds of id, since a flow's `id` is its kernel's `correlation`."""
    work = [event for event in events if event.get("ph") == "X" and event.get("cat") != "Trace"]
    span_us = max(event["ts"] + event["dur"] for event in work) - min(event["ts"] for event in work)
    strides = {"ts": math.ceil(span_us) + GAP_US}
    for key in ("id", "ProfilerStep"):
        values = [number for each, number in numbers if each == key] or [0]
        strides[key] = max(values) - min(values) + 1
    return strides


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("megabytes", type=float)
    options = parser.parse_args()
    copies = enlarge(options.trace, options.out, int(options.megabytes * 1e6))
    print(f"{options.out}: {copies} copies of {options.trace.name}")
