"""The requests that a prediction plays: a `Load`'s, the run's own, or the run's with changes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np
from msgspec import structs

from stallscope.diagnosis.prediction.basis import Basis
from stallscope.diagnosis.prediction.simulation import Demand
from stallscope.errors import InputError
from stallscope.load.datasets.entries import Entry
from stallscope.load.datasets.reader import Dataset
from stallscope.load.mix import Source
from stallscope.load.options import Load
from stallscope.load.plan import Plan, plan_load
from stallscope.load.traffic.schedule import Scheduled, stage_schedule
from stallscope.load.traffic.turns import turns_of
from stallscope.run.manifest import POOLING, DatasetFile, Endpoint, RequestClass, Stage
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.timeline.assumptions import LENGTH_SPREAD, OUTPUT_TOKENS, TEMPLATE_TOKENS
from stallscope.whatif.jobs import Job, Segment

MOST_REQUESTS = 1_000_000

_STEADY_REQUESTS, _STEADY_ROUNDS = 3000, 10
# What a template adds for each later turn, at most.
_TURN_TOKENS = 10
# What it adds after the prompt. The rest comes before a shared prefix, and is cached with it.
_CLOSING_TOKENS = 5
_PEAK = 1.3
# A load's options, to the fields of a class.
_OF_A_CLASS = {
    **{name: name for name in ("endpoint", "input_tokens", "output_tokens", "turns")},
    **{name: name for name in ("prefix_tokens", "prefixes")},
    "think_time": "think_s",
}
_OF_A_WORKLOAD = ("arrival", "burstiness", "cache", "seed")


@dataclass
class Requested:
    """`cached_share` is of the prompts of a source whose shared parts were not recorded.

    Requests of more than `context_tokens` are left out, and `too_long` has their share.
    """

    plan: Plan
    template_tokens: Mapping[str, int]
    as_recorded: bool = False
    # Its classes are the run's, which a fitting run has without having sent them.
    own_requests: bool = False
    cached_share: float = 0.0
    assumed: list[str] = field(default_factory=list)
    context_tokens: float = math.inf
    too_long: float = 0.0
    caches_prefixes: bool = True
    _unit: dict[int, Demand] = field(default_factory=dict)

    def demand(self, stage: Stage, per_s: float = 0.0) -> Demand:
        """A stage without an end is played until it is steady. `per_s` bounds a closed loop."""
        count = stage.requests or MOST_REQUESTS + 1
        if stage.closed_loop and stage.duration_s:
            count = min(
                count, math.ceil(2 * per_s * stage.duration_s) + 4 * (stage.concurrency or 1)
            )
        elif not (stage.requests or stage.duration_s or stage.trace_speed):
            turns = max(source.spec.turns for source in self.plan.sources)
            streams = (stage.concurrency or 0) * stage.closed_loop
            count = min(max(_STEADY_REQUESTS, _STEADY_ROUNDS * streams * turns), MOST_REQUESTS // 5)
            stage = structs.replace(stage, requests=count)
        scheduled = stage_schedule(self.plan, stage)
        if count > MOST_REQUESTS and (stage.rate_per_s or 0) * (stage.duration_s or 0) > count:
            raise _too_many()
        jobs, classes, refused = list[Job](), list[str](), 0
        for one in scheduled:
            if len(jobs) + refused >= count:
                break
            own = list(self._jobs(one, len(jobs)))
            refused += one.turns - len(own)
            jobs += [*own[:-1], structs.replace(own[-1], continues=False)] if own else []
            classes += [one.source.spec.name] * len(own)
        if len(jobs) + refused > MOST_REQUESTS:
            raise _too_many()
        if not jobs:
            raise InputError(
                f"no request fits the server's context of {self.context_tokens:,.0f} tokens"
            )
        self.too_long = max(self.too_long, refused / (refused + len(jobs)))
        specs = (source.spec for source in self.plan.sources)
        templates = {spec.name: self.template_tokens[spec.endpoint] for spec in specs}
        return Demand(stage, jobs, classes, templates)

    def at_unit_rate(self, count: int) -> Demand:
        """Conversations do not begin faster because some were too long."""
        if not self._unit or count > max(self._unit):
            self._unit[count] = self.demand(Stage(None, 1.0, count))
        if count not in self._unit:
            self._unit[count] = self._unit[max(self._unit)].first(count)
        return self._unit[count]

    def described(self) -> str:
        jobs = self.at_unit_rate(_STEADY_REQUESTS).jobs
        prompt, steps = np.mean([(job.prompt_tokens, job.decode_steps) for job in jobs], axis=0)
        whose = "The run's traffic" if self.as_recorded else "The load"
        return f"{whose} averages {prompt:,.0f} tokens in and {steps + 1:,.0f} out."

    def _jobs(self, one: Scheduled, number: int) -> Iterator[Job]:
        spec, cache = one.source.spec, self.plan.workload.cache
        template, history = self.template_tokens[spec.endpoint], 0
        segments: tuple[Segment, ...] = ()
        for turn, own in enumerate(turns_of(self.plan, one)):
            prompt = history + own.tokens + (min(template, _TURN_TOKENS) if turn else template)
            if prompt + own.output_tokens > self.context_tokens:
                return
            if own.shared and cache != "cold":
                (key, tokens), *others = own.shared
                segments = ((key, tokens + max(template - _CLOSING_TOKENS, 0)), *others)
            cached = int(self.cached_share * prompt)
            if cache == "warm" and self.caches_prefixes:
                cached = spec.prefix_tokens or prompt - 1
            yield Job(
                *(one.offset_s, spec.think_s if turn else 0.0, 0.0, 0.0, own.output_tokens - 1),
                sequences=own.choices,
                prompt_tokens=prompt,
                cached_tokens=min(cached, prompt - 1),
                segments=segments,
                continues=True,
            )
            history = prompt + own.output_tokens
            if cache != "cold":
                added = history - sum(tokens for _, tokens in segments)
                segments = (*segments, (number + turn, added))


def requested(basis: Basis, load: Load | Mapping[str, Any] | None, scale: float) -> Requested:
    """A `Load` is taken whole. A mapping has the options that differ from the run's traffic."""
    fitting = (
        basis.manifest.workload if basis.manifest and basis.manifest.workload.fitting else None
    )
    endpoint = {"endpoint": fitting.classes[0].endpoint} if fitting and fitting.classes else {}
    given = load if isinstance(load, Load) else as_load({**endpoint, **(load or {})})
    changed = {} if isinstance(load, Load) else dict(load or {})
    plan = plan_load(given, default_warmup=0)
    if given.requests is None and given.duration is None:
        endless = (structs.replace(s, requests=None, duration_s=None) for s in plan.workload.stages)
        plan = _with(plan, stages=tuple(endless))
    found = Requested(
        plan,
        _template_tokens(basis),
        context_tokens=basis.context_tokens(basis.recorded),
        caches_prefixes=basis.recorded_limits.caches_prefixes,
    )
    if not isinstance(load, Load):
        found = (_as_fitted if fitting else _as_recorded)(found, basis, changed)
    check_simulated(found.plan)
    found.plan = _with(
        found.plan, stages=tuple(_scaled(s, scale) for s in found.plan.workload.stages)
    )
    return found


