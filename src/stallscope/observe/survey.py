"""Finds the engines' processes on this host by their names. Nothing is contacted."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

from stallscope.engines.catalogue import KNOWN
from stallscope.engines.engine import Engine
from stallscope.engines.serving import flags_of
from stallscope.observe import files

Endpoint = tuple[str, int]


@dataclass(frozen=True)
class Tree:
    """A server, which `listens`, or ranks that no server on this host started.

    `connections` has both ends of each that its processes hold, their own end first.
    """

    root: int
    engine: str
    members: frozenset[int]
    listens: Endpoint | None
    connections: frozenset[tuple[Endpoint, Endpoint]]


def find_trees() -> list[Tree]:
    """Those in our own network namespace, whose sockets this user may see."""
    if not psutil.LINUX:
        return []
    listening: dict[int | None, list[Endpoint]] = defaultdict(list)
    connected: dict[int | None, list[tuple[Endpoint, Endpoint]]] = defaultdict(list)
    for socket in psutil.net_connections("tcp"):
        if socket.laddr and socket.status == psutil.CONN_LISTEN:
            listening[socket.pid].append((socket.laddr[0], socket.laddr[1]))
        elif socket.laddr and socket.raddr:
            connected[socket.pid].append((_plain(*socket.laddr), _plain(*socket.raddr)))
    trees = []
    for process, engine, serves in _engine_processes():
        with suppress(psutil.Error):
            members = frozenset({process.pid, *(c.pid for c in process.children(recursive=True))})
            # A forked child may be listed as the owner of its parent's socket.
            own = [end for pid in members for end in listening.get(pid, ())]
            listens = _serving(process, engine, own) if serves else None
            if listens or not serves:
                pairs = frozenset(pair for pid in members for pair in connected.get(pid, ()))
                trees.append(Tree(process.pid, engine.name, members, listens, pairs))
    below = {pid for tree in trees for pid in tree.members - {tree.root}}
    return [tree for tree in trees if tree.root not in below]


def _engine_processes() -> Iterator[tuple[psutil.Process, Engine, bool]]:
    """With whether each is the engine's program, and not one of its ranks."""
    ours = Path("/proc/self/ns/net").readlink()
    for pid in files.numbered_entries("/proc"):
        with suppress(psutil.Error, OSError):
            if Path(f"/proc/{pid}/ns/net").readlink() != ours:
                continue
            process, name = psutil.Process(pid), files.process_name(pid)
            program = _program(process.cmdline())
            for engine in KNOWN:
                if name.startswith(tuple(engine.roles)):
                    yield process, engine, False
                elif program in engine.knobs.programs:
                    yield process, engine, True


def _program(command: list[str]) -> str:
    names = (PurePath(word).name for word in command if not word.startswith("-"))
    return next((name for name in names if not name.startswith("python")), "")


def _serving(process: psutil.Process, engine: Engine, own: list[Endpoint]) -> Endpoint | None:
    """Its other ports are those of its ranks, which must not be spoken to."""
    named = dict(flags_of(process.cmdline())).get("--port")
    meant = [end for end in own if str(end[1]) == (named or str(engine.port))]
    alone = own if len(own) == 1 and len(process.children()) == 0 else []
    return min(meant or alone, default=None)


def _plain(host: str, port: int) -> Endpoint:
    return host.removeprefix("::ffff:"), port
