"""Finds the engines' processes on this host by their names. Nothing is contacted."""

import os
import platform
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.engines.engine import Engine
from stallscope.engines.flags import flag_values
from stallscope.observe import files
from stallscope.run.tables import Role

Endpoint = tuple[str, int]


@dataclass(frozen=True)
class EngineTree:
    """A server's processes, with the endpoint that it `listens` on, or ranks without a server here.

    `connections` has the local and the remote end of each TCP connection that its processes hold.
    """

    root: int
    engine: str
    members: frozenset[int]
    listens: Endpoint | None
    connections: frozenset[tuple[Endpoint, Endpoint]]


def find_engine_trees(port: int) -> list[EngineTree]:
    """Those in our own network namespace that this user may see. `port` is that of the URL."""
    if not psutil.LINUX:
        return []
    connected: dict[int | None, list[tuple[Endpoint, Endpoint]]] = defaultdict(list)
    for socket in psutil.net_connections("tcp"):
        if socket.laddr and socket.raddr:
            connected[socket.pid].append((_unmapped(*socket.laddr), _unmapped(*socket.raddr)))
    trees = []
    for process, engine, serves in _engine_processes():
        with suppress(psutil.Error):
            members = frozenset({process.pid, *(c.pid for c in process.children(recursive=True))})
            listens = _api_endpoint(process, engine, _listening(process), port) if serves else None
            if listens or not serves:
                pairs = frozenset(pair for pid in members for pair in connected.get(pid, ()))
                trees.append(EngineTree(process.pid, engine.name, members, listens, pairs))
    below = {pid for tree in trees for pid in tree.members - {tree.root}}
    return [tree for tree in trees if tree.root not in below]


def namespace_id() -> str:
    """Equal for all callers that would find the same trees: same boot, user and namespaces."""
    if not psutil.LINUX:
        return platform.node()
    spaces = (Path(f"/proc/self/ns/{kind}").readlink() for kind in ("net", "pid"))
    return " ".join(
        [files.read("/proc/sys/kernel/random/boot_id"), str(os.getuid()), *map(str, spaces)]
    )


def _engine_processes() -> list[tuple[psutil.Process, Engine, bool]]:
    """With whether each may be a server: it has the engine's name, or started its scheduler."""
    ours = Path("/proc/self/ns/net").readlink()
    found: dict[int, tuple[psutil.Process, Engine, bool]] = {}
    for pid in files.numbered_entries("/proc"):
        with suppress(psutil.Error, OSError):
            if Path(f"/proc/{pid}/ns/net").readlink() != ours:
                continue
            process, name = psutil.Process(pid), files.process_name(pid)
            program = _program(process.cmdline())
            for engine in WITH_METRICS:
                roles = [role for start, role in engine.roles.items() if name.startswith(start)]
                if roles or {program, program.partition(".")[0]} & {*engine.knobs.programs}:
                    found[pid] = process, engine, not roles
                if Role.ENGINE in roles and (parent := process.parent()) and parent.pid > 1:
                    found.setdefault(parent.pid, (parent, engine, True))
    return list(found.values())


def _program(command: list[str]) -> str:
    names = (PurePath(word).name for word in command if not word.startswith("-"))
    return next((name for name in names if not name.startswith("python")), "")


def _listening(process: psutil.Process) -> list[Endpoint]:
    sockets = process.net_connections("tcp")
    return [(s.laddr[0], s.laddr[1]) for s in sockets if s.status == psutil.CONN_LISTEN]


def _api_endpoint(
    process: psutil.Process, engine: Engine, own: list[Endpoint], port: int
) -> Endpoint | None:
    """The API's endpoint. The other ports belong to its ranks, and must not be contacted."""
    named = flag_values(process.cmdline()).get("--port")
    meant = [end for end in own if str(end[1]) in (named or str(engine.port), str(port))]
    alone = own if len(own) == 1 and not process.children() else []
    return min(meant or alone, default=None)


def _unmapped(host: str, port: int) -> Endpoint:
    return host.removeprefix("::ffff:"), port
