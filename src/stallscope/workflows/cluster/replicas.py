"""Which of the engines' processes on a cluster serve the URL, and which belong together."""

import ipaddress
from collections import defaultdict
from dataclasses import dataclass

from stallscope.fleet.cluster import Node
from stallscope.observe.engine_processes import Endpoint, EngineTree


@dataclass(frozen=True)
class PlacedTree:
    host: int
    tree: EngineTree


@dataclass(frozen=True)
class Replica:
    """Its server comes first, if it has one."""

    name: str
    members: list[PlacedTree]

    def by_host(self) -> dict[int, list[EngineTree]]:
        trees = defaultdict(list)
        for member in self.members:
            trees[member.host].append(member.tree)
        return trees


def group_replicas(placed: list[PlacedTree], nodes: list[Node]) -> list[Replica]:
    """A rank belongs to the server that it has TCP connections to, even through other ranks."""
    holders = {
        _connection_key(member.host, own, other): member
        for member in placed
        for own, other in member.tree.connections
    }
    taken = {member for member in placed if member.tree.listens}
    replicas = []
    for first in sorted(placed, key=lambda member: not member.tree.listens):
        if first in taken and not first.tree.listens:
            continue
        members = [first]
        taken.add(first)
        for member in members:
            for own, other in member.tree.connections:
                peer = holders.get(_connection_key(member.host, other, own))
                if peer and peer not in taken:
                    taken.add(peer)
                    members.append(peer)
        replicas.append(Replica(_name(first.tree, nodes[first.host]), members))
    return replicas


def is_loopback(host: str) -> bool:
    """True for the wildcard address too, which connects to this host."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _connection_key(
    host: int, own: Endpoint, other: Endpoint
) -> tuple[int | None, Endpoint, Endpoint]:
    return host if is_loopback(own[0]) else None, own, other


def _name(tree: EngineTree, node: Node) -> str:
    if not tree.listens:
        return f"{node.address}/{tree.root}"
    host, port = tree.listens
    host = node.address if is_loopback(host) else host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
