"""What a run says of a server: the cost of its steps, its limits, and its traffic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from stallscope.diagnosis.fleet.deployment import MOST_UNPLACED
from stallscope.diagnosis.fleet.pooled import separate_engines
from stallscope.diagnosis.prediction.cached import with_cached_tokens
from stallscope.diagnosis.prediction.limits import (
    MOST_SLOTS,
    as_seen,
    divides_cache,
    measured_kv_use,
    recorded_settings,
    schedules_ahead,
    shared_kv_tokens,
    stated_kv_use,
    stated_limits,
    with_settings,
)
from stallscope.diagnosis.prediction.readings import SLICE_S, answer_tokens, as_scrapes, engines_of
from stallscope.diagnosis.prediction.results import Settings
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.errors import InputError
from stallscope.floors.calibration import reference_for
from stallscope.run.history import HistoryManifest, HistoryRun, Replica, Scrapes
from stallscope.run.manifest import Manifest
from stallscope.run.reader import Run
from stallscope.run.tables import Process, Purpose
from stallscope.signals.latency import StageResult, summarise_stages
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests, read_requests
from stallscope.signals.scrapes import slice_up
from stallscope.signals.settings import number_in, settings_with_implied
from stallscope.timeline.replicas.placing import UNPLACED
from stallscope.timeline.replicas.replicas import split_replicas
from stallscope.whatif.fitted.counters import CountedSteps, CountedTraffic
from stallscope.whatif.fitted.fit import Fit, fit_model, least_step_s
from stallscope.whatif.fitted.model import Term
from stallscope.whatif.fitted.streams import StreamedSteps
from stallscope.whatif.fitted.windows import Windows
from stallscope.whatif.jobs import Limits

_OTHERS_SHARE = 0.1
_QUICKEST_CPU_STEP_S, _SLOW_GPU_TOKEN_S = 0.008, 0.0005
# Some models and GPUs get CUDA graphs for so many tokens, whatever the slots. The steps show it.
_WIDE_GRAPHS, _CLEARLY = 1024, 20
# They also show whether small passes cost a CPU more.
_ONE_MORE_TERM = 4
_NO_STEPS = "the run has no steps to fit: no answer of several tokens was timed"


@dataclass(frozen=True)
class Basis:
    """A run of a load has its `requests` and `stages`. Other runs have `counted` traffic."""

    engine: str
    model: str
    settings: Mapping[str, str]
    recorded: Settings
    recorded_limits: Limits
    fit: Fit
    manifest: Manifest | None = None
    requests: Requests | None = None
    stages: tuple[StageResult, ...] = ()
    counted: CountedTraffic | None = None
    warnings: list[str] = field(default_factory=list)
    # That a request of the traffic asks for.
    most_choices: int = 1

    def graph_tokens(self, settings: Settings) -> int:
        usual = engine_named(self.engine).graph_tokens
        before, after = (
            usual(s.slots or MOST_SLOTS, self.settings) for s in (self.recorded, settings)
        )
        return after if before == self.fit.model.graph_tokens else self.fit.model.graph_tokens

    def context_tokens(self, settings: Settings) -> float:
        """The most that one request may hold. Some engines give each slot a part of the cache."""
        each = number_in(self.settings, "context_per_slot")
        if self.recorded_limits.fails_when_full:
            # A slot states less than the whole cache only if the model's context is shorter.
            whole = settings.kv_tokens or each
            return min(each, whole) if each < (self.recorded.kv_tokens or 0) else whole
        if each:
            divided = settings.kv_tokens != self.recorded.kv_tokens and settings.slots
            return (settings.kv_tokens or 0) // (settings.slots or 1) if divided else each
        stated = self.manifest.server.context_tokens if self.manifest else None
        return min(stated or math.inf, settings.kv_tokens or math.inf)

    def limits(self, settings: Settings) -> Limits:
        limits = with_settings(self.recorded_limits, settings)
        limits = structs.replace(limits, overlaps=self.fit.model.overlaps)
        if settings.batch_tokens != self.recorded.batch_tokens:
            # Chunks spare the streams nothing otherwise, so the flag for them turns this on too.
            limits = structs.replace(limits, mixed_steps=True)
        if not divides_cache(self.settings):
            return limits
        kv_tokens = limits.slots * (self.context_tokens(settings) + 1)
        return structs.replace(limits, kv_tokens=kv_tokens)


def of_load(run: Run) -> Basis:
    """From the streams, if there are any and it is known which engine made each.

    Otherwise from the counters."""
    sent, streams = read_requests(run)
    if not ((load := with_cached_tokens(run, sent).answered_load()).tokens > 1).any():
        raise InputError(_NO_STEPS)
    streamed = load.show_steps
    separated, pooled = separate_engines(run, sent, streams) if streamed else (run, None)
    engines, placed = [separated], streamed and not (pooled and pooled.engines)
    if streamed and separated.engines:
        fleet = split_replicas(separated, sent, streams)
        engines = [replica.run for replica in fleet.replicas]
        placed = (fleet.placement.replica[sent.answered] == UNPLACED).mean() <= MOST_UNPLACED
    basis = _of_streams(engines, _fitted_spans_s(sent)) if placed else of_watch([run])
    if pooled and pooled.evidence:
        basis.warnings.append(
            f"Several engines seem to answer behind this URL: {pooled.evidence}. They are fitted "
            "as one, which misstates their capacity. Predict from one replica, with --replicas."
        )
    return replace(
        basis,
        model=run.manifest.workload.model,
        manifest=structs.replace(basis.manifest or run.manifest, workload=run.manifest.workload),
        requests=load,
        stages=summarise_stages(run, sent, streams),
        most_choices=int(load.choices.max()),
    )


def _fitted_spans_s(sent: Requests) -> list[tuple[float, float]]:
    """Of the load, and of the tiny prompts after it, which show what a step costs by itself."""
    parts = (sent.sent_for(one) & sent.answered for one in (Purpose.LOAD, Purpose.BATCH_PROBE))
    return [sent.where(part).span_s for part in parts if part.any()]


def _of_streams(engines: Sequence[Run], spans_s: list[tuple[float, float]]) -> Basis:
    read = [(run, *read_requests(run)) for run in engines]
    read = sorted((one for one in read if (one[1].tokens > 1).any()), key=lambda one: -len(one[1]))
    busiest, sent, _ = read[0]
    engine = busiest.manifest.server.engine
    settings = as_seen(settings_with_implied(busiest), sent)
    processes, few_tokens = busiest.column(Process, "uses_accelerator"), 0
    if on_cpu := bool(len(processes) and not processes.any()):
        reference = reference_for(engine, busiest.manifest.hardware.cpu_model, on_gpu=False)
        few_tokens = reference.few_tokens if reference else 0
    ahead = schedules_ahead(engine, settings) and not on_cpu
    answered = [(with_cached_tokens(run, own).where(own.answered), s) for run, own, s in read]
    each = [StreamedSteps(own, streams, overlaps=ahead) for own, streams in answered]
    metrics, shape = Metrics(busiest), busiest.manifest.model
    kv_use = measured_kv_use(settings, shape, metrics, answered[0][0])
    kv_use = kv_use or stated_kv_use(settings, shape, len(engines))
    seen = each[0].slots_seen(shared_kv_tokens(settings), kv_use), each[0].batch_tokens_seen()
    recorded = _on_device(
        recorded_settings(engine, settings, *seen, len(engines)), busiest.manifest
    )
    limits = structs.replace(
        stated_limits(engine, settings, recorded, kv_use),
        overlaps=each[0].overlaps,
        late_tokens=each[0].late_tokens,
        few_tokens=few_tokens,
    )
    windows = Windows.joined([steps.windows(limits, spans_s) for steps in each])
    fit = _fit(windows, busiest, engine, settings, limits)
    basis = Basis(engine, "", settings, recorded, limits, fit, busiest.manifest)
    served = metrics.gains.get(Signal.OUTPUT_TOKENS, 0)
    if served > (1 + _OTHERS_SHARE) * np.nansum(sent.tokens) + 100:
        basis.warnings.append(
            "Other clients used the server during the run. Their work counts as the cost of our "
            "steps, so the prediction is for a server that has their load as well."
        )
    return basis


def of_watch(segments: Sequence[Run]) -> Basis:
    by_engine: dict[str, list[Run]] = {}
    for segment in segments:
        for name, run in engines_of(segment).items():
            by_engine.setdefault(name, []).append(run)
    latest = engines_of(segments[-1])
    last = next(iter(latest.values()))
    server = last.manifest.server
    history = HistoryManifest(start_s=0, end_s=0, step_s=SLICE_S, scrape_s=SLICE_S / 10)
    replica = Replica(name="", engine=server.engine)
    each = [
        CountedSteps(slice_up(history, replica, scrapes), answer_tokens(by_engine[name]))
        for name in latest
        if (scrapes := as_scrapes(by_engine[name]))
    ]
    basis = _of_counters(each, len(latest), server.engine, settings_with_implied(last), last)
    recorded = _on_device(basis.recorded, last.manifest)
    model = next(iter(server.models), "")
    return replace(basis, model=model, recorded=recorded, manifest=last.manifest)


def of_history(run: HistoryRun) -> Basis:
    """Of the group of replicas that served most, and of those among them that were there last."""
    groups: dict[tuple[str, str, str], list[tuple[Replica, Scrapes]]] = {}
    for one, scrapes in zip(run.manifest.replicas, run.scrapes, strict=False):
        groups.setdefault((one.engine, one.model, one.group), []).append((one, scrapes))
    tokens = Signal.OUTPUT_TOKENS
    most = max(groups.values(), key=lambda g: sum(np.nansum(s.column(tokens)) for _, s in g))
    end_s = max(scrapes.time_s[-1] for _, scrapes in most) - 4 * run.manifest.step_s
    most = [(one, scrapes) for one, scrapes in most if scrapes.time_s[-1] >= end_s]
    each = [CountedSteps(slice_up(run.manifest, *one)) for one in most]
    last = most[-1][0]
    settings = {fact.name.replace("kv_cache_size", "kv"): fact.value for fact in last.facts}
    basis = replace(_of_counters(each, len(most), last.engine, settings, None), model=last.model)
    if len(groups) > 1:
        basis.warnings.append(
            f"The history has {len(groups)} groups of replicas. This is the busiest, with "
            f"{last.name}; `history --match` selects another."
        )
    return basis


def _of_counters(
    each: list[CountedSteps],
    replicas: int,
    engine: str,
    settings: Mapping[str, str],
    run: Run | None,
) -> Basis:
    if not (each := [steps for steps in each if steps]):
        raise InputError(f"{_NO_STEPS} in full, in a stream or in the engine's metrics")
    kv_use = stated_kv_use(settings, run.manifest.model if run else None, replicas)
    seen = max(steps.slots_seen(shared_kv_tokens(settings), kv_use) or 0 for steps in each)
    recorded = recorded_settings(engine, settings, seen or None, None, replicas)
    limits = stated_limits(engine, settings, recorded, kv_use)
    windows = Windows.joined([steps.windows(limits) for steps in each])
    limits = structs.replace(limits, overlaps=schedules_ahead(engine, settings))
    fit = _fit(windows, run, engine, settings, limits)
    every = [steps.traffic() for steps in each]
    busiest = max(every, key=lambda traffic: traffic.requests)
    counted = replace(
        busiest,
        rate_per_s=sum(one.rate_per_s for one in every),
        peak_per_s=sum(one.peak_per_s for one in every),
        streams=busiest.streams and sum(one.streams or 0 for one in every),
    )
    return Basis(engine, "", settings, recorded, limits, fit, counted=counted)


def _fit(
    windows: Windows, run: Run | None, engine: str, settings: Mapping[str, str], limits: Limits
) -> Fit:
    if not (windows.steps.batch > 0).any():
        raise InputError(f"{_NO_STEPS} as they were made")
    processes = run.column(Process, "uses_accelerator") if run else ()
    # Then the device is of the kind that explains the steps better.
    from_afar = [True] if least_step_s(windows) < _QUICKEST_CPU_STEP_S else [False, True]
    usual = engine_named(engine).graph_tokens(limits.slots, settings)
    fits = (
        fit_model(
            windows,
            run.manifest.model if run else None,
            on_accelerator=accelerated,
            graph_tokens=graph_tokens,
            overlaps=accelerated and limits.overlaps,
            small_passes=small_passes,
        )
        for accelerated in ([any(processes)] if len(processes) else from_afar)
        for graph_tokens in (usual, _WIDE_GRAPHS)[: 1 + (accelerated and 0 < usual < _WIDE_GRAPHS)]
        for small_passes in (False, True)[: 1 + (windows.at_client and not accelerated)]
    )

    def misfit(fit: Fit) -> float:
        wide, small = fit.model.graph_tokens != usual, fit.model.small_passes
        slow = max(math.log(fit.model.seconds(Term.TOKEN) / _SLOW_GPU_TOKEN_S), 0) ** 2
        unusual = small + slow * fit.model.on_accelerator
        return fit.misfit + _CLEARLY * wide + _ONE_MORE_TERM * unusual

    return min(fits, key=misfit)


def _on_device(recorded: Settings, manifest: Manifest) -> Settings:
    return structs.replace(recorded, device=next(iter(manifest.hardware.gpus), None))
