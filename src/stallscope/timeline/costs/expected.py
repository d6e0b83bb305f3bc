"""What a run's decode step and its prefills should take, and take at the least."""

from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from msgspec import structs

from stallscope.floors.calibration import (
    Factors,
    Floors,
    Rates,
    Reference,
    Terms,
    expected_terms,
    least_terms,
    part_floors,
    reference_for,
)
from stallscope.floors.cost import Step, cast
from stallscope.floors.devices import find_device
from stallscope.run.model import ModelShape
from stallscope.run.reader import Run
from stallscope.signals.series import Floats
from stallscope.signals.threads import read_threads
from stallscope.timeline.assumptions import CPU_SCALING
from stallscope.timeline.requests import RequestTimeline

_PROMPT_QUANTILES = np.linspace(0.025, 0.975, 20)
# The references ran on one core. On many, an engine is bound by memory, and gets this near to that.
_NEAREST_TO_FLOOR = 1.3
# On a shared core, a healthy prefill of 20 tokens took this many times a batch's expected time.
_OVER_A_BATCH = 1.6


@dataclass(frozen=True)
class Expected:
    """Of a decode step, or of one prompt's prefill. Some builds take `allowance` times as long."""

    floors: Floors
    terms: Terms
    on_gpu: bool
    allowance: float = 1.0

    @property
    def least(self) -> Terms:
        return least_terms(self.floors)

    @property
    def floor_s(self) -> float:
        return self.floors.total_s

    @property
    def is_host_bound(self) -> bool:
        return self.on_gpu and self.terms.host > self.terms.device

    @property
    def seconds(self) -> float:
        """A host works while its GPU does."""
        return max(self.terms.device, self.terms.host) if self.on_gpu else sum(self.terms)

    def with_host(self, host_s: float) -> "Expected":
        return replace(self, terms=self.terms._replace(host=host_s))


@dataclass(frozen=True)
class Expectation:
    """`threads` is how many CPUs an engine on a CPU kept busy, of its `cores`.

    A GPU's host takes `host_slowness` times as long as the reference's, if that was measured.
    """

    reference: Reference
    model: ModelShape
    rates: Rates
    tensor_parallel: int
    threads: int = 0
    cores: int = 0
    host_slowness: float | None = None

    def of_decode(self, step: Step, host_s: float | None = None) -> Expected:
        """A host that was timed as quicker than the reference's hides less of the device's time."""
        usual = self._of(self.reference.decode, [step])
        return usual.with_host(min(usual.terms.host, host_s)) if host_s else usual

    def of_prefill(self, tokens: Floats, cached: float, ready_s: Floats | None = None) -> Expected:
        """Of prompts with so many `tokens` to compute, after those that are `cached`.

        On a GPU, those that are ready when a step is launched share what that takes the host.
        """
        sizes = np.quantile(tokens.clip(min=1), _PROMPT_QUANTILES).tolist()
        base = Step(sequences=0, prefilled_tokens=cached, tensor_parallel=self.tensor_parallel)
        steps = [structs.replace(base, prefill_tokens=size) for size in sizes]
        usual = self._of(self.reference.prefill, steps)
        if ready_s is not None and usual.on_gpu:
            launches = _count_launches(ready_s, usual.terms.host)
            usual = usual.with_host(usual.terms.host * launches / len(ready_s))
        return replace(usual, allowance=1 + fmean(map(self._as_batch_s, steps)) / usual.seconds)

    def _as_batch_s(self, prefill: Step) -> float:
        """What the kernels of a decode batch may add."""
        tokens, few = prefill.prefill_tokens, self.reference.few_tokens
        if tokens >= few:
            return 0.0
        step = Step(sequences=tokens, context_tokens=prefill.prefilled_tokens + tokens / 2)
        batch, own = self.of_decode(step), self._of(self.reference.prefill, [prefill])
        if tokens < few / 2:
            return max(_OVER_A_BATCH * batch.seconds - own.seconds, 0.0)
        return max(batch.terms.attention - own.terms.attention, 0.0)

    def _of(self, factors: Factors, steps: list[Step]) -> Expected:
        on_gpu, each = self.reference.on_gpu, []
        factors = factors.on_host(self.host_slowness or 1.0)
        every_floors = [part_floors(self.model, step, self.rates) for step in steps]
        idle = 1.0 if on_gpu else self.threads ** (1 - CPU_SCALING.value)
        for step, floors in zip(steps, every_floors, strict=True):
            reached = floors._replace(
                multiplying_s=floors.multiplying_s * idle, attention_s=floors.attention_s * idle
            )
            terms = expected_terms(
                factors, reached, self.model.layers, step.sequences, on_gpu=on_gpu
            )
            short_s = 0.0 if on_gpu else _NEAREST_TO_FLOOR * floors.reading_s - terms.device
            each.append(terms._replace(matmul=terms.matmul + max(short_s, 0.0)))
        floors_s, terms_s = (np.mean(rows, axis=0).tolist() for rows in (every_floors, each))
        return Expected(Floors(*floors_s), Terms(*terms_s), on_gpu)


