"""What `diagnose` may do to see the server, and the samplers that this gives it.

The sources of `--deep` are imported only for it, so that the first request leaves sooner.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec.structs import replace

from stallscope.engines.address import Address
from stallscope.engines.engine import Engine
from stallscope.errors import InputError
from stallscope.launch.log import PrivateLog
from stallscope.launch.server import DEFAULT_READY_TIMEOUT_S, check_launch, launched
from stallscope.observe.dcgm import Dcgm
from stallscope.observe.host import HostSampler
from stallscope.observe.listener import HOST_SIGNALS, check_pid, command_line, find_server
from stallscope.observe.poller import Poller
from stallscope.observe.probe_reader import ProbeReader, find_spools
from stallscope.observe.tree import ProcessTree
from stallscope.run.manifest import Hardware, MissingSignal
from stallscope.run.tables import Emit

_KERNEL_ORDERS = {"after": "now", "stalls": "stalls"}
_PROXIED = MissingSignal(HOST_SIGNALS, "it is reached through a proxy", "name its own port")


@dataclass(frozen=True)
class Access:
    pid: int | None = None
    launch: Sequence[str] | None = None
    ready_timeout_s: float | None = None
    deep: bool = False
    kernels: str | None = None
    dcgm: Address | None = None
    profile: bool = False
    profile_dir: Path | None = None
    log: Path | None = None
    # Ranks of the server on this host that are not below `pid`.
    ranks: tuple[int, ...] = ()
    # A watch lasts too long for the probe's stacks.
    stacks: bool = True
    trials: bool = True
    # What listens at the address is known not to be the engine.
    proxied: bool = False

    def check(self, address: Address, *, on_cluster: bool = False, several: bool = False) -> None:
        for flag in ("pid", "profile", "dcgm", "log"):
            if several and getattr(self, flag):
                raise InputError(f"--{flag} is for one server; leave it or the other replicas out")
        for flag, given in ("pid", self.pid), ("profile", self.profile), ("dcgm", self.dcgm):
            if given and on_cluster:
                raise InputError(f"--{flag} is for the server of one host; leave it or --ray out")
        if self.kernels not in (None, *_KERNEL_ORDERS):
            raise InputError(f"--kernels takes {' or '.join(_KERNEL_ORDERS)}")
        if self.profile and self.kernels:
            raise InputError("--profile and --kernels both need CUPTI; choose one")
        if self.profile_dir and not self.profile:
            raise InputError("--profile-dir needs --profile")
        if self.launch is None and self.ready_timeout_s is not None:
            raise InputError("--ready-timeout needs a server's command after --")
        if self.launch is not None and self.pid is not None:
            raise InputError("--pid is for a server that already runs; leave it or the command out")
        if self.launch is not None and self.log is not None:
            raise InputError("--log is for a server that already runs; a command's output is read")
        if self.launch is not None:
            check_launch(self.launch, address, self._timeout_s)
        if self.pid is not None:
            check_pid(self.pid)

    def serving(self, address: Address, log: PrivateLog) -> AbstractContextManager[float | None]:
        """Yields how long a launched server took to answer."""
        if self.launch is None:
            return nullcontext()
        return launched(self.launch, address, log, self._timeout_s)

    @property
    def _timeout_s(self) -> float:
        return DEFAULT_READY_TIMEOUT_S if self.ready_timeout_s is None else self.ready_timeout_s


class Instruments:
    """Every data source but the load client and the metrics scraper. Empty without `access`."""

    def __init__(
        self, address: Address, engine: Engine, access: Access | None, workers_ns: Callable[[], int]
    ) -> None:
        self.access = access
        self.root: int | None = None
        self.sampler: HostSampler | None = None
        self.arguments: tuple[str, ...] = ()
        self.environment: dict[str, str] = {}
        self.engine_cpus: frozenset[int] = frozenset()
        self.missing: list[MissingSignal] = []
        self._kernels = access.kernels if access else None
        self._has_windows = engine.kernel_windows
        self.engine_pids: list[int] = []
        self._on_cpu = False
        self._probes: ProbeReader | None = None
        self._pollers: list[Poller] = []
        if access:
            root = _PROXIED if access.proxied else find_server(address, access.pid)
            self._find_host(root, access, engine, workers_ns)
            self._add_options(access, engine)

    @property
    def probed(self) -> bool:
        return self._probes is not None

    def wrap_load_emit(self, emit: Emit) -> Emit:
        """Where the load's rows go: stacks are taken when its tokens stop."""
        if not (self.access and self.access.deep and self.engine_pids):
            return emit
        from stallscope.observe.deep.stacks import Stacks, StallDetector

        stall_detector = StallDetector(emit)
        self._pollers.append(Stacks(self.engine_pids, stall_detector))
        return stall_detector.emit

    def start(self, emit: Emit) -> None:
        for source in self._sources():
            source.start(emit)

    def with_cpus_measured(self, hardware: Hardware) -> Hardware:
        """Adds one reading of the engine's CPUs."""
        from stallscope.observe.cpu_peaks import measure_cpu_peaks
        from stallscope.observe.host_speed import measure_host_work_us

        if not (self.sampler and self.engine_cpus):
            return hardware
        # Else the measurement would count as a neighbour in the load's last second.
        self.sampler.catch_up()
        if not self._on_cpu:
            took_us = measure_host_work_us(self.engine_cpus)
            return replace(hardware, host_work_us=(*hardware.host_work_us, took_us))
        peaks = measure_cpu_peaks(self.engine_cpus)
        return replace(hardware, cpu_peaks=(*hardware.cpu_peaks, peaks)) if peaks else hardware

    def ask_for_kernels(self, when: str) -> bool:
        """Orders a kernel window if one is wanted `when`. Returns whether it did."""
        if not (self._probes and self._has_windows and self._kernels == when):
            return False
        self._probes.ask_for_kernels(_KERNEL_ORDERS[when])
        return True

    def stop(self) -> None:
        with ExitStack() as stack:
            for source in self._sources():
                stack.callback(source.stop)

    def missing_since_start(self) -> list[MissingSignal]:
        return [missing for poller in self._pollers for missing in poller.missing]

    def _sources(self) -> list[Poller]:
        return [*self._pollers, self.sampler] if self.sampler else [*self._pollers]

    def _find_host(
        self,
        root: int | MissingSignal,
        access: Access,
        engine: Engine,
        workers_ns: Callable[[], int],
    ) -> None:
        if isinstance(root, MissingSignal):
            self.missing.append(root)
            return
        self.root, tree = root, ProcessTree(root, engine.roles, access.ranks)
        self.sampler = HostSampler(tree, workers_ns)
        self.missing += self.sampler.missing
        self.arguments, self._on_cpu = tuple(command_line(root)), not tree.devices
        with suppress(psutil.Error, OSError):
            self.environment = psutil.Process(root).environ()
        self.engine_cpus, self.engine_pids = frozenset(tree.engine_cpus()), tree.engine_pids()
        if spools := find_spools(tree.members):
            self._probes = ProbeReader(spools, stacks=access.stacks)
            self._pollers.append(self._probes)

    def _add_options(self, access: Access, engine: Engine) -> None:
        gpus = self.sampler.gpus if self.sampler else None
        # A window holds steps up, which matters little on a server that has no other clients.
        if gpus and access.launch and not access.profile:
            self._kernels = self._kernels or "after"
        if access.dcgm:
            self._pollers.append(Dcgm(access.dcgm, gpus.uuids() if gpus else {}))
        if access.kernels and not (self._probes and self._has_windows and gpus):
            unlock = "start vLLM through stallscope, on an NVIDIA GPU"
            self.missing.append(
                MissingSignal("kernels", "they need vLLM's probe and a GPU", unlock)
            )
        if access.deep and self.engine_pids:
            from stallscope.observe.deep.calls import CudaCalls
            from stallscope.observe.deep.sampled_stacks import SampledStacks
            from stallscope.observe.deep.switches import Switches

            self._pollers += [CudaCalls(self.engine_pids), Switches(self.engine_pids)]
            if engine.plugin_group and not self._probes:
                self._pollers.append(SampledStacks(self.engine_pids))
        elif access.deep:
            signal = "CUDA calls, scheduler switches and stacks"
            unlock = "run as root on the server's Linux host"
            self.missing.append(
                MissingSignal(signal, "the server's processes were not seen", unlock)
            )
