"""The least time that each kernel could take, where counters, shapes or the model tell it."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from stallscope.engines.annotations import Batch
from stallscope.floors.cost import Cost, Step, step_cost
from stallscope.floors.devices import DevicePeaks
from stallscope.run.model import ModelShape
from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_reader import TraceRun
from stallscope.run.trace_tables import KernelCounters, Matmul
from stallscope.signals.series import Flags, Floats, Ints, ratio
from stallscope.timeline.assumptions import KERNEL_PEAK_SHARE, KERNEL_START_US
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.counters import match_counters, peak_shares
from stallscope.timeline.trace.events import Codes
from stallscope.timeline.trace.names import Family, LabelledEnum

# A slow kernel takes this many times as long as a tuned one.
SLOW = 2.0

# PyTorch's gathers and elementwise kernels move about this much in each thread.
_THREAD_BYTES = 16
# With fewer threads, a kernel may be a loop over any amount.
_FEWEST_THREADS = 400_000
_SHORTEST_S = 50e-6
_USUAL_LINK_BYTES_PER_S = 63e9
# Reading the host's memory runs at these multiples of the link, as far as the bytes are known.
_LINK_RANGE = (0.05, 2.0)
_LEAST_SLOWER_THAN_DEVICE = 15
_COUNTED_LINK_SHARE = 0.2
# Without tensor cores, which would change the result.
_SLOWER_IN_32_BITS = 15
_NO_STREAMING = ("scatter", "put", "backward", "distribution", "double")

_Seconds = TypeVar("_Seconds", float, Floats)


class Basis(LabelledEnum):
    NONE = 0
    GRID = 1
    MODEL = 2
    SHAPES = 3
    COUNTERS = 4


@dataclass(frozen=True)
class Floors:
    """Only those from `COUNTERS` are measured. The rest are estimates."""

    seconds: Floats
    basis: Ints
    # The kernel ran at the speed of the link to the host, and not of the device's memory.
    reads_host: Flags
    moved_bytes: Floats

    @property
    def tuned_s(self) -> Floats:
        return np.asarray(tuned_kernel_s(self.seconds, KERNEL_START_US.value / 1e6), float)

    def set_for(self, chosen: Ints, basis: Basis, seconds: Floats, moved_bytes: Floats) -> None:
        self.seconds[chosen], self.basis[chosen] = seconds, basis
        self.moved_bytes[chosen] = moved_bytes


def find_floors(run: TraceRun, rank: Rank, peaks: DevicePeaks | None) -> Floors:
    """Each better source overwrites the one before."""
    count = len(rank.process.operations)
    floors = Floors(*(np.zeros(count, kind) for kind in (np.float32, np.int8, bool, np.float32)))
    if peaks:
        if model := run.manifest.question.model:
            _from_model(floors, rank, model, peaks, ranks_of(run))
        _from_shapes(floors, run, rank, peaks)
        _from_grids(floors, run, rank, peaks)
    _from_counters(floors, run, rank, peaks)
    return floors


def tuned_kernel_s(floor_s: _Seconds, start_s: float) -> _Seconds:
    return floor_s / KERNEL_PEAK_SHARE.value + start_s


def ranks_of(run: TraceRun) -> int:
    return max((process.world_size or 1 for process in run.manifest.processes), default=1)


def batch_cost(model: ModelShape, batch: Batch, ranks: int) -> Cost:
    """All ranks are taken to split each layer, which gives the lowest floor."""
    step = Step(
        sequences=batch.decode_tokens,
        context_tokens=batch.context_tokens / max(batch.decode_tokens, 1),
        prefill_tokens=batch.prefill_tokens,
        tensor_parallel=ranks,
    )
    return step_cost(model, step)


def part_floor_s(cost: Cost, part: str, model: ModelShape, peaks: DevicePeaks) -> float:
    """For the `dense` layers or the `experts`, on one device."""
    computing_s = getattr(cost.operations, part) / peaks.flops_for(model)
    return float(max(_bytes_with_scales(cost, part) / peaks.bytes_per_s, computing_s))


def _from_model(
    floors: Floors, rank: Rank, model: ModelShape, peaks: DevicePeaks, ranks: int
) -> None:
    """The kernels of a family share their step's floor in proportion to their times."""
    operations, step = rank.process.operations, rank.steps.of_operation
    costs = {batch: batch_cost(model, batch, ranks) for batch in set(rank.steps.batches)}
    families = {Family.MATMUL: "dense", Family.EXPERTS: "experts"}
    # Experts that run in ordinary matrix kernels cannot be told from the dense layers.
    if not costs or bool(model.experts) != operations.are(Family.EXPERTS).any():
        return
    for family, part in families.items():
        chosen = np.flatnonzero(operations.are(family) & (step >= 0))
        each = [costs[batch] for batch in rank.steps.batches]
        moved = np.array([_bytes_with_scales(cost, part) for cost in each]) / ranks
        floor_s = np.array([part_floor_s(cost, part, model, peaks) for cost in each]) / ranks
        _apportion(floors, rank, Basis.MODEL, chosen, step[chosen], floor_s, moved)


