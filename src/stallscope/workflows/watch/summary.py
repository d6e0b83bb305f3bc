"""Folds a watch's segments into its summary, and reads the result from that."""

import copy
from pathlib import Path

import msgspec

from stallscope.diagnosis.watch.analysis import judge_watch
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.diagnosis.watch.segment import enter_segment
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.errors import InputError
from stallscope.run.documents import replace_file
from stallscope.run.inputs import read_input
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
        self.totals = WatchTotals()
        self._path, self._started_ns = path, started_ns

    def fold(self, number: int) -> float:
        """Returns what the segment's stalls cost."""
        self.totals.last_segment = number
        try:
            run = read_run(self._path / segment_name(number))
            # Into a copy, so that a failure leaves no segment half counted.
            totals = copy.deepcopy(self.totals)
            cost_s = enter_segment(totals, run, self._started_ns)
        # One bad segment must not end a watch of days. It is kept, and `report` on it says why.
        except (InputError, ArithmeticError, LookupError, ValueError):
            self.totals.unreadable += 1
            return 1.0
        self.totals = totals
        return cost_s

    def draft(self, number: int) -> WatchTotals:
        """With a segment that is still open."""
        draft = copy.copy(self)
        draft.totals = copy.copy(self.totals)
        draft.fold(number)
        return draft.totals

    def fold_and_save(self, number: int) -> float:
        cost_s = self.fold(number)
        replace_file(self._path / SUMMARY_FILE, self.totals)
        return cost_s


def analyse_watch(path: Path, page_directory: Path | None, *, anew: bool = True) -> WatchDiagnosis:
    """Of a whole watch, which may have been killed or still be running, or of one segment.

    The sums are made `anew` only if no segment was deleted.
    """
    with reading(path):
        alone = command_of(path) == SEGMENT_COMMAND
        manifest, totals = read_totals(path, anew=anew)
        kept = {n: run_name(path / segment_name(n)) for n in stored_segments(path)}
    name = run_name(path)
    result = judge_watch(manifest, totals, name, {totals.last_segment: name} if alone else kept)
    if page_directory is None:
        return result
    return with_page(result, page_directory)


def read_totals(path: Path, *, anew: bool) -> tuple[WatchManifest, WatchTotals]:
    return _read_segment(path) if command_of(path) == SEGMENT_COMMAND else _read_watch(path, anew)


def _read_watch(path: Path, anew: bool) -> tuple[WatchManifest, WatchTotals]:
    manifest = read_manifest(path, WatchManifest)
    summary = Summary(path, manifest.started_ns)
    stored, numbers = _stored_ledger(path / SUMMARY_FILE), stored_segments(path)
    if not anew or sum(number <= stored.last_segment for number in numbers) < stored.last_segment:
        summary.totals = stored
    for number in numbers:
        if number > summary.totals.last_segment:
            summary.fold(number)
    return manifest, summary.totals


def _read_segment(path: Path) -> tuple[WatchManifest, WatchTotals]:
    run, totals = read_run(path), WatchTotals()
    own: Manifest = run.manifest
    enter_segment(totals, run, own.started_ns)
    manifest = WatchManifest(
        started_ns=own.started_ns,
        wall_clock=own.wall_clock,
        versions=own.versions,
        server=own.server,
        ending=own.ending,
    )
    return manifest, totals


def _stored_ledger(file: Path) -> WatchTotals:
    if not file.is_file():
        return WatchTotals()
    try:
        return msgspec.json.decode(read_input(file, MAX_MANIFEST_BYTES), type=WatchTotals)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{file} is damaged ({error}); remove it to analyse the segments that are left"
        ) from error
