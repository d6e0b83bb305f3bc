"""Reads a run for a prediction, and applies the changes that were asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec import structs

from stallscope.diagnosis.prediction import basis as bases
from stallscope.diagnosis.prediction.analysis import Predictor
from stallscope.diagnosis.prediction.basis import Basis
from stallscope.diagnosis.prediction.capacity import Traffic, saturate
from stallscope.diagnosis.prediction.limits import MOST_BATCH_TOKENS, MOST_SLOTS
from stallscope.diagnosis.prediction.own_load import own_load_error, with_api_server_work
from stallscope.diagnosis.prediction.results import Settings
from stallscope.diagnosis.prediction.simulation import Demand, Server
from stallscope.engines.catalogue import engine_named
from stallscope.errors import InputError
from stallscope.floors.calibration import Rates, reference_for
from stallscope.floors.cost import Step
from stallscope.floors.devices import DevicePeaks, find_device
from stallscope.floors.fit import kv_room, memory_for
from stallscope.load.checks import check_choice, check_count, check_name, check_number
from stallscope.load.options import Load
from stallscope.run.history import HISTORY_COMMAND, read_history
from stallscope.run.manifest import Stage
from stallscope.run.reader import Run, read_run
from stallscope.run.stored import command_of
from stallscope.run.watch import SEGMENT_COMMAND, WATCH_COMMAND, segment_name, stored_segments
from stallscope.signals.requests import prompt_sizes
from stallscope.whatif.fitted.device import DeviceChange
from stallscope.whatif.serving import Routing
from stallscope.workflows.peaks import named_device
from stallscope.workflows.simulated.traffic import Requested, requested

_MOST_REPLICAS = 256
_SEARCHED_REQUESTS = 4000
_MOST_SEGMENTS = 120
# Of the prompt tokens: a difference in hits that the order of the requests does not explain.
_OTHER_HITS = 0.2


@dataclass(frozen=True)
class Changes:
    """The options of `predict` that are not the load's."""

    scale: float = 1.0
    slots: int | None = None
    batch_tokens: int | None = None
    kv_tokens: int | None = None
    replicas: int | None = None
    routing: Routing | None = None
    device: str | None = None
    price_per_hour: float | None = None
    host_speed: float | None = None

    def __post_init__(self) -> None:
        check_number("scale", self.scale, 10_000, low=0.001)
        check_count("slots", self.slots, 1, MOST_SLOTS)
        check_count("batch-tokens", self.batch_tokens, 1, MOST_BATCH_TOKENS)
        check_count("kv-tokens", self.kv_tokens, 1, 10**10)
        check_count("replicas", self.replicas, 1, _MOST_REPLICAS)
        check_number("price-per-hour", self.price_per_hour, 10**9)
        check_number("host-speed", self.host_speed, 10, low=0.1)
        check_name("device", self.device)
        if self.routing is not None:
            check_choice("routing", self.routing, get_args(Routing))
        if self.device:
            named_device(self.device)

    @property
    def of_server(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in Settings.__struct_fields__}
        return {name: value for name, value in given.items() if value is not None}


def read_basis(path: Path) -> Basis:
    command = command_of(path)
    if command == HISTORY_COMMAND:
        return bases.of_history(read_history(path))
    if command == SEGMENT_COMMAND:
        return bases.of_watch([read_run(path)])
    if command == WATCH_COMMAND:
        if not (numbers := stored_segments(path)[-_MOST_SEGMENTS:]):
            raise InputError(f"{path} has no segment left to fit")
        return bases.of_watch([read_run(path / segment_name(number)) for number in numbers])
    if command not in (None, "bench", "diagnose"):
        raise InputError(f"{path} is no run of diagnose, bench, watch, history or `predict URL`")
    return read_load(read_run(path))


def read_load(run: Run) -> Basis:
    return with_api_server_work(bases.of_load(run))


def prepare(
    basis: Basis, load: Load | Mapping[str, Any] | None, changes: Changes
) -> tuple[Predictor, Requested]:
    settings, device = structs.replace(basis.recorded, **changes.of_server), None
    if changes.device:
        device, settings = _on_device(basis, settings, changes)
    if changes.host_speed and not basis.fit.model.on_accelerator:
        raise InputError("--host-speed is for the host of a GPU, and this run's steps are a CPU's")
    if (settings.batch_tokens or MOST_BATCH_TOKENS) < (changes.slots or 0) and changes.batch_tokens:
        raise InputError("--batch-tokens must be at least --slots, since each sequence takes one")
    wanted = requested(basis, load, changes.scale)
    wanted.context_tokens = basis.context_tokens(settings)
    basis = _with_recorded_hits(basis, wanted)
    usual = wanted.at_unit_rate(_SEARCHED_REQUESTS).jobs
    choices = max(job.sequences for job in usual)
    basis = replace(basis, most_choices=max(basis.most_choices, int(choices)))
    # A prompt of many chunks takes as long to simulate as that many requests.
    chunks = np.mean([job.prompt_tokens for job in usual]) / (settings.batch_tokens or np.inf)
    traffic = Traffic(wanted.at_unit_rate, max(round(_SEARCHED_REQUESTS / (1 + chunks / 10)), 400))
    error = _replay_error(basis)
    return Predictor(basis, settings, traffic, error, device, changes.price_per_hour), wanted


