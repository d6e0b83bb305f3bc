"""Folds a watch's segments into its summary, and reads the result from that."""

from pathlib import Path

import msgspec

from stallscope.diagnosis.watch.analysis import conclude
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.diagnosis.watch.segment import enter_segment
from stallscope.diagnosis.watch.totals import Ledger
from stallscope.errors import InputError
from stallscope.run.documents import replace_file
from stallscope.run.manifest import Manifest
from stallscope.run.reader import read_run
from stallscope.run.stored import MAX_MANIFEST_BYTES, command_of, read_manifest, reading
from stallscope.run.watch import (
    SEGMENT_COMMAND,
    SUMMARY_FILE,
    WatchManifest,
    segment_name,
    stored_segments,
)
from stallscope.workflows.pages import run_name, with_page


class Summary:
    def __init__(self, path: Path, started_ns: int) -> None:
        self.ledger = Ledger()
        self._path, self._started_ns = path, started_ns

    def fold(self, number: int) -> float:
        """Returns what the segment's stalls cost."""
        self.ledger.last_segment = number
        try:
            run = read_run(self._path / segment_name(number))
            return enter_segment(self.ledger, run, self._started_ns)
        # One bad segment must not end a watch of days. It is kept, and `report` on it says why.
        except (InputError, ArithmeticError, LookupError, ValueError):
            self.ledger.unreadable += 1
            return 1.0

    def fold_and_save(self, number: int) -> float:
        cost_s = self.fold(number)
        replace_file(self._path / SUMMARY_FILE, self.ledger)
        return cost_s


def analyse_watch(path: Path, page_directory: Path | None, *, anew: bool = True) -> WatchDiagnosis:
    """Of a whole watch, which may have been killed or still be running, or of one segment.

    The sums are made `anew` only if no segment was deleted.
    """
    with reading(path):
        alone = command_of(path) == SEGMENT_COMMAND
        manifest, ledger = _read_segment(path) if alone else _read_watch(path, anew)
        kept = {n: run_name(path / segment_name(n)) for n in stored_segments(path)}
    name = run_name(path)
    result = conclude(manifest, ledger, name, {ledger.last_segment: name} if alone else kept)
    if page_directory is None:
        return result
    return with_page(result, page_directory)


def _read_watch(path: Path, anew: bool) -> tuple[WatchManifest, Ledger]:
    manifest = read_manifest(path, WatchManifest)
    summary = Summary(path, manifest.started_ns)
    stored, numbers = _stored_ledger(path / SUMMARY_FILE), stored_segments(path)
    if not anew or sum(number <= stored.last_segment for number in numbers) < stored.last_segment:
        summary.ledger = stored
    for number in numbers:
        if number > summary.ledger.last_segment:
            summary.fold(number)
    return manifest, summary.ledger


def _read_segment(path: Path) -> tuple[WatchManifest, Ledger]:
    run, ledger = read_run(path), Ledger()
    own: Manifest = run.manifest
    enter_segment(ledger, run, own.started_ns)
    manifest = WatchManifest(
        started_ns=own.started_ns,
        wall_clock=own.wall_clock,
        versions=own.versions,
        server=own.server,
        ending=own.ending,
    )
    return manifest, ledger


def _stored_ledger(file: Path) -> Ledger:
    if not file.is_file():
        return Ledger()
    if file.stat().st_size > MAX_MANIFEST_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_MANIFEST_BYTES // 2**20} MiB")
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=Ledger)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"{file} is damaged ({error}); remove it to analyse the segments that are left"
        ) from error
