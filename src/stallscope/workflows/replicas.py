"""Records each replica behind a URL from this host, as a part of the run."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from stallscope.engines.address import Address
from stallscope.engines.discovery import Discovery, discover_replica
from stallscope.engines.replica_list import MAX_REPLICAS, Listed
from stallscope.errors import ServerError
from stallscope.observe.exchanges import Exchanges
from stallscope.observe.listener import command_line, listening_endpoint
from stallscope.observe.poller import Poller
from stallscope.run.fleet_tables import ENDED_SIGNAL
from stallscope.run.manifest import Ending, Manifest, MissingSignal, Part, Server, part_folder
from stallscope.run.tables import Emit
from stallscope.run.writer import RunWriter
from stallscope.workflows.instruments import Access, Instruments
from stallscope.workflows.server_observer import ServerObserver

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def at_once(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """So that a replica that is slow to answer holds up no other."""
    with ThreadPoolExecutor(MAX_REPLICAS, thread_name_prefix="replica") as threads:
        return list(threads.map(work, items))


@dataclass(frozen=True)
class Contacted:
    """Without `found`, its `part` says why it is lost."""

    part: Part
    address: Address | None = None
    found: Discovery | None = None


def contact(listed: Listed, timeout_s: float) -> Contacted:
    if listed.address is None:
        return Contacted(listed.part)
    try:
        found = discover_replica(listed.address, timeout_s)
    except ServerError as error:
        return Contacted(replace(listed.part, lost=str(error)))
    return Contacted(replace(listed.part, role=listed.role or found.role()), listed.address, found)


def contact_all(listed: Sequence[Listed], timeout_s: float) -> list[Contacted]:
    return at_once(lambda one: contact(one, timeout_s), listed)


def behind(front: Discovery, replicas: Sequence[Contacted]) -> Discovery:
    """The URL as a whole: the models that it lists, and the engine that most replicas run."""
    found = [one.found for one in replicas if one.found]
    if not found:
        first = replicas[0].part
        raise ServerError(f"no replica can be read; {first.replica}: {first.lost}")
    name = statistics.mode(one.engine.name for one in found)
    usual = next(one for one in found if one.engine.name == name)
    server = Server(front.server.url, name, usual.server.version, front.server.models)
    return Discovery(usual.engine, server, front.model, front.fetch)


@dataclass(frozen=True)
class RecordedPart:
    """`roots` are the processes that must last for the replica to count as whole."""

    observer: ServerObserver
    writer: RunWriter
    exchanges: Exchanges | None
    roots: list[int]

    def start(self) -> None:
        self.observer.start(self.writer)
        if self.exchanges:
            self.exchanges.start(self.writer.emit)

    def stop(self) -> tuple[MissingSignal, ...]:
        missing = list(self.observer.stop())
        if self.exchanges:
            self.exchanges.stop()
            missing += self.exchanges.missing
        if not all(map(command_line, self.roots)):
            missing.append(MissingSignal(ENDED_SIGNAL, "the engine's process ended", "see its log"))
        elif self.observer.went_away:
            missing.append(MissingSignal(ENDED_SIGNAL, "/metrics stopped answering", "see its log"))
        return tuple(missing)


class _Flusher(Poller):
    def __init__(self, parts: Sequence[RecordedPart]) -> None:
        super().__init__()
        self._parts = parts

    def poll(self, emit: Emit) -> None:
        for part in self._parts:
            part.writer.flush()


class ReplicaObservers:
    """Stands in for a `ServerObserver`."""

    def __init__(
        self, replicas: Sequence[Contacted], access: Access | None, workers_ns: Callable[[], int]
    ) -> None:
        access = access and Access(deep=access.deep, kernels=access.kernels)
        self.parts = tuple(one.part for one in replicas)
        self._observers = {
            number: _observer(one.address, one.found, access, workers_ns)
            for number, one in enumerate(replicas)
            if one.address and one.found
        }
        self._recorded: list[RecordedPart] = []
        self._flusher = _Flusher(self._recorded)

    @property
    def engine_cpus(self) -> frozenset[int]:
        every = self._observers.values()
        return frozenset(cpu for one in every for cpu in one.instruments.engine_cpus)

    def start(self, writer: RunWriter) -> None:
        manifests = at_once(lambda one: _described(one, writer.manifest), self._observers.values())
        for (number, observer), own in zip(self._observers.items(), manifests, strict=True):
            root, seen = observer.instruments.root, observer.instruments.access is not None
            listens = listening_endpoint(observer.address) if seen else None
            part = RecordedPart(
                observer,
                RunWriter(writer.path / part_folder(number), own),
                Exchanges(*listens) if listens else None,
                [root] if root else [],
            )
            self._recorded.append(part)
            part.start()
        self._flusher.start(writer.emit)

    def begin_load(self, emit: Emit) -> None:
        at_once(lambda part: part.observer.begin_load(part.writer.emit), self._recorded)

    def end_load(self, patient: bool) -> bool:
        return any(at_once(lambda part: part.observer.end_load(patient), self._recorded))

    def ask_for_kernels(self) -> bool:
        return sum(part.observer.ask_for_kernels() for part in self._recorded) > 0

    def stop(self) -> tuple[MissingSignal, ...]:
        self._flusher.stop()
        at_once(lambda part: part.writer.close(Ending.COMPLETE, part.stop()), self._recorded)
        return ()


def _observer(
    address: Address, found: Discovery, access: Access | None, workers_ns: Callable[[], int]
) -> ServerObserver:
    # Under a path, the process at that port is a proxy that other replicas share.
    own = access and dataclasses.replace(access, proxied=bool(address.prefix))
    return ServerObserver(address, found, Instruments(address, found.engine, own, workers_ns))


def _described(observer: ServerObserver, whole: Manifest) -> Manifest:
    return observer.describe(replace(whole, server=observer.found.server, missing=(), parts=()))