def check_simulated(plan: Plan) -> None:
    if any(one.spec.endpoint in POOLING or one.spec.images for one in plan.sources):
        raise InputError(
            "predict has no model of embeddings, rankings or images; "
            "measure their capacity with `stallscope bench URL --slo e2e=1s --find-max-rate`"
        )


def as_load(options: Mapping[str, Any] | None) -> Load:
    if unknown := sorted(set(options or ()) - set(Load.__dataclass_fields__)):
        raise InputError(f"a load has no option {unknown[0]!r}")
    return Load(**options or {})


def _as_fitted(given: Requested, basis: Basis, changed: Mapping[str, Any]) -> Requested:
    """A fitting run has the classes of the load that it was made for, but not its stages."""
    assert basis.manifest
    plan, specs = given.plan, basis.manifest.workload.classes
    if not (changed.keys() & {"dataset", "mix"} or any(spec.dataset for spec in specs)):
        sources = (_changed(Source(spec, {}, None), plan.sources[0], changed) for spec in specs)
        plan = replace(plan, sources=tuple(sources))
        given.own_requests = tuple(source.spec for source in plan.sources) == specs
    if not changed.keys() & {"concurrency", "rate", "dataset"}:
        levels = sorted({min(4**power, basis.recorded.slots or 64) for power in range(5)})
        stages = (structs.replace(plan.workload.stages[0], concurrency=n) for n in levels)
        plan = _with(plan, stages=tuple(stages))
    given.plan = plan
    return given


def _as_recorded(given: Requested, basis: Basis, changed: Mapping[str, Any]) -> Requested:
    plan, own = given.plan, given.plan.workload.stages
    if basis.requests is not None and basis.manifest:
        recorded = basis.manifest.workload
        kept = {name: getattr(recorded, name) for name in _OF_A_WORKLOAD if name not in changed}
        plan, stages = _with(plan, **kept), recorded.stages
        specs = recorded.classes or (structs.replace(plan.sources[0].spec, input_tokens=None),)
        sources = [_recorded_source(spec, basis.requests) for spec in specs]
        if any(source.dataset for source in sources):
            prompts = prompt_sizes(basis.requests).sum()
            given.cached_share = float(np.nansum(basis.requests.cached_tokens) / prompts)
    else:
        sources, stages = [_counted_source(given, basis, changed)], _counted_stages(basis)
    if changed.keys() & {"dataset", "mix"}:
        given.cached_share, given.assumed, sources = 0.0, [], list(plan.sources)
    else:
        given.as_recorded = given.own_requests = not changed.keys() & _OF_A_CLASS.keys()
        if any(source.dataset for source in sources) or basis.counted:
            given.template_tokens = dict.fromkeys(given.template_tokens, 0)
        sources = [_changed(source, plan.sources[0], changed) for source in sources]
    if not (changed.keys() & {"concurrency", "rate"} or own[0].trace_speed):
        limits = {"requests": own[0].requests, "duration_s": own[0].duration_s}
        stages = tuple(structs.replace(stage, **limits) for stage in stages)
        own = tuple(dict.fromkeys(stages))
    given.plan = replace(_with(plan, stages=own), sources=tuple(sources))
    return given