def _bytes_with_scales(cost: Cost, part: str) -> float:
    traffic = cost.traffic
    return float(getattr(traffic, part) * traffic.weights / max(traffic.dense + traffic.experts, 1))


def _from_shapes(floors: Floors, run: TraceRun, rank: Rank, peaks: DevicePeaks) -> None:
    process, operations = rank.process, rank.process.operations
    rows = np.flatnonzero(run.column(Matmul, "pid") == process.pid)
    if not len(rows := rows[np.argsort(run.column(Matmul, "start_ns")[rows])]):
        return
    start_s, end_s = (process.seconds(run.column(Matmul, n)[rows]) for n in ("start_ns", "end_ns"))
    batch, m, k, n, size = (
        run.column(Matmul, name)[rows].astype(float)
        for name in ("batch", "m", "k", "n", "element_bytes")
    )
    chosen = np.flatnonzero(operations.are(Family.MATMUL) & (operations.call >= 0))
    issued_s = process.calls.start_s[operations.call[chosen]]
    gemm = np.searchsorted(start_s, issued_s, side="right") - 1
    # The table has no peak for FP64 GEMMs.
    inside = (gemm >= 0) & (issued_s < end_s[gemm]) & (size[gemm] <= 4)
    moved = batch * (m * k + k * n + m * n) * size
    peak = np.where(size < 2, peaks.flops_at(8), peaks.flops_per_s)
    peak /= np.where(size > 2, _SLOWER_IN_32_BITS, 1)
    floor_s = np.maximum(moved / peaks.bytes_per_s, 2 * batch * m * k * n / peak)
    _apportion(floors, rank, Basis.SHAPES, chosen[inside], gemm[inside], floor_s, moved)


def _apportion(
    floors: Floors,
    rank: Rank,
    basis: Basis,
    chosen: Ints,
    of: Codes,
    floor_s: Floats,
    moved: Floats,
) -> None:
    length_s = rank.process.operations.length_s[chosen]
    share = ratio(length_s, np.bincount(of, length_s)[of])
    floor_s, moved = floor_s[of] * share, moved[of] * share
    # A kernel that beats its floor proves the estimate wrong.
    plausible = floor_s <= length_s
    floors.set_for(chosen[plausible], basis, floor_s[plausible], moved[plausible])


def _from_grids(floors: Floors, run: TraceRun, rank: Rank, peaks: DevicePeaks) -> None:
    """A grid gives the bytes only roughly. That tells a link from the device's memory, no more."""
    operations, length_s = rank.process.operations, rank.process.operations.length_s
    link = peaks.host_link_bytes_per_s or _USUAL_LINK_BYTES_PER_S

    def is_link_speed(rate: Floats) -> Flags:
        fastest = min(_LINK_RANGE[1] * link, peaks.bytes_per_s / _LEAST_SLOWER_THAN_DEVICE)
        return (rate > _LINK_RANGE[0] * link) & (rate < fastest)

    chosen = np.flatnonzero(
        operations.are(Family.GATHER, Family.ELEMENTWISE) & (length_s > _SHORTEST_S)
    )
    threads = run.column(Kernel, "threads")[operations.row[chosen]]
    plain = [not any(word in name.lower() for word in _NO_STREAMING) for name in operations.names]
    moved = threads * float(_THREAD_BYTES)
    slow = (threads >= _FEWEST_THREADS) & np.array(plain, bool)[operations.name[chosen]]
    slow &= is_link_speed(moved / length_s[chosen])
    floors.set_for(chosen[slow], Basis.GRID, 2 * moved[slow] / peaks.bytes_per_s, moved[slow])
    # A memory-bound GEMM that reads its bytes at the speed of the link.
    chosen = np.flatnonzero((floors.basis > Basis.NONE) & (length_s > _SHORTEST_S))
    moved = floors.moved_bytes[chosen].astype(float)
    streaming = floors.seconds[chosen] <= 2.01 * moved / peaks.bytes_per_s
    floors.reads_host[chosen] = streaming & is_link_speed(moved / length_s[chosen])


def _from_counters(floors: Floors, run: TraceRun, rank: Rank, peaks: DevicePeaks | None) -> None:
    chosen, row = match_counters(run, rank.process.operations)
    counted_s = run.column(KernelCounters, "duration_ns")[row] / 1e9
    dram, host = (run.column(KernelCounters, name)[row] for name in ("dram_bytes", "host_bytes"))
    link = (peaks and peaks.host_link_bytes_per_s) or _USUAL_LINK_BYTES_PER_S
    from_host = host > _COUNTED_LINK_SHARE * link * counted_s
    guessed = floors.reads_host[chosen] & (host < 0)
    floors.reads_host[chosen] = from_host | guessed
    floor_s = peak_shares(run)[row] * counted_s
    if peaks:
        floor_s = np.maximum(floor_s, 2 * host * from_host / peaks.bytes_per_s)
    moved = np.maximum(np.where(from_host, host, dram), 0)
    floors.set_for(chosen[~guessed], Basis.COUNTERS, floor_s[~guessed], moved[~guessed])
