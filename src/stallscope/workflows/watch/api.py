"""`stallscope.watch`. The analysis is imported once the recording has begun."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from stallscope.engines.address import Address, parse_address, parse_metrics_address
from stallscope.errors import InputError, Interrupted
from stallscope.load.options import PathLike
from stallscope.run.clock import map_wall_clock, now_ns
from stallscope.run.manifest import MANIFEST_FILE, Ending
from stallscope.run.watch import SEGMENTS_DIRECTORY, WatchManifest, replace_file
from stallscope.run.writer import check_unused, new_run_path
from stallscope.workflows.watch.recorder import Limits, Recorder
from stallscope.workflows.watch.segment import VERSIONS
from stallscope.workflows.watch.target import Finder, Target

if TYPE_CHECKING:
    from stallscope.causes.watch.results import WatchDiagnosis
    from stallscope.workflows.watch.summary import Summary

DEFAULT_DISK_MB = 500

_DISK_MB = (5, 10**9)
_DURATION_S = (0.5, 10**9)
_TIMEOUT_S = 20.0


def watch(
    url: str | None = None,
    *,
    duration: float | None = None,
    pid: int | None = None,
    metrics: str | None = None,
    max_disk_mb: float = DEFAULT_DISK_MB,
    out: PathLike | None = None,
    html: bool = True,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
) -> WatchDiagnosis:
    """Explain the traffic that the server at `url` already has, or the job `pid`. Sends no load.

    Without `duration` it returns at Ctrl-C, or when the job ends.
    `metrics` is the engine's own URL, if a proxy sits at `url`.
    """
    if duration is not None and not _DURATION_S[0] <= duration <= _DURATION_S[1]:
        raise InputError("--duration must be from {:g} to {:,} seconds".format(*_DURATION_S))
    if not _DISK_MB[0] <= max_disk_mb <= _DISK_MB[1]:
        raise InputError("--max-disk-mb must be from {} to {:,}".format(*_DISK_MB))
    address = None if url is None else _address(url, api_key, headers, ca_file)
    if address is None and metrics is not None:
        raise InputError("--metrics needs the server's URL too")
    direct = parse_metrics_address(metrics, address) if address and metrics is not None else None
    finder = Finder(address, direct, pid)
    path = new_run_path() if out is None else Path(out)
    record_watch(path, finder, Limits(duration, int(max_disk_mb * 1e6)))
    from stallscope.workflows.watch.summary import analyse_watch

    return analyse_watch(path, path if html else None, anew=False)


def record_watch(path: Path, finder: Finder, limits: Limits) -> None:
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
    try:
        # Exclusive, so that of two recorders given one directory only the first gets it.
        (path / SEGMENTS_DIRECTORY).mkdir(parents=True)
        replace_file(path / MANIFEST_FILE, manifest)
    except OSError as error:
        raise InputError(f"cannot write a run to {path}: {error.strerror}") from error

    @cache
    def summary() -> Summary:
        from stallscope.workflows.watch.summary import Summary

        return Summary(path, manifest.started_ns)

    recorder = Recorder(path, finder, limits, lambda number: summary().fold_and_save(number))
    ending = _until_ended(recorder, target)
    with suppress(OSError):
        final = msgspec.structs.replace(manifest, ending=ending, ended_ns=recorder.ended_ns)
        replace_file(path / MANIFEST_FILE, final)
    if ending is Ending.INTERRUPTED:
        raise Interrupted(path)


def _until_ended(recorder: Recorder, target: Target) -> Ending:
    outcome: Future[Ending] = Future()

    def run() -> None:
        try:
            outcome.set_result(recorder.run(target))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="watch", daemon=True).start()
        return outcome.result()
    except KeyboardInterrupt:
        recorder.stopping.set()
    # `timeout` signals the process and then its group, so a second signal means nothing more.
    while True:
        with suppress(KeyboardInterrupt):
            return outcome.result()


def _address(
    url: str, api_key: str | None, headers: Mapping[str, str] | None, ca_file: PathLike | None
) -> Address:
    api_key = api_key or os.getenv("STALLSCOPE_API_KEY") or os.getenv("OPENAI_API_KEY")
    return parse_address(url, api_key, headers, os.fspath(ca_file) if ca_file else None)
