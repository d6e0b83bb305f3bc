"""Records segment after segment, through the server's restarts, until it is told to stop."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stallscope.errors import InputError, ServerError
from stallscope.observe.scraper import GONE_AFTER_S, Scraper
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.manifest import Ending
from stallscope.workflows.watch.retention import SEGMENT_SHARE, Retention, disk_bytes
from stallscope.workflows.watch.segment import MetricsRelay, Segment
from stallscope.workflows.watch.status import Status
from stallscope.workflows.watch.target import Target, TargetFinder

if TYPE_CHECKING:
    from stallscope.workflows.watch.summary import Summary

_TICK_S = 0.25
_FLUSH_EVERY_S = 1.0
_RETRY_S = 1.0
_RETRY_TIMEOUT_S = 5.0
_GONE_AFTER_S = GONE_AFTER_S
# A remainder of less than this share of a segment is added to the last one.
_MAX_LAST_SEGMENT = 1.25
# The open segment is previewed this often, if that takes no more than this share of the time.
_PREVIEW_EVERY_S, _PREVIEW_SHARE = 5.0, 0.02


@dataclass(frozen=True)
class Limits:
    duration_s: float | None
    cap_bytes: int
    segment_s: float = 60.0


class Recorder:
    """It adds each closed segment to the summary. With `previews`, the open one is shown too."""

    def __init__(
        self, path: Path, finder: TargetFinder, limits: Limits, status: Status, previews: bool
    ) -> None:
        self._path, self._finder, self._limits, self._status = path, finder, limits, status
        self._preview_s = _PREVIEW_EVERY_S if previews else math.inf
        self._previewed_ns = 0
        self._summary: Summary | None = None
        self.stopping = threading.Event()
        self.ended_ns: int | None = None
        self._retention = Retention(path, limits.cap_bytes)
        self._deadline_ns = math.inf
        self._number = 0
        self._allowed_cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()

    def run(self, first: Target) -> Ending:
        """Needs a thread of its own, where Ctrl-C cannot interrupt a change of segments."""
        target: Target | None = first
        try:
            while target:
                ending = self._record_until_exit(target)
                if ending is not Ending.SERVER_GONE:
                    return ending
                target = self._wait_for_server()
        except (InputError, OSError):
            return Ending.WRITE_FAILED
        self.ended_ns = now_ns()
        return Ending.SERVER_GONE

    def _record_until_exit(self, target: Target) -> Ending:
        """Until the watch ends or this process of the server does."""
        self._avoid_engine_cpus([target])
        relay = MetricsRelay()
        scraper: Scraper | None = None
        segment: Segment | None = None
        ending = None
        try:
            while ending is None:
                # A page that failed as the server came up may work by now.
                if target.direct and (scraper is None or scraper.missing):
                    scraper = Scraper(target.direct, target.engine)
                    scraper.start(relay.emit)
                self._status.server = target.server
                self._status.is_up = (
                    scraper.is_answered
                    if scraper and not scraper.missing
                    else lambda: bool(target.root)
                )
                self._number += 1
                missing = tuple(scraper.missing) if scraper else ()
                previous, segment = segment, Segment(self._path, self._number, target, missing)
                relay.switch_to(segment.writer.emit)
                if previous:
                    self._close(previous, segment.started_ns, Ending.COMPLETE)
                ending = self._fill(segment, partial(_ending_of, target, scraper))
        finally:
            self.ended_ns = now_ns()
            if ending is Ending.SERVER_GONE:
                self._status.is_up = lambda: False
            if scraper:
                scraper.stop()
            if segment:
                self._close(segment, self.ended_ns, ending or Ending.WRITE_FAILED)
        return Ending.WRITE_FAILED if segment and segment.writer.error else ending

    def _fill(self, segment: Segment, ended: Callable[[], Ending | None]) -> Ending | None:
        """None if another segment is to follow."""
        limits, flushed_s = self._limits, time.monotonic()
        if limits.duration_s and self._number == 1:
            self._deadline_ns = segment.started_ns + limits.duration_s * NS_PER_S
        due_ns = segment.started_ns + limits.segment_s * NS_PER_S
        if self._deadline_ns < segment.started_ns + _MAX_LAST_SEGMENT * limits.segment_s * NS_PER_S:
            due_ns = math.inf
        while not self._is_over_after(_TICK_S):
            if ending := ended():
                return ending
            if now_ns() >= due_ns:
                return None
            if time.monotonic() - flushed_s >= _FLUSH_EVERY_S:
                segment.flush()
                flushed_s = time.monotonic()
                if segment.writer.error:
                    return Ending.WRITE_FAILED
                if disk_bytes(segment.writer.path) > SEGMENT_SHARE * limits.cap_bytes:
                    return None
                self._preview_if_due(segment)
        early = self.stopping.is_set() and limits.duration_s is not None
        return Ending.INTERRUPTED if early else Ending.COMPLETE

    def _preview_if_due(self, segment: Segment) -> None:
        due_ns = max(segment.started_ns, self._previewed_ns) + self._preview_s * NS_PER_S
        # Near the deadline it would only delay the end.
        if due_ns <= now_ns() < self._deadline_ns - 2e9:
            began_s, first = time.thread_time(), self._summary is None
            self._summary = self._summary or self._new_summary()
            self._status.preview(self._summary.draft(segment.number))
            # The first one also imports the analysis.
            took_s = 0 if first else time.thread_time() - began_s
            self._preview_s = max(_PREVIEW_EVERY_S, took_s / _PREVIEW_SHARE)
            self._previewed_ns = now_ns()

    def _close(self, segment: Segment, ended_ns: int, ending: Ending) -> None:
        segment.close(ended_ns, ending)
        self._summary = self._summary or self._new_summary()
        cost_s = self._summary.fold_and_save(segment.number)
        self._status.settle(self._summary.totals)
        self._retention.add(segment.number, cost_s)

    def _new_summary(self) -> "Summary":
        from stallscope.workflows.watch.summary import Summary

        return Summary(self._path, self._status.started_ns)

    def _wait_for_server(self) -> Target | None:
        while not self._is_over_after(_RETRY_S):
            with suppress(ServerError):
                return self._finder.find(_RETRY_TIMEOUT_S)
        return None

    def _is_over_after(self, wait_s: float) -> bool:
        left_s = (self._deadline_ns - now_ns()) / NS_PER_S
        return self.stopping.wait(max(min(wait_s, left_s), 0)) or left_s <= wait_s

    def _avoid_engine_cpus(self, targets: list[Target]) -> None:
        """This thread, and those that it starts, leave a pinned engine its CPUs."""
        trees = [ProcessTree(one.root.pid, one.engine.roles) for one in targets if one.root]
        if trees and self._allowed_cpus:
            taken = {cpu for tree in trees for cpu in tree.engine_cpus()}
            with suppress(OSError):
                os.sched_setaffinity(0, self._allowed_cpus - taken or self._allowed_cpus)


def _ending_of(target: Target, scraper: Scraper | None) -> Ending | None:
    if target.has_exited() or (scraper and scraper.refused_for_s() > _GONE_AFTER_S):
        return Ending.SERVER_GONE if target.direct else Ending.COMPLETE
    return None
