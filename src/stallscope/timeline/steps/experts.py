"""How long the MoE kernels take in a decode step, against what tuned ones would need."""

from dataclasses import dataclass

import numpy as np

from stallscope.engines.annotations import Batch
from stallscope.floors.devices import find_device
from stallscope.run.reader import Run
from stallscope.signals.series import Flags, Floats
from stallscope.timeline.assumptions import EXPERTS_START_US
from stallscope.timeline.steps import decode_kernel
from stallscope.timeline.steps.kernels import DecodeKernels
from stallscope.timeline.trace.floors import SLOW, batch_cost, part_floor_s, tuned_kernel_s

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


def time_experts(run: Run, kernels: DecodeKernels) -> ExpertKernels | None:
    manifest, tokens = run.manifest, kernels.tokens
    model, gpus = manifest.decoding_model, manifest.hardware.gpus
    peaks = find_device(gpus[0]) if len(gpus) == manifest.server.tensor_parallel else None
    if not (peaks and model and model.experts):
        return None
    cost, classes = batch_cost(model, Batch(0, tokens), len(gpus)), kernels.by_class()

    def group(kind: str, part: str) -> KernelGroup | None:
        if not (names := classes.get(kind)):
            return None
        count = round(sum(len(kernels.took_s[name]) for name in names) / kernels.steps)
        floor_s = part_floor_s(cost, part, model, peaks) / len(gpus)
        return KernelGroup(kernels.longest(names), count, kernels.in_step_s(names), floor_s)

    if not (experts := group("experts", "experts")):
        return None
    names, replacement = classes["experts"], None
    # On several GPUs the experts may be spread in a way that the kernel does not take.
    if len(gpus) == 1 and decode_kernel.can_replace(names, model, peaks, tokens):
        around_s = kernels.in_step_s(filter(decode_kernel.also_replaces, kernels.took_s))
        replaced_s = experts.seconds + around_s
        if replaced_s > (expected_s := decode_kernel.expected_s(experts.floor_s, model, peaks)):
            replacement = Replacement(expected_s, replaced_s, decode_kernel.is_untuned(names))
    return ExpertKernels(tokens, kernels.alike, experts, group("matmul", "dense"), replacement)
