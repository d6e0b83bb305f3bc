"""A worker of the load, on a host of the cluster."""

import dataclasses
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.catalogue import engine_named
from stallscope.fleet.recording_actor import File, FileUpdates, RecordingActor, read_new_bytes
from stallscope.load.background import Background
from stallscope.load.driver import Driver, WorkerShare
from stallscope.load.plan import Plan
from stallscope.load.tally import Tally
from stallscope.observe.affinity import away_from
from stallscope.run.manifest import Manifest, MissingSignal, Stage
from stallscope.run.reader import read_run
from stallscope.run.schema import file_name
from stallscope.run.tables import Request, Row
from stallscope.run.writer import encode_rows

# Each request is logged here before it is sent. The table has it only after the next flush.
_JOURNAL = "sent.jsonl"


class Sender(RecordingActor):
    def __init__(self) -> None:
        super().__init__()
        self._tally: Tally | None = None
        self._stage: Background | None = None
        self._running = ExitStack()

    def prepare(
        self,
        part: int,
        manifest: Manifest,
        address: Address,
        plan: Plan,
        trusted: bytes | None,
        avoid: frozenset[int],
    ) -> None:
        """`trusted` is what --ca-file holds. `avoid` has the CPUs of this host's engines."""
        writer = self._open_part(part, manifest)
        if trusted:
            (ca_file := writer.path.with_name("trusted.pem")).write_bytes(trusted)
            address = dataclasses.replace(address, ca_file=str(ca_file))
        self._address, self._plan, self._avoid = address, plan, avoid
        self._engine, self._keep = engine_named(manifest.server.engine), writer.emit
        self._journal = (writer.path / _JOURNAL).open("ab", buffering=0)

    def begin(
        self, number: int, stage: Stage, share: WorkerShare, first: int, start_ns: int
    ) -> None:
        tally = Tally(next_request=first)
        driver = Driver(self._address, self._engine, self._plan, self._emit, tally, share)

        async def send() -> None:
            with away_from(self._avoid):
                await driver.run_stage(number, stage, start_ns)

        with self._lock:
            if not self._closed:
                self._tally, self._stage = tally, self._running.enter_context(Background(send))

    def read_updates(self, sizes: Mapping[File, int]) -> FileUpdates:
        with self._lock:
            # Asked first: once it is over, the reply has all of its rows.
            if not (sending := bool(self._stage and not self._stage.wait(0))):
                self._running.close()
            updates = super().read_updates(sizes)
            return dataclasses.replace(updates, tally=self._tally, sending=sending)

    def _emit(self, row: Row) -> None:
        self._keep(row)
        if type(row) is Request:
            with suppress(OSError):  # The writer meets the same full disk, and reports it.
                self._journal.write(msgspec.json.encode(row) + b"\n")

    def _stop(self) -> dict[int, tuple[MissingSignal, ...]]:
        self._running.close()
        return {}


class FileRecoverer:
    """Fetches what an actor that died has left on its host."""

    def recover(self, folder: str, parts: list[int], sizes: Mapping[File, int]) -> FileUpdates:
        for part in parts:
            _add_unflushed(Path(folder, str(part)))
        return FileUpdates(read_new_bytes(Path(folder), parts, sizes, closed=True))

    def clear(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)


def _add_unflushed(part: Path) -> None:
    if not (part / _JOURNAL).exists():
        return
    known = set(read_run(part).column(Request, "request").tolist())
    whole = (part / _JOURNAL).read_bytes().rpartition(b"\n")[0]
    sent = msgspec.json.Decoder(Request).decode_lines(whole)
    if rows := [row for row in sent if row.request not in known]:
        with (part / file_name(Request)).open("ab") as table:
            table.write(encode_rows(Request, rows, opening=not table.tell()))