def _recorded_source(spec: RequestClass, load: Requests) -> Source:
    """A class of made-up prompts is drawn again. Of a dataset, the run has only the lengths."""
    own = load.where(load.ok & (load.class_name == spec.name))
    extra = {"n": int(own.choices.max(initial=1))}
    as_asked = np.nansum(own.tokens) >= 0.95 * np.nansum(own.asked_tokens)
    if (spec.input_tokens and as_asked) or not len(own):
        return Source(structs.replace(spec, input_tokens=spec.input_tokens or "32"), extra, None)
    own = own.where(own.stage == own.stage[0])
    rows = zip(prompt_sizes(own), own.tokens / own.choices, own.scheduled_s, strict=True)
    entries = [
        Entry(input_tokens=int(p), output_tokens=max(round(o), 1), time_s=s) for p, o, s in rows
    ]
    entries.sort(key=lambda entry: entry.time_s or 0)
    plain = structs.replace(spec, prefix_tokens=0, turns=1, requests=None)
    return Source(plain, extra, Dataset(DatasetFile("", 0, len(entries)), entries, None))


def _counted_source(given: Requested, basis: Basis, changed: Mapping[str, Any]) -> Source:
    counted = basis.counted
    assert counted
    given.cached_share = counted.cached_share
    if not changed.keys() >= {"input_tokens", "output_tokens"}:
        given.assumed += [str(OUTPUT_TOKENS)] * counted.lengths_assumed + [str(LENGTH_SPREAD)]
    prompt, output = (
        f"lognormal:{max(round(mean), 1)},{round(mean * LENGTH_SPREAD.value)}"
        for mean in (counted.prompt_tokens, counted.output_tokens)
    )
    spec = structs.replace(given.plan.sources[0].spec, input_tokens=prompt, output_tokens=output)
    return Source(spec, {}, None)


def _counted_stages(basis: Basis) -> tuple[Stage, ...]:
    counted = basis.counted
    assert counted
    if counted.streams:
        return (Stage(counted.streams),)
    peaks = [counted.peak_per_s] * (counted.peak_per_s > _PEAK * counted.rate_per_s)
    return tuple(Stage(None, float(f"{rate:.3g}")) for rate in (counted.rate_per_s, *peaks))


def _changed(source: Source, given: Source, changed: Mapping[str, Any]) -> Source:
    fields = {own: getattr(given.spec, own) for name, own in _OF_A_CLASS.items() if name in changed}
    dataset = source.dataset
    if dataset and (drawn := dict.fromkeys(fields.keys() & {"input_tokens", "output_tokens"}, 0)):
        dataset = replace(dataset, entries=[structs.replace(e, **drawn) for e in dataset.entries])
    return Source(
        structs.replace(source.spec, **fields), source.extra_body | given.extra_body, dataset
    )


def _scaled(stage: Stage, scale: float) -> Stage:
    def times(value: float | None) -> float | None:
        return value and float(f"{value * scale:.12g}")

    return structs.replace(
        stage,
        concurrency=stage.concurrency and max(round(stage.concurrency * scale), 1),
        rate_per_s=times(stage.rate_per_s),
        ramp_to_per_s=times(stage.ramp_to_per_s),
        trace_speed=times(stage.trace_speed),
    )


def _template_tokens(basis: Basis) -> dict[str, int]:
    """What the server counted beyond the words that were sent."""
    found = dict.fromkeys(get_args(Endpoint), round(TEMPLATE_TOKENS.value)) | {"completions": 0}
    if (load := basis.requests) is None or not basis.manifest:
        return found
    for spec in basis.manifest.workload.classes:
        own = (load.class_name == spec.name) & (load.turn == 0)
        added = (load.prompt_tokens - load.asked_prompt_tokens)[own]
        if len(added := added[~np.isnan(added)]):
            found[spec.endpoint] = max(round(float(np.median(added))), 0)
    return found


def _with(plan: Plan, **fields: Any) -> Plan:
    return replace(plan, workload=structs.replace(plan.workload, **fields))


def _too_many() -> InputError:
    return InputError(
        f"a stage is over the limit of {MOST_REQUESTS:,} simulated requests; shorten it"
    )
