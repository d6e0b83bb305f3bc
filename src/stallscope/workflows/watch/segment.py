"""One segment of a watch, recorded as an ordinary run.

Each has samplers of its own, so that it stands alone and nothing in them can grow for days.
"""

import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from stallscope.observe import conditions
from stallscope.run.clock import NS_PER_S, map_wall_clock, now_ns
from stallscope.run.manifest import Caches, Ending, Manifest, MissingSignal, Part, Stage, Workload
from stallscope.run.row_buffer import RowBuffer
from stallscope.run.tables import Emit, Metric, Row
from stallscope.run.watch import SEGMENT_COMMAND, segment_name
from stallscope.run.writer import RunWriter
from stallscope.workflows.watch.target import Target

_UNTOUCHED = "as the server's own traffic left it"


class MetricsRelay:
    """Takes the scraper's rows. A segment opens with the last ones, so that no count is lost."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], Metric] = {}
        self._emit: Emit = lambda row: None
        self._lock = threading.Lock()

    def emit(self, row: Row) -> None:
        with self._lock:
            if isinstance(row, Metric):
                self._latest[row.engine, row.name] = row
            self._emit(row)

    def switch_to(self, emit: Emit) -> None:
        with self._lock:
            self._emit = emit
            for row in self._latest.values():
                emit(row)


class Segment:
    """It begins once every counter has a reading, and the one before it ends at that moment.

    Of several replicas, each is a segment in a `folder` of the one that lists their `parts`.
    """

    def __init__(
        self,
        watch: Path,
        number: int,
        target: Target,
        missing: tuple[MissingSignal, ...],
        *,
        folder: str = "",
        parts: tuple[Part, ...] = (),
    ) -> None:
        self.number = number
        # Each with whether its replica has gone.
        self.members: list[tuple[Segment, Callable[[], bool]]] = []
        self._instruments = instruments = target.instruments(on_host=not parts)
        self._workload = Workload(
            model=next(iter(target.server.models), ""),
            arrival="poisson",
            warmup=0,
            seed=None,
            timeout_s=0.0,
            stages=(),
        )
        self._backlog = RowBuffer()
        instruments.start(self._backlog.emit)
        self.started_ns = now_ns()
        manifest = Manifest(
            command=SEGMENT_COMMAND,
            started_ns=self.started_ns,
            wall_clock=map_wall_clock(),
            versions=conditions.VERSIONS,
            workload=self._workload,
            server=target.server,
            hardware=conditions.describe_hardware(
                instruments.sampler.gpus if instruments.sampler else None
            ),
            caches=Caches(_UNTOUCHED, _UNTOUCHED, _UNTOUCHED),
            missing=(*instruments.missing, *missing),
            parts=parts,
        )
        try:
            self.writer = RunWriter(watch / segment_name(number) / folder, manifest)
        except BaseException:
            instruments.stop()
            raise

    def flush(self) -> None:
        for rows in self._backlog.drain().values():
            for row in rows:
                self.writer.emit(row)
        self.writer.flush()
        for member, _ in self.members:
            member.flush()
            self.writer.error = self.writer.error or member.writer.error

    def close(self, ended_ns: int, ending: Ending) -> None:
        stage = Stage(concurrency=None, duration_s=(ended_ns - self.started_ns) / NS_PER_S)
        try:
            while self.members:
                member, is_gone = self.members.pop()
                member.close(ended_ns, Ending.SERVER_GONE if is_gone() else Ending.COMPLETE)
            self._instruments.stop()
            self.flush()
            self.writer.amend(workload=msgspec.structs.replace(self._workload, stages=(stage,)))
        finally:
            self.writer.close(ending, tuple(self._instruments.missing_since_start()))
