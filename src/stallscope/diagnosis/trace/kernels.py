"""The kernels of a trace, listed: by name, by layer, and in runs that could be fused."""

import numpy as np

from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_reader import TraceRun
from stallscope.run.trace_tables import KernelCounters
from stallscope.signals.series import Floats, groups
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.counters import peak_shares
from stallscope.timeline.trace.floors import Basis
from stallscope.timeline.trace.lines import KernelLine, Layer, LayerKernel
from stallscope.timeline.trace.names import family_of, tile_of, types_of
from stallscope.timeline.trace.steps import Phase, find_layers
from stallscope.whatif.graph.analysis import TraceAnalysis

_LISTED = 20


class KernelTotals:
    """Sums for each name, over all that was traced. Copies are left out.

    Without a timeline, the launches that have counters are summed.
    """

    def __init__(self, run: TraceRun, trace: TraceAnalysis | None) -> None:
        if trace or len(run.tables[Kernel]):
            codes, self.names = run.names(Kernel, "name")
            kernel = run.column(Kernel, "copied_bytes") < 0
            length_ns = run.column(Kernel, "end_ns") - run.column(Kernel, "start_ns")
            codes, length_ns, peak_share = codes[kernel], length_ns[kernel], None
        else:
            codes, self.names = run.names(KernelCounters, "name")
            length_ns = run.column(KernelCounters, "duration_ns").clip(min=0)
            peak_share = peak_shares(run)
        size = len(self.names)
        self.count = np.bincount(codes, minlength=size)
        self.total_us = np.bincount(codes, length_ns, size) / 1000
        self.critical_us, self._floor_s, self._with_floor_s = np.zeros((3, size))
        self._basis = np.full(size, Basis.COUNTERS)
        if trace:
            self._add_path_and_floors(trace)
        elif peak_share is not None:
            np.add.at(self._floor_s, codes, length_ns / 1e9 * peak_share)
            np.add.at(self._with_floor_s, codes, length_ns / 1e9 * (peak_share > 0))

    def _add_path_and_floors(self, trace: TraceAnalysis) -> None:
        size = len(self.names)
        for rank, floors in zip(trace.ranks, trace.floors, strict=True):
            operations, known = rank.process.operations, floors.basis > Basis.NONE
            critical_s = trace.critical_work_s(rank) * operations.is_kernel
            self.critical_us += np.bincount(operations.name, critical_s, size) * 1e6
            self._floor_s += np.bincount(operations.name, floors.seconds, size)
            self._with_floor_s += np.bincount(operations.name, operations.length_s * known, size)
            np.minimum.at(self._basis, operations.name[known], floors.basis[known])

    def largest(self, by_us: Floats) -> tuple[KernelLine, ...]:
        order = np.argsort(-by_us, kind="stable")
        return tuple(map(self._line, order[self.count[order] > 0][:_LISTED]))

    def _line(self, code: int) -> KernelLine:
        name, total_us = self.names[code], float(self.total_us[code])
        known = self._with_floor_s[code] * 1e6 > total_us / 2
        return KernelLine(
            name,
            int(self.count[code]),
            total_us,
            float(self.critical_us[code]),
            family_of(name, is_copy=False).name.lower(),
            tile_of(name),
            types_of(name),
            float(total_us * self._floor_s[code] / self._with_floor_s[code]) if known else None,
            Basis(self._basis[code]).label if known else None,
        )


def gpu_busy_us(run: TraceRun) -> float:
    """The union on each device of each file."""
    file = np.array([process.file for process in run.manifest.processes], np.int64)
    device = file[run.column(Kernel, "pid")] << 32 | run.column(Kernel, "device") & 0xFFFFFFFF
    busy_ns = 0
    for rows in groups(device).values():
        rows = rows[np.argsort(run.column(Kernel, "start_ns")[rows], kind="stable")]
        start_ns = run.column(Kernel, "start_ns")[rows]
        until_ns = np.maximum.accumulate(run.column(Kernel, "end_ns")[rows])
        busy_ns += int(
            (np.append(np.minimum(until_ns[:-1], start_ns[1:]), until_ns[-1]) - start_ns).sum()
        )
    return busy_ns / 1000


def fold_layers(rank: Rank) -> tuple[Layer, ...]:
    operations, steps, folded = rank.process.operations, rank.steps, []
    for phase, numbers in groups(steps.phase).items():
        usual = numbers[np.argsort(steps.sizes[numbers], kind="stable")[len(numbers) // 2]]
        inside = np.flatnonzero(steps.of_operation == usual)
        inside = inside[np.argsort(operations.start_s[inside], kind="stable")]
        if not (layers := find_layers(operations.name[inside])):
            continue
        length_us, kernels = operations.length_s[inside] * 1e6, []
        by_name = groups(operations.name[inside])
        for code, places in sorted(by_name.items(), key=lambda item: item[1][len(item[1]) // 2]):
            # The first and the last layer are often launched a little differently.
            per_layer = round(len(places) / layers.count)
            if per_layer and abs(len(places) - per_layer * layers.count) <= layers.count / 4:
                mean_us = float(length_us[places].mean())
                kernels.append((places[0], LayerKernel(operations.names[code], per_layer, mean_us)))
        ordered = tuple(kernel for _, kernel in sorted(kernels, key=lambda pair: pair[0]))
        layer_us = sum(kernel.per_layer * kernel.mean_us for kernel in ordered)
        other_us = max(float(length_us.sum()) - layer_us * layers.count, 0.0)
        folded.append(Layer(Phase(phase).label, layers.count, layer_us, other_us, ordered))
    return tuple(folded)
