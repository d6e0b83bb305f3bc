"""Watches the replicas behind a URL as they come and go. Each is a part of every segment."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from stallscope.engines.discovery import discover
from stallscope.engines.replica_list import Listed, ReplicaList
from stallscope.errors import InputError, ServerError
from stallscope.observe.poller import Poller
from stallscope.observe.scraper import Scraper
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.manifest import Ending, MissingSignal, Part, part_folder
from stallscope.run.tables import Emit
from stallscope.workflows.replicas import Contacted, at_once, behind, contact, contact_all
from stallscope.workflows.watch.recorder import Recorder
from stallscope.workflows.watch.segment import MetricsRelay, Segment
from stallscope.workflows.watch.target import Target, TargetFinder, target_at

_LIST_EVERY_S = 10.0
_RETRY_S = 2.0
_TIMEOUT_S = 20.0
# A replica that keeps coming and going must not cut the others' segments too short to judge.
_LEAST_SEGMENT_S = 5.0


class ReplicaFinder(TargetFinder):
    """Its target is the URL as a whole. `contacted` has the replicas as `find` last saw them."""

    def __init__(self, replicas: ReplicaList, pid: int | None) -> None:
        if pid is not None:
            raise InputError("--pid is for one server; leave it or the other replicas out")
        super().__init__(replicas.front, None, None)
        self.replicas = replicas
        self.contacted: list[tuple[Listed, Contacted]] = []

    def find(self, timeout_s: float) -> Target:
        front, listed = discover(self.replicas.front, "-", timeout_s), self.replicas.read()
        contacted = contact_all(listed, timeout_s)
        found = behind(front, contacted)
        self.contacted = list(zip(listed, contacted, strict=True))
        return Target(self.replicas.front, found.engine, found.server, None)


@dataclass(eq=False)
class _Member:
    """One lifetime of a replica's process, or the time in which it is lost."""

    listed: Listed
    part: Part
    target: Target | None = None
    scraper: Scraper | None = None
    relay: MetricsRelay = field(default_factory=MetricsRelay)

    def is_gone(self) -> bool:
        refused = self.scraper is not None and self.scraper.was_refused
        return refused or (self.target is not None and self.target.has_exited())

    def stop(self) -> None:
        if self.scraper:
            self.scraper.stop()


def _joined(listed: Listed, contacted: Contacted) -> _Member:
    address, found = contacted.address, contacted.found
    if not (address and found):
        return _Member(listed, contacted.part)
    # Under a path, the process at that port is a proxy that other replicas share.
    shared = Target(address, found.engine, found.server, None, proxied=True)
    target = shared if address.prefix else target_at(address, found)
    scraper = Scraper(address, found.engine)
    member = _Member(listed, contacted.part, target, scraper)
    scraper.start(member.relay.emit)
    if scraper.missing and not target.root:
        return _Member(listed, replace(contacted.part, lost=scraper.missing[0].reason))
    return member


