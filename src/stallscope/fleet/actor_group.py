"""The actors of one run: a recorder on every host, and the load's workers."""

import asyncio
import dataclasses
import itertools
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stallscope.engines.address import Address
from stallscope.errors import InputError
from stallscope.fleet.actor_link import ActorLink
from stallscope.fleet.clocks import HostClock
from stallscope.fleet.cluster import Node
from stallscope.fleet.recording_actor import HEARTBEAT_TIMEOUT_S, RecordingActor
from stallscope.fleet.sender import Sender
from stallscope.load.driver import WorkerShare
from stallscope.load.plan import Plan
from stallscope.load.tally import Tally
from stallscope.load.workers import Assignment
from stallscope.run.clock import now_ns
from stallscope.run.manifest import Host, Manifest, Part
from stallscope.run.writer import RunWriter

# Time for every worker to receive a stage and to open its connections.
_START_DELAY_NS = 300_000_000
_START_DELAY_PER_WORKER_NS = 2_000_000
_POLL_S = 0.1
# A fetch costs the driver the same whatever its size, so with many actors each is polled less
# often. A network partition loses the rows since the last fetch.
_FETCHES_PER_S, _MIN_FETCH_INTERVAL_S, _MAX_FETCH_INTERVAL_S = 4, 0.5, 2.0


class ActorGroup:
    """Every host gets an actor of the class `recorder`, through which its clock is read too."""

    def __init__(self, nodes: list[Node], recorder: type[RecordingActor]) -> None:
        self.recorders = [ActorLink(node, host, recorder) for host, node in enumerate(nodes)]
        self._senders: list[ActorLink] = []
        self._parts: list[tuple[Part, ActorLink]] = []
        self._clocks: list[HostClock] = []
        self._writer: RunWriter | None = None
        self._written: object = None
        self._manifest_lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_manifest_current, daemon=True)
        for link in self.recorders:
            link.wait_for_start()

    def start_senders(
        self, address: Address, plan: Plan, hosts: Collection[int], serving: Collection[int]
    ) -> None:
        """On some of `hosts`. Those `serving` an engine are used only once the others are full."""
        trusted = Path(address.ca_file).read_bytes() if address.ca_file else None
        # A copy of the address, without the TLS context that it may have made.
        self._load = dataclasses.replace(address), plan, trusted
        usable = [link for link in self.recorders if link.host in hosts and not link.lost]
        if not usable:
            link = self.recorders[min(hosts)]
            raise InputError(f"no worker can run on {link.node.name}: {link.lost}")
        for link in itertools.islice(_sender_placement(usable, serving), plan.workload.workers):
            self._senders.append(ActorLink(link.node, link.host, Sender))
        for link in self._senders:
            link.wait_for_start()
            if link.lost:
                raise InputError(f"a worker did not start on {link.node.name}: {link.lost}")

    def open(self, writer: RunWriter) -> None:
        self._writer = writer
        every_s = max(len(self.recorders) / _FETCHES_PER_S, _MAX_FETCH_INTERVAL_S)
        for recorder in self.recorders:
            links = [recorder, *(link for link in self._senders if link.host == recorder.host)]
            self._clocks.append(HostClock(links, every_s))
            self._clocks[-1].start(writer.emit)
        for links in (self.recorders, self._senders):
            every_s = min(
                max(len(links) / _FETCHES_PER_S, _MIN_FETCH_INTERVAL_S), _MAX_FETCH_INTERVAL_S
            )
            for link in links:
                link.fetch_into(writer.path, every_s)
        self._thread.start()

    def add_part(self, link: ActorLink, part: Part) -> int:
        link.parts.append(number := len(self._parts))
        self._parts.append((part, link))
        return number

    def prepare_senders(self, manifest: Manifest, engine_cpus: dict[int, frozenset[int]]) -> None:
        """After every recorder has its parts."""
        calls = []
        for worker, link in enumerate(self._senders):
            part = self.add_part(link, Part(link.host, worker=worker))
            avoid = engine_cpus.get(link.host, frozenset())
            calls.append(link.call(Sender.prepare, part, manifest, *self._load, avoid))
        for link, call in zip(self._senders, calls, strict=True):
            link.result(call)
        for link in self._links:
            link.note_folder()
        self._update_manifest()

    async def send(self, assignment: Assignment, tally: Tally) -> None:
        """Sends one stage. A lost worker's share is not sent, and the others go on."""
        senders, before = self._senders[: assignment.workers], dataclasses.replace(tally)
        await asyncio.to_thread(self._begin, senders, assignment, before.next_request)
        sending = True
        while sending:
            await asyncio.sleep(_POLL_S)
            sending = any(link.latest.sending and not link.lost for link in senders)
            tally.add_up(before, [link.latest.tally or Tally() for link in senders])
        tally.worker_lost = any(link.lost for link in senders)

    def close(self) -> None:
        """Stops the load too. A second call does nothing."""
        if self._stopping.is_set():
            return
        self._stopping.set()
        with ThreadPoolExecutor(len(self._links)) as threads:
            list(threads.map(ActorLink.close_parts, self._links))
            for clock in self._clocks:
                clock.stop()
            reached = {link.host for link in self._links if not link.lost}
            list(threads.map(lambda link: link.finish(link.host in reached), self._links))
        if self._thread.ident:
            self._thread.join()
            self._update_manifest()

    @property
    def _links(self) -> list[ActorLink]:
        return self.recorders + self._senders

    def _begin(self, senders: list[ActorLink], assignment: Assignment, first: int) -> None:
        clocks = {link.host: self._clocks[link.host].current_map() for link in senders}
        start_ns = now_ns() + _START_DELAY_NS + _START_DELAY_PER_WORKER_NS * len(senders)
        calls = []
        for worker, link in enumerate(senders):
            share, clock = WorkerShare(worker, len(senders)), clocks[link.host]
            order = assignment.number, assignment.stage, share, first
            calls.append(
                link.call(Sender.begin, *order, clock.on_host(start_ns)) if clock else None
            )
        for link, call in zip(senders, calls, strict=True):
            link.result(call, HEARTBEAT_TIMEOUT_S)
            link.expect_stage()

    def _keep_manifest_current(self) -> None:
        while not self._stopping.wait(1.0):
            self._update_manifest()

    def _update_manifest(self) -> None:
        """Written as things change, so that it is correct even if the driver is killed."""
        assert self._writer
        with self._manifest_lock:
            hosts = tuple(Host(r.node.name, r.node.address, r.lost) for r in self.recorders)
            parts = tuple(link.describe(part) for part, link in self._parts)
            if (hosts, parts) != self._written:
                self._written = hosts, parts
                self._writer.amend(hosts=hosts, parts=parts)
            errors = (link.write_error for link in self._links)
            self._writer.error = self._writer.error or next(filter(None, errors), None)


def _sender_placement(hosts: list[ActorLink], serving: Collection[int]) -> Iterator[ActorLink]:
    free = [link for link in hosts if link.host not in serving]
    for turn in range(max((link.node.cpus for link in free), default=0) or 1):
        yield from (link for link in free if turn < max(link.node.cpus, 1))
    yield from itertools.cycle(sorted(hosts, key=lambda link: link.host not in serving))
