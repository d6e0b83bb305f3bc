"""Each GPU's PCIe link at its best during the load, and its paths to the other GPUs."""

import msgspec

from stallscope.run.reader import Run
from stallscope.run.tables import GpuLink
from stallscope.signals.series import groups, known, row_times_s


class Link(msgspec.Struct, frozen=True):
    """`peers` has the path to each other GPU of the server, such as `1:NV 2:SYS`."""

    gpu: int
    generation: int | None
    width: int | None
    max_generation: int | None
    max_width: int | None
    numa_node: int | None
    peers: str


def links_under_load(run: Run, from_s: float, until_s: float) -> tuple[Link, ...]:
    times_s, links = row_times_s(run, GpuLink), []
    for gpu, rows in groups(run.column(GpuLink, "gpu")).items():
        if len(rows := rows[(times_s[rows] > from_s) & (times_s[rows] <= until_s)]):
            best = (int(run.column(GpuLink, n)[rows].max()) for n in Link.__struct_fields__[1:-1])
            generation, width, top_generation, top_width, node = map(known, best)
            peers = str(run.column(GpuLink, "peers")[rows[-1]])
            links.append(Link(gpu, generation, width, top_generation, top_width, node, peers))
    return tuple(links)