class _Members(Poller):
    """Keeps `current` up to date, on threads that the recording never waits for."""

    every_s = 0.25
    join_s = 0.5

    def __init__(self, finder: ReplicaFinder) -> None:
        super().__init__()
        self._replicas = finder.replicas
        joined = at_once(lambda pair: _joined(*pair), finder.contacted)
        self._members = {member.listed.name: member for member in joined}
        self._listed = [listed for listed, _ in finder.contacted]
        self._read_s = time.monotonic()
        # When each lost replica may be tried again. Never, while a try is under way.
        self._due_s: dict[str, float] = {}
        self._lock = threading.Lock()

    @property
    def current(self) -> list[_Member]:
        with self._lock:
            return list(self._members.values())

    def poll(self, emit: Emit) -> None:
        gone = [member for member in self.current if member.is_gone()]
        # One that has left the list was scaled down, which is no outage.
        if gone or time.monotonic() - self._read_s >= _LIST_EVERY_S:
            self._read_list()
        with self._lock:
            before, self._members = self._members, {}
            for listed in self._listed:
                member = before.get(listed.name)
                if member in gone:
                    member = _Member(listed, replace(listed.part, lost="it stopped answering"))
                if member:
                    self._members[listed.name] = member
            left = [one for name, one in before.items() if self._members.get(name) is not one]
            waiting = [one for one in self._listed if not self._is_recorded(one.name)]
            self._due_s = {one.name: self._due_s.get(one.name, 0.0) for one in waiting}
            for listed in waiting:
                if time.monotonic() >= self._due_s[listed.name]:
                    self._due_s[listed.name] = float("inf")
                    threading.Thread(target=self._try, args=(listed,), daemon=True).start()
        at_once(_Member.stop, left)

    def stop(self) -> None:
        super().stop()
        at_once(_Member.stop, self.current)

    def _is_recorded(self, name: str) -> bool:
        return name in self._members and self._members[name].target is not None

    def _read_list(self) -> None:
        """A list that cannot be read, as a file that is being rewritten, stays as it was."""
        try:
            self._listed, self.missing = self._replicas.read(), []
        except (InputError, ServerError):
            reason = "at times it could not be read, or was empty or too long"
            self.note_missing("changes to the list of replicas", reason, "check --replicas")
        self._read_s = time.monotonic()

    def _try(self, listed: Listed) -> None:
        member = _joined(listed, contact(listed, _TIMEOUT_S))
        with self._lock:
            wanted = listed.name in self._due_s and not self._is_recorded(listed.name)
            if wanted := wanted and not self._stopping.is_set():
                self._due_s[listed.name] = time.monotonic() + _RETRY_S
                if member.target or listed.name not in self._members:
                    self._members[listed.name] = member
        if not wanted:
            member.stop()


class ReplicaRecorder(Recorder):
    def run(self, first: Target) -> Ending:
        assert isinstance(self._finder, ReplicaFinder)
        members, ending = _Members(self._finder), None
        segment: Segment | None = None
        members.start(lambda row: None)
        self._status.server = first.server
        self._status.is_up = lambda: any(
            m.scraper and m.scraper.is_answered() for m in members.current
        )
        self._status.lost_replicas = lambda: [
            m.listed.name for m in members.current if not m.target
        ]
        try:
            while ending is None:
                previous, current = segment, members.current
                segment = self._open(first, current, tuple(members.missing))
                if previous:
                    self._close(previous, segment.started_ns, Ending.COMPLETE)
                ending = self._fill(segment, partial(_changed, segment, current, members))
                ending = None if ending is Ending.SERVER_GONE else ending
        except (InputError, OSError):
            ending = Ending.WRITE_FAILED
        finally:
            self.ended_ns = now_ns()
            members.stop()
            with suppress(OSError):
                if segment:
                    self._close(segment, self.ended_ns, ending or Ending.WRITE_FAILED)
        if ending is Ending.COMPLETE and not any(member.target for member in members.current):
            return Ending.SERVER_GONE
        return Ending.WRITE_FAILED if segment and segment.writer.error else ending

    def _open(
        self, whole: Target, members: list[_Member], missing: tuple[MissingSignal, ...]
    ) -> Segment:
        self._avoid_engine_cpus([member.target for member in members if member.target])
        self._number += 1
        begin = partial(Segment, self._path, self._number)
        segment = begin(whole, missing, parts=tuple(member.part for member in members))
        for number, member in enumerate(members):
            if member.target and member.scraper:
                own = begin(member.target, (*member.scraper.missing,), folder=part_folder(number))
                member.relay.switch_to(own.writer.emit)
                segment.members.append((own, member.is_gone))
        return segment


def _changed(segment: Segment, recorded: list[_Member], members: _Members) -> Ending | None:
    """Past its end, a replica that died would seem to be stalled."""
    current = members.current
    left = any(member.target and member not in current for member in recorded)
    long_enough = now_ns() - segment.started_ns >= _LEAST_SEGMENT_S * NS_PER_S
    return Ending.SERVER_GONE if left or (long_enough and current != recorded) else None
