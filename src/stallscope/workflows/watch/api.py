"""`stallscope.watch`. The analysis is imported once the recording has begun."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.api_keys import server_address
from stallscope.engines.replica_list import MetricsUrls, ReplicaList, ReplicaSource
from stallscope.errors import InputError, Interrupted, ServerError
from stallscope.load.options import PathLike
from stallscope.observe.conditions import VERSIONS
from stallscope.run.clock import map_wall_clock, now_ns
from stallscope.run.documents import replace_file
from stallscope.run.manifest import MANIFEST_FILE, Ending
from stallscope.run.watch import SEGMENTS_DIRECTORY, WatchManifest
from stallscope.run.writer import check_unused, new_run_path
from stallscope.workflows.watch.recorder import Limits, Recorder
from stallscope.workflows.watch.replicas import ReplicaFinder, ReplicaRecorder
from stallscope.workflows.watch.status import Status
from stallscope.workflows.watch.target import Target, TargetFinder

if TYPE_CHECKING:
    from stallscope.diagnosis.watch.results import WatchDiagnosis
    from stallscope.timeline.budget import BudgetLine
    from stallscope.workflows.watch.announcer import Announcer

DEFAULT_DISK_MB = 500

_DISK_MB = (5, 10**9)
_DURATION_S = (0.5, 10**9)
_TIMEOUT_S = 20.0
_REPORT_EVERY_S = 1.0


def watch(
    url: str | None = None,
    *,
    duration: float | None = None,
    pid: int | None = None,
    metrics: MetricsUrls = None,
    replicas: ReplicaSource = None,
    max_disk_mb: float = DEFAULT_DISK_MB,
    out: PathLike | None = None,
    html: bool = True,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
    prometheus: int | str | None = None,
    progress: Callable[[str, Sequence[BudgetLine]], None] | None = None,
    announce: Callable[[str], None] | None = None,
) -> WatchDiagnosis:
    """Explain the traffic that the server at `url` already has, or the job `pid`. Sends no load.

    Without `duration` it returns at Ctrl-C, or when the job ends.
    `metrics` is the engine's own URL, if a proxy sits at `url`, or a list with that of each
    replica. `replicas` finds them instead, and follows them: a file, `dns:NAME:PORT` or `router`.
    `prometheus` is the port on loopback, or the `HOST:PORT`, at which the figures are served.
    `progress` gets a line of status and the budget so far, about once a second.
    `announce` gets a line as each incident begins, and as it ends.
    """
    if duration is not None and not _DURATION_S[0] <= duration <= _DURATION_S[1]:
        raise InputError("--duration must be from {:g} to {:,} seconds".format(*_DURATION_S))
    if not _DISK_MB[0] <= max_disk_mb <= _DISK_MB[1]:
        raise InputError("--max-disk-mb must be from {} to {:,}".format(*_DISK_MB))
    address = None if url is None else server_address(url, api_key, headers, ca_file)
    if address is None and (metrics or replicas):
        raise InputError(f"--{'metrics' if metrics else 'replicas'} needs the server's URL too")
    listed = address and ReplicaList(address, metrics, replicas)
    finder = (
        ReplicaFinder(listed, pid)
        if listed and listed.several
        else TargetFinder(address, listed.only if listed else None, pid)
    )
    path = new_run_path() if out is None else Path(out)
    status = Status()
    reporter = _Reporter(status, duration, progress, announce)
    report = reporter.report if progress or announce else None
    with _exporting(prometheus, status, address):
        if prometheus is not None and duration is None:
            check_unused(path)
            _wait_for_server(finder, status, report)
        record_watch(path, finder, Limits(duration, int(max_disk_mb * 1e6)), status, report)
    reporter.announce(last=True)
    from stallscope.workflows.watch.summary import analyse_watch

    return analyse_watch(path, path if html else None, anew=False)


@dataclass
class _Reporter:
    status: Status
    duration_s: float | None
    progress: Callable[[str, Sequence[BudgetLine]], None] | None
    tell: Callable[[str], None] | None
    announcer: Announcer | None = None

    def report(self) -> None:
        self.announce()
        if self.progress:
            self.progress(self.status.line(self.duration_s), self.status.budget)

    def announce(self, *, last: bool = False) -> None:
        if self.tell:
            from stallscope.workflows.watch.announcer import Announcer

            self.announcer = self.announcer or Announcer(self.status, self.tell)
            self.announcer.update(last=last)


@contextmanager
def _exporting(given: int | str | None, status: Status, watched: Address | None) -> Iterator[None]:
    if given is None:
        yield
        return
    from stallscope.workflows.watch.endpoint import parse_listener, serving

    host, port = parse_listener(given)
    # A server that is still starting would find its port taken.
    if watched and watched.port == port:
        raise InputError(f"--prometheus needs a port of its own; {port} is the server's")
    from stallscope.workflows.watch.exposition import Exposition

    with serving(host, port, Exposition(status)):
        yield


def _wait_for_server(
    finder: TargetFinder, status: Status, report: Callable[[], None] | None
) -> None:
    """An exporter starts beside its server, which may load its model for minutes."""
    while True:
        try:
            finder.find(_TIMEOUT_S)
        except ServerError as error:
            status.problem = str(error)
        else:
            status.problem = None
            return
        if report:
            report()
        time.sleep(_REPORT_EVERY_S)


def record_watch(
    path: Path,
    finder: TargetFinder,
    limits: Limits,
    status: Status | None = None,
    report: Callable[[], None] | None = None,
) -> None:
    status = status or Status()
    check_unused(path)
    target = finder.find(_TIMEOUT_S)
    if not (target.root or target.engine.metrics or limits.duration_s):
        raise InputError(
            "there is nothing to watch: this server has no metrics that stallscope knows, and its "
            "process is not visible; run stallscope on its host, with --pid"
        )
    manifest = WatchManifest(
        started_ns=now_ns(), wall_clock=map_wall_clock(), versions=VERSIONS, server=target.server
    )
    status.started_ns = manifest.started_ns
    try:
        # Exclusive, so that of two recorders given one directory only the first gets it.
        (path / SEGMENTS_DIRECTORY).mkdir(parents=True)
        replace_file(path / MANIFEST_FILE, manifest)
    except OSError as error:
        raise InputError(f"cannot write a run to {path}: {error.strerror}") from error

    kind = ReplicaRecorder if isinstance(finder, ReplicaFinder) else Recorder
    recorder = kind(path, finder, limits, status, report is not None)
    ending = _until_ended(recorder, target, report)
    with suppress(OSError):
        final = msgspec.structs.replace(manifest, ending=ending, ended_ns=recorder.ended_ns)
        replace_file(path / MANIFEST_FILE, final)
    if ending is Ending.INTERRUPTED:
        raise Interrupted(path)


def _until_ended(recorder: Recorder, target: Target, report: Callable[[], None] | None) -> Ending:
    """Reports from the caller's thread, so that a blocked terminal cannot hold the recorder."""
    outcome: Future[Ending] = Future()

    def run() -> None:
        try:
            outcome.set_result(recorder.run(target))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="watch", daemon=True).start()
        # On Windows, Ctrl-C does not end a wait without a timeout.
        while not wait([outcome], _REPORT_EVERY_S).done:
            if report:
                report()
    except KeyboardInterrupt:
        pass
    finally:
        recorder.stopping.set()
    # `timeout` signals the process and then its group, so a second signal means nothing more.
    while True:
        with suppress(KeyboardInterrupt):
            return outcome.result()
