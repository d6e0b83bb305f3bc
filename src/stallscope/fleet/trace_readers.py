"""Reads a trace's files in parallel, on the cluster's hosts that have the same files."""

import itertools
import queue
import threading
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stallscope.errors import InputError
from stallscope.fleet.cluster import START_S, Actor, LostError, Node, joined
from stallscope.traces.importing import RemoteReader, read_standalone
from stallscope.traces.store import FileContents

_READ_S = 6 * 3600.0
_SAMPLE_BYTES = 2**16


class Reader:
    def read(self, path: Path, fingerprint: tuple[int, int, int]) -> FileContents | None:
        """None on any error. The driver then reads the file itself, and reports the error."""
        with suppress(InputError, OSError):
            if _fingerprint(path) == fingerprint:
                return read_standalone(path)
        return None

    def has(self, path: Path, fingerprint: tuple[int, int, int]) -> bool:
        with suppress(OSError):
            return _fingerprint(path) == fingerprint
        return False


@contextmanager
def readers_on(ray: str, workers: int | None) -> Iterator[RemoteReader]:
    """Without `workers`, there is one for each file, up to the cluster's CPUs."""
    with joined(ray) as nodes, ExitStack() as stack:
        yield lambda paths: _read_all(nodes, workers, [p.absolute() for p in paths], stack)


def _read_all(
    nodes: list[Node], workers: int | None, paths: list[Path], stack: ExitStack
) -> Iterator[FileContents | None]:
    idle: queue.SimpleQueue[Actor] = queue.SimpleQueue()
    given_up = threading.Event()

    def read(path: Path) -> FileContents | None:
        actor = idle.get()
        try:
            with suppress(LostError, OSError):
                actor.started.result(START_S, given_up.is_set)
                call = actor.call(Reader.read, path, _fingerprint(path))
                return call.result(_READ_S, given_up.is_set)
            return None
        finally:
            idle.put(actor)

    actors = _start_readers(
        nodes, min(workers or len(paths), len(paths)), paths, capped=not workers
    )
    threads = ThreadPoolExecutor(max(len(actors), 1))
    stack.callback(threads.shutdown, cancel_futures=True)
    stack.callback(given_up.set)
    for actor in actors:
        stack.callback(actor.end)
        idle.put(actor)
    return threads.map(read, paths)


def _start_readers(
    nodes: list[Node], count: int, paths: Sequence[Path], *, capped: bool
) -> list[Actor]:
    """A host that does not have the same file at the same path would need it sent."""
    candidates = {node: Actor(node, Reader) for node in nodes[:count]}
    sharing = [
        node for node, candidate in candidates.items() if node.here or _has(candidate, paths[0])
    ]
    actors = [candidates.pop(node) for node in sharing]
    for candidate in candidates.values():
        candidate.end()
    if capped:
        count = min(count, sum(max(node.cpus, 1) for node in sharing))
    more = itertools.islice(itertools.cycle(sharing), count - len(actors))
    return actors + [Actor(node, Reader) for node in more]


def _has(candidate: Actor, path: Path) -> bool:
    with suppress(LostError, InputError, OSError):
        candidate.started.result(START_S)
        return candidate.call(Reader.has, path, _fingerprint(path)).result(START_S)
    return False


def _fingerprint(path: Path) -> tuple[int, int, int]:
    with path.open("rb") as file:
        status = path.stat()
        return status.st_size, int(status.st_mtime), zlib.crc32(file.read(_SAMPLE_BYTES))
