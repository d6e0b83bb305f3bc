"""How long the MoE kernels take in a decode step, against what tuned ones would need."""

from dataclasses import dataclass

import numpy as np

from stallscope.engines.annotations import Batch
from stallscope.engines.vllm import padded_batch
from stallscope.floors.devices import find_device
from stallscope.run.probe_tables import Kernel, KernelWindow
from stallscope.run.reader import Run
from stallscope.signals.series import Flags, Floats, Intervals, groups, run_seconds
from stallscope.timeline.assumptions import EXPERTS_START_US
from stallscope.timeline.steps import decode_kernel
from stallscope.timeline.steps.periods import Periods
from stallscope.timeline.steps.steps import Steps
from stallscope.timeline.trace.floors import SLOW, batch_cost, part_floor_s, tuned_kernel_s
from stallscope.timeline.trace.names import Family, family_of

_FEWEST_STEPS = 4
# The decode kernel's speed was measured, so it needs less margin than a floor does.
_SLOWER_THAN_REPLACEMENT = 1.3


@dataclass(frozen=True)
class KernelGroup:
    """One family of kernels in one step. `name` is that of the longest."""

    name: str
    kernels: int
    seconds: float
    floor_s: float

    @property
    def tuned_s(self) -> float:
        return tuned_kernel_s(self.floor_s, self.kernels * EXPERTS_START_US.value / 1e6)

    @property
    def is_slow(self) -> bool:
        return self.seconds > SLOW * self.tuned_s


@dataclass(frozen=True)
class Replacement:
    """stallscope's decode kernel in one step. `replaced_s` counts the routing and the sum too."""

    seconds: float
    replaced_s: float
    untuned: bool

    @property
    def wins(self) -> bool:
        """Tiles that were tuned already may have beaten it on this host."""
        return self.untuned and self.replaced_s > _SLOWER_THAN_REPLACEMENT * self.seconds


@dataclass(frozen=True)
class ExpertKernels:
    """Another size may get another tile, so this holds only for the steps that are `alike`."""

    tokens: int
    alike: Flags
    experts: KernelGroup
    dense: KernelGroup | None
    replacement: Replacement | None

    @property
    def is_slow(self) -> bool:
        return self.experts.is_slow or bool(self.replacement and self.replacement.wins)

    @property
    def excess_s(self) -> Floats:
        """Where the dense layers are as slow, it is the device's fault and not a kernel's."""
        at_fault = self.is_slow and not (self.dense and self.dense.is_slow)
        own, new = self.experts, self.replacement
        excess_s = new.replaced_s - new.seconds if new else own.seconds - own.tuned_s
        return np.where(self.alike & at_fault, excess_s, 0.0)


def time_experts(
    run: Run, steps: Steps, periods: Periods, decoding: Flags, clock_share: Floats
) -> ExpertKernels | None:
    """From the commonest batch in the last kernel window, at the full clock."""
    manifest, windows = run.manifest, run.rows(KernelWindow)
    model, gpus = manifest.model, manifest.hardware.gpus
    peaks = find_device(gpus[0]) if len(gpus) == manifest.server.tensor_parallel else None
    if not (windows and peaks and model and model.experts):
        return None
    opened_s, closed_s = run_seconds(run, [windows[-1].start_ns, windows[-1].end_ns])
    # The steps at its ends are recorded in part.
    seen = np.flatnonzero((periods.start_s > opened_s) & (periods.end_s < closed_s))[1:-1]
    sizes = np.array([padded_batch(tokens) for tokens in steps.tokens.tolist()]) * decoding
    tokens = int(np.bincount(sizes[seen], minlength=1).argmax())
    if not tokens or len(seen := seen[sizes[seen] == tokens]) < _FEWEST_STEPS:
        return None
    spans = Intervals.of_rows(run, Kernel)
    own = np.isin(periods.at(spans.start_s), seen) & (run.column(Kernel, "pid") == windows[-1].pid)
    took_s = spans.length_s[own] * clock_share[seen].mean()
    by_name = groups(run.column(Kernel, "name")[own])
    cost = batch_cost(model, Batch(0, tokens), len(gpus))

    def group(family: Family, part: str) -> KernelGroup | None:
        named = {n: took_s[rows] for n, rows in by_name.items() if family_of(n, False) is family}
        each_s = {name: _undisturbed_s(times_s) / len(seen) for name, times_s in named.items()}
        if not named:
            return None
        kernels = round(sum(map(len, named.values())) / len(seen))
        floor_s = part_floor_s(cost, part, model, peaks) / len(gpus)
        return KernelGroup(
            max(each_s, key=each_s.__getitem__), kernels, sum(each_s.values()), floor_s
        )

    if not (experts := group(Family.EXPERTS, "experts")):
        return None
    names, replacement = [n for n in by_name if family_of(n, False) is Family.EXPERTS], None
    # On several GPUs the experts may be spread in a way that the kernel does not take.
    if len(gpus) == 1 and decode_kernel.can_replace(names, model, peaks, tokens):
        around = (took_s[rows] for n, rows in by_name.items() if decode_kernel.also_replaces(n))
        replaced_s = experts.seconds + sum(map(_undisturbed_s, around)) / len(seen)
        if replaced_s > (expected_s := decode_kernel.expected_s(experts.floor_s, model, peaks)):
            replacement = Replacement(expected_s, replaced_s, decode_kernel.is_untuned(names))
    return ExpertKernels(
        tokens, sizes == tokens, experts, group(Family.MATMUL, "dense"), replacement
    )


def _undisturbed_s(times_s: Floats) -> float:
    """A few kernels hold another process's whole time slice. Up and down may share a name."""
    return float(np.minimum(times_s, np.quantile(times_s, 0.75)).sum())