def demand_of(predictor: Predictor, wanted: Requested, stage: Stage) -> Demand:
    bounded = stage.closed_loop and stage.duration_s
    per_s = saturate(predictor.server, predictor.traffic).requests_per_s if bounded else 0.0
    return wanted.demand(stage, per_s)


def _with_recorded_hits(basis: Basis, wanted: Requested) -> Basis:
    """Where the simulated prefix cache does not give the run's own hits, their share is kept."""
    if basis.requests is None or not basis.manifest:
        return basis
    own = basis.requests.where(basis.requests.stage == basis.requests.stage[0])
    if not ((own.shared_tokens > 0).any() or basis.manifest.workload.cache == "warm"):
        return basis
    again = requested(basis, {"requests": min(len(own), _SEARCHED_REQUESTS)}, 1.0)
    server = Server(basis, basis.fit.model, basis.recorded)
    simulated = server.serve(again.demand(again.plan.workload.stages[0])).cached_share
    measured = float(np.nansum(own.cached_tokens) / prompt_sizes(own).sum())
    if abs(simulated - measured) < _OTHER_HITS:
        return basis
    wanted.cached_share = measured * wanted.as_recorded
    wanted.caches_prefixes = measured > simulated
    warning = (
        f"The server had {measured:.0%} of the run's prompt tokens in its prefix cache, and the "
        f"simulated cache {simulated:.0%}. So the run's traffic keeps its share, whatever the "
        "settings. `stallscope diagnose` looks for the cause of misses."
    )
    limits = structs.replace(basis.recorded_limits, caches_prefixes=wanted.caches_prefixes)
    return replace(basis, recorded_limits=limits, warnings=[*basis.warnings, warning])


def _replay_error(basis: Basis) -> float:
    if basis.requests is not None:
        return own_load_error(basis)
    assert basis.counted
    server, wanted = Server(basis, basis.fit.model, basis.recorded), requested(basis, None, 1.0)
    played = server.serve(wanted.demand(wanted.plan.workload.stages[0])).requests
    tpot_s = (played.last_s - played.first_s).sum() / max((played.tokens - 1).sum(), 1)
    return float(tpot_s / basis.counted.tpot_s - 1)


def _on_device(basis: Basis, settings: Settings, changes: Changes) -> tuple[DeviceChange, Settings]:
    """A KV cache that took the rest of the memory does so on the other device too."""
    manifest, after = basis.manifest, named_device(changes.device or "")
    before = find_device(basis.recorded.device or "")
    reference = reference_for(basis.engine, None, on_gpu=True)
    if not (
        manifest and manifest.model and before and reference and basis.fit.model.on_accelerator
    ):
        raise InputError(
            "--device scales from the run's GPU and model, and this run does not show both; "
            "run `stallscope predict URL` on the server's host, or see `stallscope roofline`"
        )
    shape, split = manifest.model, manifest.server.tensor_parallel
    step = Step(context_tokens=4096, tensor_parallel=split)

    def room(device: DevicePeaks) -> float:
        found = kv_room(shape, step, memory_for(shape, step, device.memory_bytes))
        return (found.bytes if found.tokens is None else found.tokens) if found else 0

    def rates(device: DevicePeaks) -> Rates:
        return Rates(device.bytes_per_s * split, device.flops_for(shape) * split)

    if room(after) < 1:
        raise InputError(f"the model does not fit the {after.name}; see `stallscope roofline`")
    kv_tokens = settings.kv_tokens
    if kv_tokens and not changes.kv_tokens and "context_per_slot" not in basis.settings:
        sized = basis.settings.keys() & engine_named(basis.engine).knobs.kv_sizes
        grown = kv_tokens * (1 if sized else room(after) / max(room(before), 1))
        kv_tokens = max(
            int(min(grown, max(room(after), kv_tokens * (room(after) >= room(before))))), 1
        )
    name = basis.recorded.device if after == before else after.name
    change = DeviceChange(shape, reference, rates(before), rates(after))
    return change, structs.replace(settings, device=name, kv_tokens=kv_tokens)
