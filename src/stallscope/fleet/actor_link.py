"""The driver's handle on one recording actor. It copies the actor's files as they grow."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from stallscope.errors import StallscopeError
from stallscope.fleet.cluster import START_S, Actor, Call, DiedError, LostError, Node
from stallscope.fleet.recording_actor import (
    HEARTBEAT_TIMEOUT_S,
    TABLE_FILES,
    File,
    FileUpdates,
    RecordingActor,
)
from stallscope.fleet.sender import FileRecoverer
from stallscope.run.clock import now_ns
from stallscope.run.manifest import MANIFEST_FILE, Ending, Part, part_folder

# An engine that is stalled holds up its last scrape for half a minute.
_CALL_TIMEOUT_S = 60.0

T = TypeVar("T")


class ActorLink:
    """`lost` says why the actor was given up on. From then on, no method waits or raises."""

    def __init__(self, node: Node, host: int, kind: type[RecordingActor]) -> None:
        self.node, self.host = node, host
        self.parts: list[int] = []
        self.latest = FileUpdates()
        self.lost = self.left_in = ""
        self.heard_ns, self._died = 0, False
        self.write_error: OSError | None = None
        self._actor = Actor(node, kind)
        self._run: Path | None = None
        self._sizes: dict[File, int] = {}
        self._fetching, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_fetching, daemon=True)

    def wait_for_start(self) -> None:
        self.result(self._actor.started, START_S)

    def call(self, method: Callable[..., T], *arguments: object) -> Call[T] | None:
        return None if self.lost else self._actor.call(method, *arguments)

    def result(self, call: Call[T] | None, timeout_s: float = _CALL_TIMEOUT_S) -> T | None:
        if call is None:
            return None
        try:
            return call.result(timeout_s, given_up=lambda: bool(self.lost))
        except (LostError, StallscopeError) as error:
            self._mark_lost(str(error), died=isinstance(error, DiedError))
            return None

    def fetch_into(self, run: Path, every_s: float) -> None:
        """From now on, until `close_parts`."""
        self._run, self._every_s = run, every_s
        self._thread.start()

    def note_folder(self) -> None:
        self.left_in = (
            self.result(self.call(RecordingActor.folder), HEARTBEAT_TIMEOUT_S) or self.left_in
        )

    def fetch(self) -> None:
        with self._fetching:
            asked_ns, call = now_ns(), self.call(RecordingActor.read_updates, self._sizes)
            if updates := self.result(call, HEARTBEAT_TIMEOUT_S):
                self._store(updates)
                self.latest, self.heard_ns = updates, asked_ns
                if updates.error:
                    self._mark_lost(updates.error, died=True)

    def expect_stage(self) -> None:
        """Discards the previous stage's status, even if a fetch of it is in flight."""
        with self._fetching:
            self.latest = FileUpdates(sending=True)

    def close_parts(self) -> None:
        self.result(self.call(RecordingActor.close, Ending.COMPLETE))
        self._stopping.set()
        if self._thread.ident:
            self._thread.join()
            self.fetch()

    def finish(self, host_answers: bool) -> None:
        """Ends the actor, and deletes from its host the files that were copied."""
        if not (self.lost or self.write_error):
            self.result(self.call(RecordingActor.clear), HEARTBEAT_TIMEOUT_S)
            self.left_in = ""
        self._actor.end()
        if self.lost and self.left_in and (host_answers or self._died):
            self._recover_files()

    def describe(self, part: Part) -> Part:
        heard_ns = self.heard_ns if self.lost else 0
        return replace(part, lost=self.lost, heard_ns=heard_ns, left_in=self.left_in)

    def _keep_fetching(self) -> None:
        while not self.lost and not self._stopping.wait(self._every_s):
            self.fetch()

    def _mark_lost(self, reason: str, *, died: bool) -> None:
        if not self.lost:
            self.lost, self._died = reason, died
            self._actor.end()

    def _recover_files(self) -> None:
        recoverer = Actor(self.node, FileRecoverer)
        with suppress(LostError, StallscopeError):
            recoverer.started.result(3 * HEARTBEAT_TIMEOUT_S)
            left = recoverer.call(FileRecoverer.recover, self.left_in, self.parts, self._sizes)
            self._store(left.result(_CALL_TIMEOUT_S))
            if not self.write_error:
                folder, self.left_in = self.left_in, ""
                recoverer.call(FileRecoverer.clear, folder).result(HEARTBEAT_TIMEOUT_S)
        recoverer.end()

    def _store(self, updates: FileUpdates) -> None:
        assert self._run
        try:
            for (part, name), data in () if self.write_error else updates.files.items():
                if part in self.parts and name in (*TABLE_FILES, MANIFEST_FILE):
                    _write(self._run / part_folder(part) / name, data)
                    self._sizes[part, name] = self._sizes.get((part, name), 0) + len(data)
        except OSError as error:
            self.write_error = error


def _write(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.name == MANIFEST_FILE:
        (draft := file.with_name(f".{MANIFEST_FILE}")).write_bytes(data)
        draft.replace(file)
        return
    with file.open("ab") as table:
        table.write(data)


def call_all(
    links: list[ActorLink], method: Callable[..., T], *arguments: object
) -> list[T | None]:
    """Concurrently. A lost actor gives None."""
    calls = [link.call(method, *arguments) for link in links]
    return [link.result(call) for link, call in zip(links, calls, strict=True)]
