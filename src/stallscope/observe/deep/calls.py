"""The duration of each CUDA call of the engine's threads, from uprobes."""

import platform
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from stallscope.extras import install_command
from stallscope.observe import files
from stallscope.observe.deep import perf
from stallscope.observe.poller import Poller
from stallscope.run.deep_tables import CallKind, CudaCall
from stallscope.run.tables import Emit

CALLS_SIGNAL = "CUDA calls"

_LIBRARY = re.compile(r"^(\S+) r-xp .* (/.*/libcuda(?:rt)?[-.\w]*\.so[.\d]*)$", re.MULTILINE)
_FUNCTIONS = {
    CallKind.LAUNCH: "cudaLaunchKernel cudaLaunchKernelExC cuLaunchKernel cuLaunchKernelEx",
    CallKind.GRAPH_LAUNCH: "cudaGraphLaunch cuGraphLaunch",
    CallKind.COPY: "cudaMemcpy cudaMemcpyAsync cuMemcpyAsync cuMemcpyHtoDAsync_v2 "
    "cuMemcpyDtoHAsync_v2",
    CallKind.SYNCHRONISE: "cudaStreamSynchronize cudaEventSynchronize cudaDeviceSynchronize "
    "cuStreamSynchronize cuEventSynchronize cuCtxSynchronize",
}
_KINDS = {name: kind for kind, names in _FUNCTIONS.items() for name in names.split()}
_UPROBE_TYPE = Path("/sys/bus/event_source/devices/uprobe/type")
_RING_BYTES = 4 * 2**20
_SAMPLE = struct.Struct("<QQ")
# Here a return probe makes a system call that seccomp does not know, and the process dies of it.
_SECCOMP_KILLS = re.compile(r"6\.1[123]\.")


class CallReader:
    """Pairs the entries and returns of one thread. A call inside another is part of that one."""

    def __init__(self, tid: int) -> None:
        self.lost = False
        # For each event's id: the function, and whether it is the return.
        self.probes: dict[int, tuple[str, bool]] = {}
        self._tid = tid
        self._name, self._start_ns = "", 0

    def read(self, data: bytes) -> Iterator[CudaCall]:
        for kind, at in perf.records(data):
            if kind == perf.RECORD_LOST:
                self.lost, self._name = True, ""
            elif kind == perf.RECORD_SAMPLE:
                identifier, time_ns = _SAMPLE.unpack_from(data, at)
                name, returns = self.probes[identifier]
                if returns and name == self._name:
                    self._name = ""
                    yield CudaCall(self._tid, name, _KINDS[name], self._start_ns, time_ns)
                # The same function again: its last call began before the return probe was set.
                elif not returns and self._name in ("", name):
                    self._name, self._start_ns = name, time_ns


class CudaCalls(Poller):
    """Watches the main thread of each process, which is the one that launches."""

    every_s = 0.1

    def __init__(self, pids: list[int]) -> None:
        super().__init__()
        self._pids = pids
        self._rings: list[tuple[perf.Ring, CallReader]] = []

    def open(self) -> bool:
        libraries = {pid: found for pid in self._pids if (found := _cuda_libraries(pid))}
        if not libraries:
            reason = "the engine has no CUDA library loaded, or we may not read its memory map"
            self.note_missing(CALLS_SIGNAL, reason, "they need an NVIDIA GPU, and root")
        elif any(map(_probes_would_kill, libraries)):
            reason = "on Linux 6.11 to 6.13, a return probe can kill a process under seccomp"
            self.note_missing(CALLS_SIGNAL, reason, "use Linux 6.14 or later")
        else:
            try:
                for pid, paths in libraries.items():
                    self._attach(pid, paths)
                return True
            except ImportError:
                self.note_missing(CALLS_SIGNAL, "pyelftools is missing", install_command("deep"))
            except OSError as error:
                self.note_missing(CALLS_SIGNAL, *perf.explain_error(error))
            self._detach()
        return False

    def poll(self, emit: Emit) -> None:
        for ring, reader in self._rings:
            for call in reader.read(ring.take()):
                emit(call)
            if reader.lost:
                self.note_missing(
                    f"some {CALLS_SIGNAL}", "they came too fast", "give stallscope a free CPU"
                )

    def close(self, emit: Emit) -> None:
        self.poll(emit)
        self._detach()

    def _attach(self, pid: int, paths: set[str]) -> None:
        source, sample = int(_UPROBE_TYPE.read_text()), perf.SAMPLE_IDENTIFIER | perf.SAMPLE_TIME
        ring, reader = perf.Ring(_RING_BYTES, tid=pid), CallReader(pid)
        self._rings.append((ring, reader))
        for path in paths:
            for name, offset in _function_offsets(path).items():
                for returns in (True, False):
                    event = perf.Event(source, int(returns), sample, path=path, offset=offset)
                    reader.probes[ring.add(event)] = name, returns

    def _detach(self) -> None:
        for ring, _ in self._rings:
            ring.close()


def _cuda_libraries(pid: int) -> set[str]:
    maps = files.read_all(f"/proc/{pid}/maps")
    return {f"/proc/{pid}/root{path}" for _, path in _LIBRARY.findall(maps)}


def _probes_would_kill(pid: int) -> bool:
    filtered = files.counters(files.read(f"/proc/{pid}/status")).get("Seccomp", 0) > 0
    return (
        filtered
        and platform.machine() == "x86_64"
        and bool(_SECCOMP_KILLS.match(platform.release()))
    )


def _function_offsets(path: str) -> dict[str, int]:
    """Where in the file each function starts. Of two names for one place, one is kept."""
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    with Path(path).open("rb") as file:
        elf = ELFFile(file)
        names = {
            next(elf.address_offsets(symbol["st_value"])): symbol.name
            for section in elf.iter_sections("SHT_DYNSYM")
            if isinstance(section, SymbolTableSection)
            for symbol in section.iter_symbols()
            if symbol.name in _KINDS
            and symbol["st_info"]["type"] == "STT_FUNC"
            and symbol["st_shndx"] != "SHN_UNDEF"
        }
    return {name: offset for offset, name in names.items()}