def _count_launches(ready_s: Floats, launch_s: float) -> int:
    """Of a scheduler that takes every prompt that is ready, once it has launched the last step."""
    count, began_s = 0, -np.inf
    for time_s in np.sort(ready_s).tolist():
        if time_s > began_s:
            count, began_s = count + 1, max(time_s, began_s + launch_s)
    return count


def find_expectation(run: Run, timeline: RequestTimeline) -> Expectation | str:
    """A string says why there is none."""
    manifest, host = run.manifest, timeline.host
    model, split = manifest.model, manifest.server.tensor_parallel
    if not host:
        return "the engine's host was not seen"
    if not model:
        return "the cost of this model's step is not known"
    if (timeline.requests.choices > 1).any():
        return "the work of several choices for a request is not known"
    engine, cpu_model = manifest.server.engine, manifest.hardware.cpu_model
    if not (reference := reference_for(engine, cpu_model, on_gpu=timeline.on_gpu)):
        return "this engine has no reference on a CPU"
    if timeline.on_gpu:
        # No GPU server needs 32 bits, so their cost is an excess too.
        model = cast(model, 2) if model.dense.value_bytes > 3 * model.dense.parameters else model
        if not (rates := gpu_rates(run, model)):
            return "the floor of this model's step on this device is not known"
        together = Rates(rates.bytes_per_s * split, rates.flops_per_s and rates.flops_per_s * split)
        slowness = reference.slowness_of(manifest.hardware)
        return Expectation(reference, model, together, split, host_slowness=slowness)
    if not (peaks := manifest.hardware.cpu_peaks):
        return "the CPU's peaks were not measured"
    threads = min(_busy_threads(run, timeline), len(host.cpus))
    cores = min(threads, peaks[0].cores)
    bytes_per_s = fmean(min(one.bytes_per_s * cores, one.total_bytes_per_s) for one in peaks)
    rates = Rates(bytes_per_s, cores * fmean(one.flops_per_s for one in peaks))
    return Expectation(reference, model, rates, split, cores, peaks[0].cores)


def gpu_rates(run: Run, model: ModelShape) -> Rates | None:
    """Of one GPU."""
    manifest, hardware = run.manifest, run.manifest.hardware
    device = find_device(hardware.gpus[0]) if hardware.gpus else None
    bytes_per_s = hardware.gpu_bytes_per_s or (device and device.bytes_per_s)
    # Other counts mean replicas or stages, between which the batch is dealt in some way.
    if not (bytes_per_s and len(hardware.gpus) == manifest.server.tensor_parallel):
        return None
    return Rates(bytes_per_s, device.flops_for(model) if device else None)


def usual_step(run: Run, timeline: RequestTimeline, sequences: float) -> Step:
    requests = timeline.requests
    decoded = np.nan_to_num(requests.tokens)
    # A prompt of unknown length counts as empty, which can only lower the floor.
    contexts = np.nan_to_num(requests.prompt_tokens) + decoded / np.maximum(requests.choices, 1) / 2
    return Step(
        sequences=sequences,
        context_tokens=float(contexts @ decoded / max(decoded.sum(), 1)),
        tensor_parallel=run.manifest.server.tensor_parallel,
    )


def _busy_threads(run: Run, timeline: RequestTimeline) -> int:
    assert timeline.host
    span_s = timeline.edges[[0, -1]]
    ran_s = sum(float(t.run_s.between(*span_s)) for t in read_threads(run) if t.in_engine)
    return max(round(ran_s / max(float(timeline.host.run_s.sum()), 1e-9)), 1)
