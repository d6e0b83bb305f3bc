import mmap
import os
from types import SimpleNamespace

import pynvml
from hypothesis import given
from hypothesis import strategies as st

from stallscope.observe.gpu_links import GpuLinks
from stallscope.observe.placement import MemoryBandwidth, bytes_by_node, sample_placement
from stallscope.run.memory_tables import NumaNode, ProcessMemory


def stock(nodes):
    rows, pid = [], os.getpid()
    sample_placement(
        SimpleNamespace(members={pid: None}, engine_pids=lambda: [pid]), rows.append, nodes
    )
    return rows


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 10**6), st.sampled_from([4, 2048]))))
def test_pages_are_summed_by_node_at_their_size(mappings):
    text = "".join(
        f"7f00 default file=/m anon=1 N{node}={pages} kernelpagesize_kB={kb}\n7f10 default\n"
        for node, pages, kb in mappings
    )
    for node, size in bytes_by_node(text).items():
        assert size == sum(pages * kb * 1024 for at, pages, kb in mappings if at == node)
    assert set(bytes_by_node(text)) == {node for node, _, _ in mappings}


def test_a_page_that_is_mapped_twice_counts_once(tmp_path):
    size = 64 * 2**20
    (before,) = stock(tmp_path)
    with os.fdopen(os.memfd_create("table"), "rb+") as file:
        file.truncate(size)
        with mmap.mmap(file.fileno(), size) as one, mmap.mmap(file.fileno(), size) as two:
            assert one[:: mmap.PAGESIZE] == two[:: mmap.PAGESIZE]
            (after,) = stock(tmp_path)
    assert isinstance(after, ProcessMemory)
    assert 0.9 * size < after.shared_bytes - before.shared_bytes < 1.1 * size


def test_nodes_are_read_only_where_there_are_several(tmp_path):
    for node, cpus, distances in (0, "0-3", "10 21"), (1, "4-7", "21 10"):
        assert not [row for row in stock(tmp_path) if isinstance(row, NumaNode)]
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/cpulist").write_text(f"{cpus}\n")
        (tmp_path / f"node{node}/distance").write_text(f"{distances}\n")
    nodes = [(r.node, r.cpus, r.distances) for r in stock(tmp_path) if isinstance(r, NumaNode)]
    assert nodes == [(0, "0-3", "10 21"), (1, "4-7", "21 10")]


def test_memory_traffic_is_summed_and_left_out_while_unavailable(tmp_path):
    counters = [tmp_path / f"{g}mon_data/mon_L3_00/mbm_total_bytes" for g in ("", "batch/")]
    for counter, text in zip(counters, ("5\n", "7\n"), strict=True):
        counter.parent.mkdir(parents=True)
        counter.write_text(text)
    rows, traffic = [], MemoryBandwidth(tmp_path)
    traffic.sample(rows.append)
    counters[0].write_text("Unavailable\n")
    traffic.sample(rows.append)
    assert [row.moved_bytes for row in rows] == [12]


def test_links_that_the_driver_does_not_tell_are_unknown(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrPcieLinkWidth", lambda _: 8)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTopologyCommonAncestor", lambda *_: 50)
    rows = []
    GpuLinks({0: "a", 3: "b"}).sample(rows.append)
    assert [(r.gpu, r.width, r.generation, r.numa_node, r.peers) for r in rows] == [
        (0, 8, -1, -1, "3:SYS"),
        (3, 8, -1, -1, "0:SYS"),
    ]
