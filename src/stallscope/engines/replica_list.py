"""The replicas behind a URL: those that the user names, or has us look up."""

import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stallscope.engines.address import Address, parse_address, parse_metrics_address
from stallscope.engines.catalogue import OTHER
from stallscope.engines.discovery import page_reader
from stallscope.engines.routers import Worker, router_at
from stallscope.engines.secret_words import redacted_url
from stallscope.errors import InputError, ServerError, errors_at
from stallscope.run.inputs import read_input
from stallscope.run.manifest import Part, ServingRole

MAX_REPLICAS = 64

# What the Python API takes as `metrics` and as `replicas`.
MetricsUrls = str | Sequence[str] | None
ReplicaSource = str | os.PathLike[str] | None

_ROUTER, _DNS = "router", "dns:"
_MAX_FILE_BYTES = 2**20
_MAX_NAME = 200
_TIMEOUT_S = 10.0
_WEIGHT = re.compile(r"\s+weight=(\S*)$")


@dataclass(frozen=True)
class Listed:
    """`weight` is the capacity that the user says it has. One with a `refusal` is not contacted."""

    name: str
    address: Address | None
    weight: float = 1.0
    role: ServingRole = ""
    refusal: str = ""

    @property
    def part(self) -> Part:
        return Part(0, self.name, weight=self.weight, role=self.role, lost=self.refusal)


class ReplicaList:
    """Each `read` asks the file, the DNS or the router again."""

    def __init__(self, front: Address, metrics: MetricsUrls, source: ReplicaSource) -> None:
        urls = [metrics] if isinstance(metrics, str) else list(metrics or ())
        if len(urls) > MAX_REPLICAS:
            raise InputError(_too_many("--metrics", len(urls)))
        self.front, self._source = front, source
        self._given = _distinct([self._entry(url) for url in urls])
        if source is not None and not (source == _ROUTER or self._dns_name):
            self.read()

    @property
    def several(self) -> bool:
        """False if the URL is that of an engine, or of a proxy before the `only` one."""
        return self._source is not None or len(self._given) > 1

    @property
    def only(self) -> Address | None:
        return self._given[0].address if self._given and not self.several else None

    def read(self) -> list[Listed]:
        """Raises InputError or ServerError."""
        with errors_at("--replicas"):
            listed = _distinct([*self._given, *self._from_source()])
        if len(listed) > MAX_REPLICAS:
            raise InputError(_too_many("--replicas", len(listed)))
        if not listed:
            raise InputError("--replicas: the list is empty")
        return listed

    @property
    def _dns_name(self) -> Address | None:
        if not (isinstance(self._source, str) and self._source.startswith(_DNS)):
            return None
        return parse_metrics_address(self._source.removeprefix(_DNS), self.front, "--replicas")

    def _from_source(self) -> Iterator[Listed]:
        if self._source == _ROUTER:
            yield from self._from_router()
        elif named := self._dns_name:
            try:
                found = [replace(named, ip=ip) for ip in _resolve(named)]
            except OSError as error:
                raise ServerError(f"--replicas: {named.host}: {error.strerror}") from error
            yield from (Listed(_name(replace(one, host=one.ip)), one) for one in found)
        elif self._source is not None:
            yield from self._from_file(Path(self._source))

    def _from_file(self, path: Path) -> Iterator[Listed]:
        lines = read_input(path, _MAX_FILE_BYTES).decode(errors="replace").splitlines()
        for number, line in enumerate(lines, 1):
            if entry := line.partition("#")[0].strip():
                with errors_at(f"{path}, line {number}"):
                    listed = self._entry(entry, option=None)
                yield listed

    def _from_router(self) -> list[Listed]:
        router = router_at(self.front, page_reader([self.front], _TIMEOUT_S), OTHER)
        if router is None:
            raise ServerError(
                f"--replicas router: {self.front.url} lists no replicas at /workers or in "
                "/metrics; name them with --metrics, a file or dns:NAME:PORT"
            )
        workers = list(dict.fromkeys(router[1]))
        if len(workers) > MAX_REPLICAS:
            raise InputError(_too_many("the router", len(workers)))
        return [listed_by_router(worker, self.front) for worker in workers]

    def _entry(self, text: str, option: str | None = "--metrics") -> Listed:
        weight = "1"
        if stated := _WEIGHT.search(text := text.strip()):
            text, weight = text[: stated.start()], stated[1]
        if not (re.fullmatch(r"\d{1,6}(\.\d{1,6})?", weight, re.ASCII) and float(weight) > 0):
            raise InputError("a replica's weight must be a positive number, as in URL weight=2")
        address = parse_metrics_address(text, self.front, option)
        return Listed(_name(address), address, float(weight))


def listed_by_router(worker: Worker, router: Address) -> Listed:
    """The user did not give this address, so it gets no key, and must be one of a server."""
    name = redacted_url(worker.url)[:_MAX_NAME]
    try:
        given = parse_address(worker.url)
    except InputError:
        return Listed(name or "?", None, refusal="the router lists no HTTP address for it")
    address = Address(given.secure, given.host, given.port, ca_file=router.ca_file)
    try:
        ip = ipaddress.ip_address(_resolve(address)[0])
        router_is_here = all(_is_here(ipaddress.ip_address(one)) for one in _resolve(router))
    except OSError:
        return Listed(_name(address), None, refusal="its name does not resolve from here")
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if ip.is_link_local or ip.is_multicast or (_is_here(ip) and not router_is_here):
        refusal = "its address is local to the router's host; name it with --metrics"
        return Listed(_name(address), None, refusal=refusal)
    return Listed(_name(address), replace(address, ip=str(ip)), role=worker.role)


def _is_here(ip: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return ip.is_loopback or ip.is_unspecified


def _resolve(address: Address) -> list[str]:
    """Of one family, since a replica may have an address in each."""
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    family = min(entry[0] for entry in found)
    return sorted({str(entry[4][0]) for entry in found if entry[0] == family})


def _name(address: Address) -> str:
    return address.url.partition("://")[2][:_MAX_NAME]


def _distinct(listed: Sequence[Listed]) -> list[Listed]:
    first: dict[str, Listed] = {}
    for one in listed:
        first.setdefault(re.sub("^localhost:", "127.0.0.1:", one.name), one)
    return list(first.values())


def _too_many(source: str, count: int) -> str:
    return f"{source} names {count:,} replicas, and the limit is {MAX_REPLICAS}; name some of them"
