"""Whose a series is, by the labels that Prometheus and Kubernetes add."""

import re
from typing import NamedTuple

from stallscope.monitoring.samples import Samples

POD_LABELS = ("pod", "pod_name", "kubernetes_pod_name", "container_label_io_kubernetes_pod_name")
NODE_LABELS = ("node", "nodename", "node_name", "kubernetes_node", "Hostname", "hostname")
LOOPBACK = ("localhost", "127.0.0.1", "[::1]")

_NAMESPACE_LABELS = ("namespace", "kubernetes_namespace", "k8s_namespace_name")
# What Kubernetes appends for a Deployment, a DaemonSet or a StatefulSet. Its hashes have no vowels.
_POD_SUFFIX = re.compile(r"(-[b-df-hj-np-tv-xz2-9]{6,10})?-([b-df-hj-np-tv-xz2-9]{5}|\d+)$")
_MOST_CHARACTERS = 200


class Server(NamedTuple):
    """One HTTP server. A pod keeps its identity when its address changes."""

    cluster: str
    namespace: str
    pod: str
    host: str
    port: str
    # Under Ray, one exporter has the series of several servers.
    worker: str

    @property
    def name(self) -> str:
        address = f"{self.host}:{self.port}" if self.port else self.host
        return " ".join(filter(None, (self.pod or address, self.worker)))

    @property
    def workload(self) -> str:
        return _POD_SUFFIX.sub("", self.pod)


def server_of(series: Samples) -> Server:
    pod, (host, port) = series.label(*POD_LABELS, "k8s_pod_name"), address_of(series)
    parts = (series.label("cluster"), namespace_of(series), pod, "" if pod else host, port)
    worker = series.label("ReplicaId", "server", "worker_addr")
    return Server(*map(shortened, (*parts, worker)))


def namespace_of(series: Samples) -> str:
    return series.label(*_NAMESPACE_LABELS)


def address_of(series: Samples) -> tuple[str, str]:
    host, colon, port = series.label("instance").rpartition(":")
    return (host, port) if colon and port.isdecimal() else (host + colon + port, "")


def scraper_of(series: Samples) -> tuple[str, ...]:
    """Tells apart the copies of a series, where two jobs or two servers scrape it."""
    return tuple(series.labels.get(name, "") for name in ("job", "prometheus_replica"))


class Machine(NamedTuple):
    """Its names as a node, and the hosts at which it is scraped."""

    nodes: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()

    def __or__(self, other: "Machine") -> "Machine":
        return Machine(self.nodes | other.nodes, self.hosts | other.hosts)

    def is_same(self, other: "Machine") -> bool:
        if self.nodes and other.nodes:
            return bool(self.nodes & other.nodes)
        return bool((self.nodes | self.hosts) & (other.nodes | other.hosts))

    @property
    def name(self) -> str:
        return shortened(min(self.nodes or self.hosts, default=""))


def machine_of(series: Samples) -> Machine:
    """DCGM's `Hostname` is often that of its container, so it only counts as one more host."""
    host, _ = address_of(series)
    hosts = {*(LOOPBACK if host in LOOPBACK else [host]), series.label("Hostname", "hostname")}
    nodes = {series.label(*NODE_LABELS[:-2])}
    return Machine(frozenset(nodes - {""}), frozenset(hosts - {""}))


def shortened(text: str) -> str:
    return text[:_MOST_CHARACTERS]
