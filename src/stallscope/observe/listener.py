"""Finds the process on this host that listens at a server's address."""

import ipaddress
import socket
import sys
from contextlib import suppress

import psutil

from stallscope.engines.address import Address
from stallscope.engines.catalogue import WITH_METRICS
from stallscope.errors import InputError
from stallscope.run.manifest import MissingSignal
from stallscope.run.tables import Role

HOST_SIGNALS = "host threads and cgroups"


def check_pid(pid: int) -> None:
    if not 0 < pid < 2**31 or not psutil.pid_exists(pid):
        raise InputError(f"--pid {pid}: there is no such process on this host")


def find_server(address: Address, pid: int | None) -> int | MissingSignal:
    """The root of the server's process tree, or why it cannot be watched."""
    if not psutil.LINUX:
        return MissingSignal(
            HOST_SIGNALS, f"this is {sys.platform}", "run on the server's Linux host"
        )
    if pid is not None:
        return pid
    targets = _local_addresses(address.ip or address.host)
    if not targets:
        return MissingSignal(HOST_SIGNALS, "the server is on another host", "run stallscope there")
    listening = [
        socket_
        for socket_ in psutil.net_connections("tcp")
        if socket_.status == psutil.CONN_LISTEN
        and socket_.laddr
        and socket_.laddr[1] == address.port
    ]
    for accepted in (targets, {"0.0.0.0", "::"}):
        if owners := {s.pid for s in listening if s.pid and s.laddr and s.laddr[0] in accepted}:
            return _with_engines(_topmost_owner(owners))
    return MissingSignal(
        HOST_SIGNALS,
        f"no process that this user can see listens on port {address.port}",
        "pass the server's --pid, or run as its user",
    )


def listening_endpoint(address: Address) -> tuple[str, int] | None:
    """What a server on this host is bound to, whoever owns it. None if it is under a path."""
    here = psutil.LINUX and not address.prefix
    if not (targets := _local_addresses(address.ip or address.host) if here else set()):
        return None
    bound = {
        s.laddr[0]
        for s in psutil.net_connections("tcp")
        if s.status == psutil.CONN_LISTEN and s.laddr and s.laddr[1] == address.port
    }
    host = min(bound & targets or bound & {"0.0.0.0", "::"}, default=None)
    return (host, address.port) if host else None


def command_line(pid: int) -> list[str]:
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []


def _local_addresses(host: str) -> set[str]:
    try:
        resolved = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except OSError:
        return set()
    ours = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    parsed = {ip: ipaddress.ip_address(ip) for ip in resolved}
    return {
        ip for ip in parsed if ip in ours or parsed[ip].is_loopback or parsed[ip].is_unspecified
    }


def _with_engines(listener: int) -> int:
    """A front end that is a program of its own may be the engines' sibling, not their parent."""

    def has_role(process: psutil.Process, wanted: Role) -> bool:
        starts = (start for e in WITH_METRICS for start, role in e.roles.items() if role is wanted)
        return process.name().startswith(tuple(starts))

    def starts_engines(process: psutil.Process) -> bool:
        return any(has_role(child, Role.ENGINE) for child in process.children())

    with suppress(psutil.Error):
        process = psutil.Process(listener)
        if has_role(process, Role.FRONTEND) and not starts_engines(process):
            parent = process.parent()
            return parent.pid if parent and starts_engines(parent) else listener
    return listener


def _topmost_owner(owners: set[int]) -> int:
    """Forked workers share their parent's socket, and any of them may be reported as its owner."""
    pid = min(owners)
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        shared = {s.laddr for s in process.net_connections() if s.status == psutil.CONN_LISTEN}
        for parent in process.parents():
            # Pid 1 holds the sockets of every service that it activates.
            if parent.pid == 1 or not shared & {s.laddr for s in parent.net_connections()}:
                break
            pid = parent.pid
    return pid
