"""The directory of a watch: numbered segments, each an ordinary run, and a summary of them all."""

from pathlib import Path

import msgspec

from stallscope.run.clock import WallClock
from stallscope.run.manifest import FORMAT_VERSION, Ending, Server

WATCH_COMMAND = "watch"
SEGMENT_COMMAND = "watch-segment"
SUMMARY_FILE = "summary.json"
SEGMENTS_DIRECTORY = "segments"


class WatchManifest(msgspec.Struct, frozen=True, kw_only=True):
    """A job has no URL in `server`. `ended_ns` is None until the recorder closes the watch."""

    format_version: int = FORMAT_VERSION
    command: str = WATCH_COMMAND
    started_ns: int
    wall_clock: WallClock
    versions: dict[str, str]
    server: Server
    ending: Ending = Ending.RECORDER_GONE
    ended_ns: int | None = None


def segment_name(number: int) -> str:
    return f"{SEGMENTS_DIRECTORY}/{number:06d}"


def stored_segments(path: Path) -> list[int]:
    names = (entry.name for entry in (path / SEGMENTS_DIRECTORY).glob("*"))
    return sorted(int(name) for name in names if name.isdecimal())
