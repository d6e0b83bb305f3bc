"""The driver's side of a recording on a cluster: it takes the actors through each phase."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from stallscope.engines.address import Address
from stallscope.engines.discovery import Discovery
from stallscope.errors import InputError
from stallscope.fleet.actor_group import ActorGroup
from stallscope.fleet.actor_link import call_all
from stallscope.fleet.cluster import Node, joined
from stallscope.load.plan import Plan
from stallscope.observe.engine_processes import EngineTree
from stallscope.observe.listener import HOST_SIGNALS
from stallscope.run.manifest import MissingSignal, Part
from stallscope.run.tables import Emit
from stallscope.run.writer import RunWriter
from stallscope.workflows.cluster.recorder import Recorder, RecordingTask
from stallscope.workflows.cluster.replicas import PlacedTree, Replica, group_replicas, is_loopback
from stallscope.workflows.instruments import Access
from stallscope.workflows.server_observer import ServerObserver

_NO_ENGINE = MissingSignal(
    HOST_SIGNALS,
    "no node of the cluster was seen to run an engine",
    "start Ray on each engine's host, in its container, as its user or as root",
)


class Deployment:
    """Stands in for a `ServerObserver`.

    `engine` is the URL, or --metrics. If no node runs one, `fallback` scrapes it from here.
    """

    def __init__(
        self,
        actors: ActorGroup,
        engine: Address,
        found: Discovery,
        access: Access | None,
        fallback: ServerObserver,
    ) -> None:
        self.actors, self._engine = actors, engine
        self._access = access and Access(deep=access.deep, kernels=access.kernels)
        self._nodes: list[Node] = [link.node for link in actors.recorders]
        self._replicas, self._direct = self._find_replicas(found)
        self._fallback = None if self._replicas else fallback

    def start_senders(self, address: Address, plan: Plan) -> None:
        """A loopback URL is sent to only from this host: elsewhere it would be another server."""
        local = is_loopback(address.host)
        hosts = [host for host, node in enumerate(self._nodes) if node.here or not local]
        if not hosts:
            raise InputError(f"no node of the cluster runs here, so none can reach {address.url}")
        serving = {member.host for replica in self._replicas for member in replica.members}
        self.actors.start_senders(address, plan, hosts, serving)

    def start(self, writer: RunWriter) -> None:
        self.actors.open(writer)
        given, calls = dataclasses.replace(self._engine) if self._direct else None, []
        for replica in self._replicas:
            for host, trees in replica.by_host().items():
                link = self.actors.recorders[host]
                part = self.actors.add_part(link, Part(host, replica.name, self._direct))
                task = RecordingTask(
                    part,
                    replica.name,
                    trees,
                    given if trees[0].listens else None,
                    os.getpid() if link.node.here else None,
                )
                calls.append(
                    (link, link.call(Recorder.add_replica, task, writer.manifest, self._access))
                )
        engine_cpus: dict[int, frozenset[int]] = {}
        for link, call in calls:
            taken = link.result(call) or frozenset()
            engine_cpus[link.host] = engine_cpus.get(link.host, frozenset()) | taken
        self.actors.prepare_senders(writer.manifest, engine_cpus)
        call_all(self.actors.recorders, Recorder.start)

    def begin_load(self, emit: Emit) -> None:
        if self._fallback:
            self._fallback.begin_load(emit)
        call_all(self.actors.recorders, Recorder.begin_load)

    def end_load(self, patient: bool) -> bool:
        if self._fallback:
            return self._fallback.end_load(patient)
        return any(call_all(self.actors.recorders, Recorder.end_load, patient))

    def ask_for_kernels(self) -> bool:
        return any(call_all(self.actors.recorders, Recorder.ask_for_kernels))

    def stop(self) -> tuple[MissingSignal, ...]:
        self.actors.close()
        if not self._fallback:
            return ()
        return (*self._fallback.stop(), *([_NO_ENGINE] if self._access else []))

    def _find_replicas(self, found: Discovery) -> tuple[list[Replica], bool]:
        """Also returns whether the URL is the only replica's own, with no router between."""
        links, engine = self.actors.recorders, self._engine
        bare = Address(engine.secure, engine.host, engine.port)
        calls = [
            link.call(Recorder.scan, bare, link.node.here or not is_loopback(bare.host))
            for link in links
        ]
        placed, listeners, namespaces = [], [], set()
        for link, call in zip(links, calls, strict=True):
            # Several nodes on one host see the same processes.
            if (scan := link.result(call)) and scan.namespace not in namespaces:
                namespaces.add(scan.namespace)
                placed += [PlacedTree(link.host, tree) for tree in scan.trees]
                listeners += [(link.host, scan.listener)] if scan.listener else []
        replicas = group_replicas(placed, self._nodes)
        for replica in replicas:
            server = replica.members[0]
            at_port = server.tree.listens and server.tree.listens[1] == engine.port
            if at_port and any(h == server.host and p in server.tree.members for h, p in listeners):
                return [replica], True
        if routed := self._serving(replicas, found):
            return routed, False
        # As on one machine: whatever listens there may be the engine, under any name.
        for host, pid in listeners:
            listens = engine.host, engine.port
            tree = EngineTree(pid, found.engine.name, frozenset({pid}), listens, frozenset())
            return [Replica(engine.authority, [PlacedTree(host, tree)])], True
        return [], False

    def _serving(self, replicas: list[Replica], found: Discovery) -> list[Replica]:
        """The replicas that serve the model. All do, if a router has renamed the model."""
        servers = [replica for replica in replicas if replica.members[0].tree.listens]
        if not servers:
            return replicas
        trees: dict[int, list[EngineTree]] = {}
        for replica in servers:
            trees.setdefault(replica.members[0].host, []).append(replica.members[0].tree)
        links = self.actors.recorders
        calls = {host: links[host].call(Recorder.ask_models, own) for host, own in trees.items()}
        listed = {host: links[host].result(call) or {} for host, call in calls.items()}

        def models(replica: Replica) -> tuple[str, ...]:
            return listed[replica.members[0].host].get(replica.members[0].tree.root, ())

        if not any(found.model in models(replica) for replica in servers):
            return servers
        return [r for r in servers if found.model in models(r) or not models(r)]


@contextmanager
def actor_group_on(ray: str) -> Iterator[ActorGroup]:
    with joined(ray) as nodes, closing(ActorGroup(nodes, Recorder)) as actors:
        yield actors
