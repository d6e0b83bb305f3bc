"""The server's memory by kind and by NUMA node, and the host's memory bandwidth in use."""

import re
from collections import Counter
from pathlib import Path

from stallscope.observe import files
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import now_ns
from stallscope.run.memory_tables import MemoryTraffic, NumaNode, ProcessMemory
from stallscope.run.tables import UNKNOWN, Emit

_PROPORTIONAL = ("Pss_Anon", "Pss_File", "Pss_Shmem", "SwapPss")
_ON_NODE = re.compile(r" N(\d+)=(\d+)")
_PAGE_KB = re.compile(r"kernelpagesize_kB=(\d+)")


def sample_placement(
    tree: ProcessTree, emit: Emit, nodes: Path = Path("/sys/devices/system/node")
) -> None:
    """Walks every page table of the server, so it is done once, after the load."""
    for pid in tree.members:
        if rollup := files.sizes(files.read(f"/proc/{pid}/smaps_rollup")):
            status = files.sizes(files.read(f"/proc/{pid}/status"))
            kinds = [rollup.get(name, UNKNOWN) for name in _PROPORTIONAL]
            kinds += [status.get(name, 0) for name in ("VmLck", "VmPin")]
            emit(ProcessMemory(now_ns(), pid, *kinds))
    folders = {int(folder.name[4:]): folder for folder in nodes.glob("node[0-9]*")}
    if len(folders) < 2:
        return
    placed: Counter[int] = Counter()
    for pid in tree.engine_pids():
        placed += bytes_by_node(files.read_all(f"/proc/{pid}/numa_maps"))
    for node, folder in sorted(folders.items()):
        cpus, distances = (
            files.read(f"{folder}/{name}").strip() for name in ("cpulist", "distance")
        )
        emit(NumaNode(now_ns(), node, cpus, distances, placed[node]))


def bytes_by_node(numa_maps: str) -> Counter[int]:
    placed: Counter[int] = Counter()
    for line in numa_maps.splitlines():
        if page_kb := _PAGE_KB.search(line):
            for node, pages in _ON_NODE.findall(line):
                placed[int(node)] += int(pages) * int(page_kb[1]) * 1024
    return placed


class MemoryBandwidth:
    """The CPU's own count of memory traffic, where resctrl is mounted."""

    def __init__(self, resctrl: Path = Path("/sys/fs/resctrl")) -> None:
        # A control group's counters include those of its monitoring groups.
        self.counters = [
            str(counter)
            for group in ("", "*/")
            for counter in resctrl.glob(f"{group}mon_data/mon_L3_*/mbm_total_bytes")
        ]

    def sample(self, emit: Emit) -> None:
        texts = [files.read(counter).strip() for counter in self.counters]
        if texts and all(text.isdecimal() for text in texts):
            emit(MemoryTraffic(now_ns(), sum(map(int, texts)) % 2**63))
