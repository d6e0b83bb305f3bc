"""The only module that uses Ray: joining a cluster, starting an actor on a node, calling it."""

import importlib.util
import logging
import math
import os
import signal
import socket
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar, cast
from unittest import mock
from urllib.parse import urlsplit

import psutil

from stallscope.errors import InputError, StallscopeError
from stallscope.extras import install_command
from stallscope.version import __version__

LOCAL = "local"
# For a process to start and import what it needs, on a busy host.
START_S = 90.0

_CONNECT_S = 5.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# Where the first frame of the answer has its type.
_SETTINGS = slice(3, 4)
_CALLS_AT_ONCE = 4
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Ray then keeps to loopback, and does not ask the route to a public address for its own.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

T = TypeVar("T")


class LostError(Exception):
    """An actor cannot be called any more. The message says why."""


class DiedError(LostError):
    """Its process ended, which its host may well have survived."""


@dataclass(frozen=True)
class Node:
    """`name` is the first of its host's name, its address and its id that no other node has."""

    id: str
    name: str
    address: str
    cpus: int
    # Whether this process runs on it.
    here: bool


@contextmanager
def joined(address: str) -> Iterator[list[Node]]:
    """The living nodes, ours first. A program that has joined Ray itself stays joined."""
    if not importlib.util.find_spec("ray"):
        raise InputError(f"--ray needs the ray extra: {install_command('ray')}")
    with ExitStack() as stack:
        settings = _QUIET | (_ON_LOOPBACK if address == LOCAL else {})
        stack.enter_context(mock.patch.dict(os.environ, settings))
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            # Ray reports a lost node on stdout, which may be meant for JSON.
            stack.enter_context(mock.patch("ray._private.worker.print_to_stdstream"))
            _join(address.strip())
        yield _nodes()


def _join(address: str) -> None:
    import ray

    options: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    with ExitStack() as stack:
        if address == LOCAL:
            options |= {"include_dashboard": False, "object_store_memory": 2**30}
            # Even with the dashboard and usage reports off, that process would ask the clouds'
            # metadata services where it runs.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        elif address != "auto":
            _check_listening(address)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(sys.stderr))
        try:
            ray.init(address, **options)
        except Exception as error:  # Ray's errors at the start share no base class.
            raise InputError(
                f"cannot join Ray at {address}: {_last_line(error)}. Run stallscope on one of "
                "the cluster's nodes, with its versions of Python and Ray"
            ) from error


def _check_listening(address: str) -> None:
    """Ray itself would try for minutes."""
    advice = "give the head's HOST:PORT, as `ray start` printed it, or auto or local"
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not (parts.hostname and parts.port):
            raise ValueError(address)
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_S) as connection:
            connection.sendall(_HTTP2_PREFACE)
            # The head speaks gRPC, and the dashboard, whose port is better known, does not.
            if connection.recv(_SETTINGS.stop)[_SETTINGS] != b"\x04" and not os.getenv(
                "RAY_USE_TLS"
            ):
                raise ConnectionError("something else listens there")
    except ValueError as error:
        raise InputError(f"--ray {address!r} is not an address; {advice}") from error
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"no Ray answers at {address} ({reason}); {advice}") from error


def _nodes() -> list[Node]:
    import ray

    # Not the node that Ray gave this process, which is the head's if it finds no other.
    ours = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    living = [node for node in ray.nodes() if node["Alive"]]
    for node in living:
        node["short"] = f"{node['NodeManagerHostname']}-{node['NodeID'][:12]}"
    keys = ("NodeManagerHostname", "NodeManagerAddress", "short")
    name_counts = Counter(name for node in living for name in {node[key] for key in keys})
    nodes = [
        Node(
            id=node["NodeID"],
            name=next(node[key] for key in keys if name_counts[node[key]] == 1),
            address=node["NodeManagerAddress"],
            cpus=int(node["Resources"].get("CPU", 0)),
            here=node["NodeManagerAddress"] in ours,
        )
        for node in living
    ]
    return sorted(nodes, key=lambda node: (not node.here, node.address))


def free_gpus() -> int:
    import ray

    return int(ray.available_resources().get("GPU", 0))


def own_address() -> str:
    import ray

    return str(ray.util.get_node_ip_address())


class _ActorShell:
    """The one Ray actor class. It wraps one of our objects, which then need not know Ray."""

    def construct(self, version: str, kind: type) -> None:
        if version != __version__:
            raise InputError(f"it has stallscope {__version__}, and the driver {version}")
        # Ray lowers its workers' priority, which would make a load late.
        for thread in os.listdir("/proc/self/task") if sys.platform == "linux" else ():  # noqa: PTH208
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, int(thread), 0)
        self._wrapped = kind()

    def call(self, method: str, *arguments: object) -> object:
        return getattr(self._wrapped, method)(*arguments)


class Call(Generic[T]):
    def __init__(self, reference: object) -> None:
        self._reference = reference

    def result(self, timeout_s: float, given_up: Callable[[], bool] = lambda: False) -> T:
        """Raises LostError, or one of our own errors if that is what the method raised."""
        import ray

        try:
            # In 1 s waits, so that a pause of this process does not use up the timeout.
            for _ in range(math.ceil(timeout_s)):
                with suppress(ray.exceptions.GetTimeoutError):
                    return cast(T, ray.get(self._reference, timeout=1.0))
                if given_up():
                    break
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, StallscopeError):
                raise error.cause from None
            raise LostError(f"it failed: {_last_line(error.cause)}") from error
        except ray.exceptions.RayError as error:
            if "No module named" in str(error):
                raise LostError("stallscope is not installed in the Python of its Ray") from error
            raise DiedError("its process died, or Ray lost it") from error
        raise LostError(f"it gave no answer for {timeout_s:g} s")


class Actor:
    """An object on a node, or else wherever Ray has the `gpus` free. It reserves nothing more.

    Ray ends it when this process ends. No call is ever made twice.
    """

    def __init__(self, node: Node | None, kind: type, *, gpus: int = 0) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        where = NodeAffinitySchedulingStrategy(node.id, soft=False) if node else "SPREAD"
        options = {"num_cpus": 0, "num_gpus": gpus, "max_concurrency": _CALLS_AT_ONCE}
        self._handle = (
            _actor_class(kind.__name__).options(scheduling_strategy=where, **options).remote()
        )
        self.started: Call[None] = Call(self._handle.construct.remote(__version__, kind))
        self._kill = ray.kill

    def call(self, method: Callable[..., T], *arguments: object) -> Call[T]:
        """`method` is one of the object's class. It must have `started`."""
        return Call(self._handle.call.remote(method.__name__, *arguments))

    def end(self) -> None:
        self._kill(self._handle)


@cache
def _actor_class(name: str) -> Any:
    """Named after the wrapped class, which is what `ps` and Ray's own tools show."""
    import ray

    return ray.remote(type(name, (_ActorShell,), {}))


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip().rstrip(".")[:600]
