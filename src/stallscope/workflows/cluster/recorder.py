"""The actor on each host: it finds the engines there, and records each as `diagnose` would."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from stallscope.engines.address import NOWHERE, Address
from stallscope.engines.catalogue import engine_named
from stallscope.engines.discovery import Discovery, discover, discover_replica
from stallscope.errors import ServerError
from stallscope.fleet.recording_actor import RecordingActor
from stallscope.observe.affinity import away_from
from stallscope.observe.engine_processes import (
    Endpoint,
    EngineTree,
    find_engine_trees,
    namespace_id,
)
from stallscope.observe.exchanges import Exchanges
from stallscope.observe.listener import find_server
from stallscope.observe.own_processes import OwnProcesses
from stallscope.run.manifest import Manifest, MissingSignal, Server
from stallscope.workflows.instruments import Access, Instruments
from stallscope.workflows.replicas import RecordedPart
from stallscope.workflows.server_observer import ServerObserver

_TIMEOUT_S = 10.0
_ACTORS = ("ray::Recorder", "ray::Sender")
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class HostScan:
    """`listener` is the process that listens at the user's URL, if that is on this host."""

    trees: list[EngineTree]
    listener: int | None
    namespace: str


@dataclass(frozen=True)
class RecordingTask:
    """One replica's processes on one host. `given` is its address, if the user gave that."""

    part: int
    name: str
    trees: list[EngineTree]
    given: Address | None
    # Its pid, if it runs on that host.
    driver: int | None


class Recorder(RecordingActor):
    def __init__(self) -> None:
        super().__init__()
        self._recorded: dict[int, RecordedPart] = {}
        self._found: dict[int, Discovery] = {}
        self._engine_cpus: frozenset[int] = frozenset()

    def scan(self, address: Address, may_be_here: bool) -> HostScan:
        listener = find_server(address, None) if may_be_here else None
        return HostScan(
            find_engine_trees(address.port),
            listener if isinstance(listener, int) else None,
            namespace_id(),
        )

    def ask_models(self, servers: list[EngineTree]) -> dict[int, tuple[str, ...]]:
        """What each lists. No key is sent: any process can take an engine's name."""
        for tree in servers:
            with suppress(ServerError):
                if tree.listens:
                    self._found[tree.root] = discover_replica(_local(tree.listens), _TIMEOUT_S)
        return {root: found.server.models for root, found in self._found.items()}

    def add_replica(
        self, task: RecordingTask, manifest: Manifest, access: Access | None
    ) -> frozenset[int]:
        """Returns the CPUs of all the engines that it records."""
        first, *others = task.trees
        address = (task.given or _local(first.listens)) if first.listens else NOWHERE
        if task.given:
            with suppress(ServerError):
                self._found[first.root] = discover(address, manifest.workload.model, _TIMEOUT_S)
        found = self._found.get(first.root) or _without_discovery(first, task.name, manifest)
        ranks = tuple(tree.root for tree in others)
        access = access and dataclasses.replace(access, pid=first.root, ranks=ranks)
        own_processes = OwnProcesses(_ACTORS, task.driver)
        instruments = Instruments(address, found.engine, access, own_processes.run_ns)
        observer = ServerObserver(address, found, instruments)
        own = observer.describe(replace(manifest, server=found.server, log=None))
        exchanges = Exchanges(*first.listens) if first.listens and not task.given else None
        writer = self._open_part(task.part, own)
        self._recorded[task.part] = RecordedPart(observer, writer, exchanges, [first.root, *ranks])
        self._engine_cpus |= instruments.engine_cpus
        return self._engine_cpus

    def start(self) -> None:
        with away_from(self._engine_cpus):
            for recorded in self._recorded.values():
                recorded.start()

    def begin_load(self) -> None:
        with away_from(self._engine_cpus):
            for recorded in self._recorded.values():
                recorded.observer.begin_load(recorded.writer.emit)

    def end_load(self, patient: bool) -> bool:
        return sum(recorded.observer.end_load(patient) for recorded in self._recorded.values()) > 0

    def ask_for_kernels(self) -> bool:
        return sum(recorded.observer.ask_for_kernels() for recorded in self._recorded.values()) > 0

    def _stop(self) -> dict[int, tuple[MissingSignal, ...]]:
        return {part: recorded.stop() for part, recorded in self._recorded.items()}


def _local(listens: Endpoint) -> Address:
    host, port = listens
    return Address(False, _LOOPBACK_OF.get(host, host), port)


def _without_discovery(tree: EngineTree, name: str, manifest: Manifest) -> Discovery:
    server = Server(name, tree.engine)
    return Discovery(engine_named(tree.engine), server, manifest.workload.model, lambda path: None)
